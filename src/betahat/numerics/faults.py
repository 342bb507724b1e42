"""Looking for patterns in residuals. Each search gives a p-value, already multiplied by the number
of places that it looked in, and the size of the effect."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from betahat.core.arrays import Floats, Ints, Mask
from betahat.numerics import resistant
from betahat.numerics.cholesky import inverse_factor
from betahat.numerics.distributions import chi_squared_p_value, f_p_value

# Beyond this, a search of random subsets takes minutes and seldom finds one with no outlier.
_MAX_RESISTANT_COLUMNS = 100
_FEW_CLUSTERS = 10


class Pattern(NamedTuple):
    key: Any
    p_value: float
    size: float
    # For a curve, its columns; for unequal spread, each row's relative scale.
    shape: Floats


def choose_unit(values: Floats) -> float:
    """A divisor that keeps low powers of `values` within float64's range: 1 for most data."""
    largest = max(np.fmax.reduce(values, initial=0.0), -np.fmin.reduce(values, initial=0.0))
    return float(largest) if 0 < largest < 1e-30 or 1e30 < largest < np.inf else 1.0


def shares_below(x: Floats) -> Floats:
    """Each value's rank as a share, ties sharing the middle one."""
    _, places, counts = np.unique(x, return_inverse=True, return_counts=True)
    return ((np.cumsum(counts) - counts / 2) / len(x))[places]


def curve_columns(x: Floats, shares: Floats, powers: bool) -> Floats:
    """Ever finer shapes: a square and a cube for the tails, then cosines of the rank."""
    count = int(np.clip(len(x) // 10, 2, 30))
    columns = np.empty((count + 2, len(x)))
    columns[1], columns[2] = 1, np.cos(np.pi * shares)
    for k in range(3, count + 2):
        columns[k] = 2 * columns[2] * columns[k - 1] - columns[k - 2]
    z = (x - np.median(x)) / (x.std() or 1)
    columns[0], columns[1] = z * z, z * z * z
    return columns if powers else columns[2:]


def orthonormalised(columns: Floats) -> Floats:
    """Without the rows that depend on earlier ones."""
    products = columns @ columns.T
    lengths = np.sqrt(np.where(products.diagonal() > 0, products.diagonal(), 1))
    if not len(columns):
        return columns
    factor = inverse_factor(products / lengths / lengths[:, None], np.full(len(columns), 1e-10))
    return (factor / lengths[:, None])[:, factor.diagonal() > 0].T @ columns


def _compute_wald_statistics(scores: Floats, extra_covariance: Floats) -> Floats:
    """For each leading run of `scores`, whose covariance is the identity plus this."""
    whitener = inverse_factor(np.eye(len(scores)) + extra_covariance, np.zeros(len(scores)))
    return np.cumsum((whitener.T @ scores) ** 2)


def _sum_by_cluster(rows: Floats, clusters: Ints) -> Floats:
    present = np.bincount(clusters, rows.any(axis=0)) > 0
    return np.array([np.bincount(clusters, row)[present] for row in rows])


def _test_by_cluster(
    columns: Floats, residuals: Floats, scaling: Floats, clusters: Ints, ends: Ints
) -> Floats:
    """P-values for the first `ends + 1` orthonormal `columns`, by Hotelling's test that the
    clusters' total scores have mean zero."""
    totals = _sum_by_cluster(columns * residuals, clusters)
    scores, products, cluster_count = totals.sum(axis=1), totals @ totals.T, totals.shape[1]
    factor = inverse_factor(products, 1e-10 * products.diagonal())
    explained = np.cumsum((factor.T @ scores) ** 2)[ends]
    counts = np.cumsum(factor.diagonal() > 0)[ends]
    df = cluster_count - counts
    statistics = explained / counts * df / np.maximum(cluster_count - explained, 1e-12)
    p_values = np.nan_to_num(np.where(df > 0, f_p_value(statistics, counts, df), 1), nan=1)
    if cluster_count >= _FEW_CLUSTERS:
        return p_values
    # That test now has little power. Assume instead the worst case for a random intercept, in
    # which its variance is that of all the noise.
    loadings = _sum_by_cluster(columns * scaling, clusters)
    extra = loadings @ loadings.T * np.count_nonzero(scaling) / (scaling @ scaling)
    variance = residuals @ residuals / np.count_nonzero(scaling)
    statistics = _compute_wald_statistics(scores, extra)[ends] / variance
    return np.minimum(p_values, chi_squared_p_value(statistics, ends + 1))


def curves(
    q: Floats,
    residuals: Floats,
    candidates: Iterable[tuple[Any, Floats, bool]],
    scaling: Floats,
    sampling_weights: Floats | None = None,
    clusters: Sequence[Ints] = (),
) -> list[Pattern]:
    """F tests of each candidate's columns, or of its first few if it is nested, beside `q`.

    `scaling` multiplies the candidates' columns, and is zero in rows to leave out. The size is the
    curve's root mean square over that of the noise that it leaves. With `sampling_weights`, whose
    roots are already in the other arguments, the scores have the variance of a two-phase sample.
    A curve must also stand out among the clusters of each key in `clusters`.
    """
    residuals = residuals - (q @ residuals) @ q
    row_count = np.count_nonzero(scaling) if sampling_weights is None else sampling_weights.sum()
    total, freedom, found = residuals @ residuals, row_count - len(q), []
    for key, plain, nested in candidates:
        columns = plain * scaling
        known, products = columns @ q.T, columns @ columns.T
        lengths = np.sqrt(np.where(products.diagonal() > 0, products.diagonal(), 1))
        unit = (products - known @ known.T) / lengths / lengths[:, None]
        factor = inverse_factor(unit, np.full(len(unit), 1e-8))
        scores = factor.T @ (columns @ residuals / lengths)
        ends = np.unique(np.minimum([0, 3, 9, 17, 99] if nested else [len(unit)], len(unit) - 1))
        counts = np.cumsum(factor.diagonal() > 0)[ends]
        usable = (counts > 0) & (counts < freedom - 2)
        if not usable.any():
            continue
        ends, counts = ends[usable], counts[usable]
        gains = tested_gains = np.cumsum(scores**2)[ends]
        null_gains = counts
        if sampling_weights is not None or clusters:
            orthonormal = (factor.T / lengths) @ (columns - known @ q)
        if sampling_weights is not None:
            variances = residuals**2 * (1 - 1 / np.maximum(sampling_weights, 1))
            extra = (orthonormal * variances) @ orthonormal.T * freedom / total
            tested_gains = _compute_wald_statistics(scores, extra)[ends]
            null_gains = counts + np.cumsum(extra.diagonal())[ends]
        noise = np.maximum(total - gains, 1e-14 * total) / (freedom - counts)
        p_values = f_p_value(tested_gains / counts / noise, counts, freedom - counts)
        for codes in clusters:
            by_cluster = _test_by_cluster(orthonormal, residuals, scaling, codes, ends)
            p_values = np.maximum(p_values, by_cluster)
        sizes = np.sqrt(np.maximum(gains / noise - null_gains, 0) / freedom)
        best = np.argmin(np.log(noise) * freedom + 3 * null_gains)
        p_value = float(p_values.min() * len(ends))
        found.append(Pattern(key, p_value, float(sizes[best]), plain[: ends[best] + 1]))
    found = [each._replace(p_value=min(each.p_value * len(found), 1.0)) for each in found]
    return sorted(found, key=lambda each: (each.p_value > 0.01, -each.size))


def _judged(key: Any, squares: Floats, scales: Floats, df: int, size: float) -> Pattern:
    """The likelihood ratio for normal noise, discounted if the tails are heavier."""
    scaled = squares / scales**2
    ratio = len(squares) * np.log(squares.mean() / scaled.mean()) - 2 * np.log(scales).sum()
    heaviness = max((np.mean(scaled**2) / scaled.mean() ** 2 - 1) / 2 - 3 / np.sqrt(len(scaled)), 1)
    return Pattern(key, float(chi_squared_p_value(ratio / heaviness, df)), size, scales)


def _along(key: Any, squares: Floats, place: Floats) -> Pattern:
    """A scale that is a straight line in `place`, which runs from 0 to 1."""
    ratios = np.geomspace(1 / 20, 20, 25)
    scales = 1 + np.outer(ratios - 1, place)
    fits = len(place) * np.log((squares / scales**2).mean(axis=1)) + 2 * np.log(scales).sum(axis=1)
    # One small residual at the far end of a long tail is no evidence of a small scale there.
    best = np.where(
        np.quantile(scales, 0.05, axis=1) > 2.5 * scales.min(axis=1), np.inf, fits
    ).argmin()
    return _judged(key, squares, scales[best], 1, max(ratios[best], 1 / ratios[best]))


def _places(x: Floats, shares: Floats) -> Iterator[tuple[Floats, float]]:
    """The ways in which a spread might follow x, and what each costs in evidence."""
    place = (x - x.min()) / np.ptp(x)
    # For a skewed predictor these two are different questions. The second has less power.
    yield shares, 1 + 10 * abs(place.mean() - 0.5)
    yield place, 1.0
    yield np.abs(2 * shares - 1), 20.0


def spreads(
    residuals: Floats,
    numbers: dict[Any, tuple[Floats, Floats]],
    factors: dict[Any, Ints],
    summary: Any,
) -> Pattern | None:
    """The clearest change of spread. The `summary` is a number made from the others. Its size is
    the greatest scale over the least."""
    sizes, squares = np.abs(residuals) - np.abs(residuals).mean(), residuals**2
    options = [
        (key, *each) for key, own in numbers.items() if np.ptp(own[0]) for each in _places(*own)
    ]
    options.sort(key=lambda option: -abs(option[1] @ sizes) / (option[1].std() or np.inf))
    found = []
    for key, place, cost in options[:4]:
        own = _along(key, squares, place)
        found.append(own._replace(p_value=own.p_value * cost * (6 if key == summary else 1)))
    for key, codes in factors.items():
        counts = np.bincount(codes)
        if (enough := counts >= 10).sum() > 1:
            scales = np.sqrt(np.where(enough, np.bincount(codes, squares) / counts, squares.mean()))
            scales = np.maximum(scales, 1e-6 * scales.max())
            size = float(scales[enough].max() / scales[enough].min())
            # Among many levels, some will differ by chance.
            chance = np.exp(np.sqrt(2 * np.log(enough.sum() / 2) / counts[enough].min()))
            found.append(_judged(key, squares, scales[codes], int(enough.sum()) - 1, size / chance))
    if not found:
        return None
    best = min(found, key=lambda each: (each.p_value, -each.size))
    return best._replace(
        p_value=min(best.p_value * (len(numbers) + len(factors) - (summary in numbers)), 1.0)
    )


def resistant_coordinates(q: Floats, residuals: Floats, seed: int) -> Floats:
    """Of a rough MM fit, which outliers cannot hide from by pulling it toward themselves."""
    if not 0 < len(q) <= _MAX_RESISTANT_COLUMNS or len(residuals) < 3 * len(q) + 5:
        return np.zeros(len(q))
    some = slice(None, None, max(len(residuals) // max(2000, 20 * len(q)), 1))
    unit = np.sqrt(np.mean(residuals**2))
    own, y = q[:, some] * np.sqrt(some.step), residuals[some] / unit
    initial = resistant.s_estimate(own, y, seed, 100, 1e-2)
    # Where most rows are fitted exactly, there is no scale to iterate with.
    final = initial if initial.scale < 1e-6 else resistant.mm_estimate(own, y, initial, 1e-3)
    return final.coordinates * unit * np.sqrt(some.step)


def outlying(
    q: Floats, residuals: Floats, sampled: Mask, rows: int, min_scale: float
) -> tuple[Mask, Floats]:
    """The rows that the others predict too badly for any of so many `rows` to be chance, and each
    row's residual from the others in standard deviations. Only the `sampled` are fitted, and
    the standard deviation is at least `min_scale`."""
    min_scale = max(min_scale, 1e-7 * np.sqrt(np.mean(residuals**2)))
    inside = np.abs(residuals) <= 4 * max(resistant.median_scale(residuals[sampled]), min_scale)
    scores = np.zeros(len(residuals))
    for _ in range(10):
        used = inside & sampled
        if (df := np.count_nonzero(used) - len(q) - 1) < 3 or used.sum() < 0.6 * sampled.sum():
            inside = np.ones(len(residuals), bool)
            if df < 3:
                break
            continue
        inverse = np.linalg.inv(q[:, used] @ q[:, used].T + 1e-9 * np.eye(len(q)))
        own = residuals - (inverse @ (q[:, used] @ residuals[used])) @ q
        leverages = np.einsum("ij,ij->j", inverse @ q, q)
        spread = np.maximum(np.where(used, 1 - leverages, 1 + leverages), 1e-6)
        variances = (own[used] @ own[used] - used * own**2 / spread) / (df + ~used)
        scores = own / np.sqrt(spread * np.maximum(variances, min_scale**2))
        earlier, inside = inside, np.abs(scores) <= -special.stdtrit(df, 0.005 / rows)
        if (earlier == inside).all():
            break
    return ~inside, scores
