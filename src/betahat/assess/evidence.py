"""What a fit's residuals show, as numbers. Nothing here is worded, and nothing is refitted."""

from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import numpy as np
from scipy import special

from betahat.assess.clusters import encode_cluster_keys
from betahat.assess.sampling import gathered, largest, sample_strata, some_of
from betahat.assess.working import Working
from betahat.core.arrays import Floats, Ints, Mask
from betahat.core.limits import require_memory
from betahat.data.columns import Batch, is_sparse
from betahat.data.source import Source
from betahat.design.rows import training_block
from betahat.design.screening import screen
from betahat.design.values import Wide, as_number
from betahat.formula.tree import FEATURES, Name, Node, is_call
from betahat.numerics import faults
from betahat.numerics.block import Block, row_numbers
from betahat.numerics.distributions import chi_squared_p_value
from betahat.numerics.families import Binomial
from betahat.numerics.faults import Pattern
from betahat.numerics.resistant import median_scale
from betahat.results.generalised import Generalised, per_trial

# The least size that matters, and the p-value that it must have. Together these raise a false
# alarm on under a tenth of clean data sets.
CURVE = 0.15, 0.015
SPREAD = 1.6, 0.03
# Of the residual sum of squares.
OUTLYING_SHARE = 0.05
FITTED = "the fitted values"
_SAMPLE = 10_000
_MOST_NUMBERS = 200
# Events rarer than this hold most of a GLM's information, and a simple sample has too few of them.
_RARE_SHARE = 0.2
_EVENT_SAMPLE = 5000
_NON_EVENT_SAMPLE = 15_000


@dataclass
class Predictors:
    """By label, the values of each numeric predictor, and each factor's codes."""

    numbers: dict[str, Floats] = field(default_factory=dict)
    factors: dict[str, Ints] = field(default_factory=dict)
    # How a formula would name them, for those that it can.
    nodes: dict[str, Node] = field(default_factory=dict)

    @classmethod
    def of(cls, work: Working, batch: Batch, values: dict[str, Any]) -> Predictors:
        design, found = work.fit.design, cls()
        codes, seen = design.encode(values), set[tuple[str, ...]]()
        for variable in design.variables.values():
            node, value = variable.node, values[variable.text]
            if variable.levels is not None:
                found.factors[node.label], found.nodes[node.label] = codes[variable.text], node
            elif variable.kind != "number" and (isinstance(node, Name) or is_call(node, FEATURES)):
                matrix = value.parts[0] if isinstance(value, Wide) else value
                matrix = matrix[:, :_MOST_NUMBERS].toarray() if is_sparse(matrix) else matrix
                found.numbers |= zip(
                    variable.names(False), matrix.T[:_MOST_NUMBERS] * 1.0, strict=False
                )
            elif variable.kind == "number" and node.names not in seen:
                found.numbers[node.label], found.nodes[node.label] = as_number(value), node
            elif variable.kind == "wide" and node.names not in seen:
                for name in design.spec.columns_of([node]):
                    if (
                        design.kinds[name] != "text"
                        and np.isfinite(own := as_number(batch.columns[name])).all()
                    ):
                        found.numbers[name], found.nodes[name] = own, Name(name)
            seen.add(node.names)
        found.numbers = {key: x / faults.choose_unit(x) for key, x in found.numbers.items()}
        return found


@dataclass
class Evidence:
    # The rows that were looked at closely: a random sample, and the worst of the rest.
    batch: Batch
    sampled: Mask
    # For rare events, each of those rows' weight in a sample that is stratified by the outcome.
    sampling_weights: Floats | None
    # The rows that the fit used, or twice the events if they are rare.
    effective_row_count: int
    predictors: Predictors
    curves: list[Pattern]
    # For a GLM, the noise over the mean, or over 1 in log odds; otherwise 0.
    relative_noise: float
    # Whether the rows that are not outliers follow those too.
    general_curve: bool
    spread: Pattern | None
    outliers: Ints
    # The worst one's distance in standard deviations, and their share of the squared residuals.
    worst: float
    outlying_share: float
    # Whether the other rows' residuals are only rounding errors, so that no pattern was sought.
    exact_inliers: bool
    # The distinct values of a discrete response, if its less common ones resemble outliers.
    discrete_values: Floats | None
    # Which input rows the fit used, and their residuals.
    used: Mask
    residuals: Floats
    # Pearson's, after any curve and without outliers, and its p-value under a dispersion of 1.
    adjusted_dispersion: tuple[float, float]


def matters(size: float, p_value: float, limits: tuple[float, float]) -> bool:
    return bool(size >= limits[0] and p_value < limits[1])


def _describe_family(loss: Any, block: Block, linear: Floats) -> tuple[Floats, Floats]:
    """Each row's information on the log of its mean, or on its log odds; and for counts, the
    variance of its squared Pearson residual (McCullagh and Nelder, 1989, section 4.4.5)."""
    mean, complement = loss.means(linear)
    variance = loss.family.variance(mean, complement)
    weights = per_trial(block).weighted(np.ones(block.size))
    if isinstance(loss.family, Binomial):
        return weights * variance, 2 + (1 - 6 * variance) / (weights * variance)
    return weights * mean**2 / variance, 2 + 1 / (weights * variance)


class _Inspection:
    def __init__(
        self,
        work: Working,
        batch: Batch,
        sampled: Mask,
        sampling_weights: Floats | None,
        unit: float,
    ) -> None:
        design = work.fit.design
        screened = screen(design.spec, design.states, design.spec.nodes, batch)
        block = training_block(design, screened)[0]
        assert block is not None
        working, pearson, deviance = work.residuals(block)
        self.pearson, self.deviance = pearson / unit, deviance / unit
        self.sampling_weights = sampling_weights
        self.response = screened.values[design.spec.responses[0].text]
        self.clusters = encode_cluster_keys(work.fit, batch)
        self.q, self.sampled = np.ascontiguousarray(work.scores.orthonormal(working).T), sampled
        self.roots = np.sqrt(work.problem(block).weighted(np.ones(block.size)))
        self.roots /= faults.choose_unit(self.roots)
        linear = work.fit.predictor.combination(block, design.layout)[0]  # type: ignore[attr-defined]
        self.fitted = linear / faults.choose_unit(linear)
        self.predictors = Predictors.of(work, batch, screened.values)
        self.shares = {key: faults.shares_below(x) for key, x in self.predictors.numbers.items()}
        loss = work.fit.predictor.loss if isinstance(work.fit.predictor, Generalised) else None
        self.normal = loss is None or work.fit.recipe["family"] == "gaussian"
        self.relative_noise, self.square_variances = 0.0, np.full(block.size, 2.0)
        if not self.normal:
            information, self.square_variances = _describe_family(loss, block, linear)
            dispersion = work.fit.figures[0]["pearson_chi2"] / work.df
            self.relative_noise = float(np.sqrt(dispersion / np.nanmean(information[sampled])))

    def candidates(self) -> Any:
        numbers, factors = self.predictors.numbers, self.predictors.factors
        for key, x in numbers.items():
            if len(np.unique(self.shares[key][:500])) > 2:
                yield (key,), faults.curve_columns(x, self.shares[key], self.normal), True
        # Interactions are looked for among the predictors that the fit follows most.
        centred = {key: (x if self.normal else self.shares[key]) for key, x in numbers.items()}
        centred = {key: (x - x.mean()) / x.std() for key, x in centred.items() if x.std()}
        leading = sorted(centred, key=lambda key: -abs(centred[key] @ self.fitted))[:8]
        few = {
            key: codes == np.arange(1, codes.max() + 1)[:, None]
            for key, codes in factors.items()
            if 0 < codes.max() < 8
        }
        parts = {key: centred[key][None] for key in centred if key in leading} | dict(
            list(few.items())[:4]
        )
        for a, b in combinations(parts, 2):
            yield (a, b), (parts[a][:, None] * parts[b]).reshape(-1, len(self.fitted)) * 1.0, False

    def _with_tails(self, curve: Pattern) -> Pattern:
        """Ranks cannot follow a fine curve through a long tail."""
        if len(curve.shape) < 10 or len(curve.key) > 1 or self.sampled.sum() < 500:
            return curve
        x = self.predictors.numbers[curve.key[0]]
        if abs((x.mean() - x.min()) / np.ptp(x) - 0.5) < 0.25:
            return curve
        more = faults.curve_columns(x, np.sqrt((x - x.min()) / np.ptp(x)), powers=False)
        return curve._replace(shape=np.vstack([curve.shape, more]))

    def curves(self, weights: Floats) -> list[Pattern]:
        """One after another, each beside those before it. `weights` multiply the rows."""
        found, q, candidates = (
            list[Pattern](),
            self.q,
            list(self.candidates()) if len(self.shares) <= 30 else None,
        )
        sampling = None if self.sampling_weights is None else self.sampling_weights * (weights > 0)
        weights = weights * (self.sampled if sampling is None else np.sqrt(sampling))
        while len(found) < 4:
            own = faults.orthonormalised(q * weights)
            left = (
                c for c in candidates or self.candidates() if c[0] not in [p.key for p in found]
            )
            patterns = faults.curves(
                own, self.pearson * weights, left, self.roots * weights, sampling, self.clusters
            )
            # A large miss in a GLM's mean can be small beside one row's noise.
            factor = max(self.relative_noise, 1)
            if not (
                best := [p for p in patterns[:1] if matters(p.size * factor, p.p_value, CURVE)]
            ):
                break
            found.append(self._with_tails(best[0]))
            q = np.vstack([q, found[-1].shape * self.roots])
        return found

    def basis(self, curves: list[Pattern], weights: Floats) -> Floats:
        """Orthonormal on the sample, and extended to the other rows."""
        columns = np.vstack([self.q, *(each.shape * self.roots for each in curves)]) * weights
        own = faults.orthonormalised(columns[:, self.sampled])
        return np.linalg.lstsq(own @ columns[:, self.sampled].T, np.eye(len(own)))[0].T @ columns

    def spread(self, residuals: Floats, q: Floats, own: Mask) -> Pattern | None:
        """Judged on some of the sample, with outliers pulled in."""
        rest = 1 - np.einsum("ij,ij->j", q, q)
        residuals, own = residuals / np.sqrt(np.maximum(rest, 0.1)), own & (rest > 0.1)
        if own.sum() < 10:
            return None
        limit = 5 * max(median_scale(residuals[own]), 0.3 * residuals[own].std())
        numbers = {key: (x, self.shares[key]) for key, x in self.predictors.numbers.items()}
        if len(numbers) + len(self.predictors.factors) > 1:
            numbers[FITTED] = self.fitted, faults.shares_below(self.fitted)
        numbers = {key: (x[own], shares[own]) for key, (x, shares) in numbers.items()}
        factors = {key: codes[own] for key, codes in self.predictors.factors.items()}
        found = faults.spreads(np.clip(residuals[own], -limit, limit), numbers, factors, FITTED)
        if found is not None:
            # Only few rows need so lenient a test.
            found = found._replace(p_value=found.p_value * float(np.clip(own.sum() / 100, 1, 25)))
        if found is None or own.all():
            return found
        # The other rows take the scale of their neighbours in the sample.
        x = {**self.predictors.factors, **self.predictors.numbers, FITTED: self.fitted}[found.key]
        order = np.argsort(x[own])
        return found._replace(shape=np.interp(x, x[own][order], found.shape[order]))


def _subtract_fit(q: Floats, residuals: Floats, rows: Mask) -> Floats:
    """The residuals from a least-squares fit on `q` to these `rows` alone."""
    return residuals - np.linalg.lstsq(q[:, rows].T, residuals[rows])[0] @ q


def _find_discrete_values(response: Floats, outliers: Mask) -> Floats | None:
    """The distinct values of a discrete `response`, if it is binary or its inliers are all equal.
    The inliers' scale then says nothing about the noise."""
    values = np.unique(response)
    is_discrete = (values % 1 == 0).all() or 2 * (len(values) - 1) <= outliers.sum()
    is_degenerate = len(values) == 2 or len(np.unique(response[~outliers])) == 1
    return values if is_discrete and is_degenerate else None


def _sample_rare_events(residuals: Floats, seed: int) -> tuple[Floats | None, int]:
    """Sampling weights, if one sign of residual is rare; and the effective number of rows."""
    positive, rest = residuals > 0, residuals <= 0
    events, others = (positive, rest) if positive.sum() < rest.sum() else (rest, positive)
    event_count, count = int(events.sum()), int(events.sum() + others.sum())
    if event_count >= _RARE_SHARE * count:
        return None, count
    strata = (events, _EVENT_SAMPLE), (others, _NON_EVENT_SAMPLE)
    return sample_strata(strata, seed), 2 * event_count


def evidence_of(work: Working, source: Source, seed: int) -> Evidence:
    size, count = work.fit.fingerprint[:2]
    require_memory(40.0 * size, "Checking every row's residual", "Check a part, with where=.")
    everyone = np.full(size, np.nan)
    for numbers, residuals in work.rows.stream(
        lambda block: (block.rows, work.residuals(block)[2])
    ):
        everyone[slice(numbers.start, numbers.stop) if isinstance(numbers, range) else numbers] = (
            residuals
        )
    has_scale = not work.is_glm or work.fit.figures[0]["dispersion"] != 1
    unit = faults.choose_unit(everyone) if has_scale else 1.0
    everyone /= unit
    used, rounding_level = np.isfinite(everyone), work.rounding_level / unit
    chosen = some_of(used, max(_SAMPLE, 10 * len(work.solution.covered)), seed)
    far = np.abs(everyone) > 4 * median_scale(everyone[chosen])
    far &= largest(np.abs(everyone), _SAMPLE) if far.sum() > _SAMPLE else True
    sampling_weights, effective_row_count = None, count
    if work.is_glm and work.fit.recipe["family"] != "gaussian":
        sampling_weights, effective_row_count = _sample_rare_events(everyone, seed)
    stratified = False if sampling_weights is None else sampling_weights > 0
    batch = gathered(work.fit, source, chosen | far | stratified)
    sampled = chosen[row_numbers(batch.rows)]
    if sampling_weights is not None:
        sampling_weights = sampling_weights[row_numbers(batch.rows)]
    look, ones = _Inspection(work, batch, sampled, sampling_weights, unit), np.ones(batch.size)

    discrete_values: Floats | None = None

    def outliers(curves: list[Pattern], weights: Floats) -> tuple[Mask, Floats, Floats, Floats]:
        nonlocal discrete_values
        q, residuals = look.basis(curves, weights), look.deviance * weights
        residuals = residuals - (q[:, sampled] @ residuals[sampled]) @ q
        resisted = residuals
        if look.normal:
            if not curves:
                resisted = (
                    residuals
                    - faults.resistant_coordinates(q[:, sampled], residuals[sampled], seed) @ q
                )
            min_scale = rounding_level * float(np.median(weights))
            wild, scores = faults.outlying(q, resisted, sampled, count, min_scale)
            if discrete_values is None and wild.any():
                discrete_values = _find_discrete_values(as_number(look.response), wild)
            if discrete_values is not None:
                wild, scores = np.zeros_like(wild), residuals / residuals[sampled].std()
            return wild, scores, residuals, q
        scale = max(
            np.sqrt(np.mean(np.minimum(residuals[sampled] ** 2, 16 * residuals[sampled].var()))),
            not has_scale,
        )
        # A GLM's residuals are only roughly normal, so they get more room.
        return (
            np.abs(residuals) / scale > 0.5 - special.ndtri(0.005 / count),
            residuals / scale,
            residuals,
            q,
        )

    wild, scores, residuals, q = outliers([], ones)
    exact_inliers = False
    if look.normal and wild.any():
        noise = _subtract_fit(q, residuals, sampled & ~wild)[sampled & ~wild].std()
        exact_inliers = bool(noise <= max(rounding_level, 1e-14 * np.abs(residuals).max()))
    curves = [] if exact_inliers else look.curves(ones)
    # A curve explains the outliers away only if the other rows follow it too.
    real = curves if curves and (not wild.any() or look.curves(1.0 * ~wild)) else []
    if real:
        wild, scores, residuals, q = outliers(real, ones)
    if look.normal and wild.any():
        # Outliers that pull the fit far put its error, a false pattern, in every other residual.
        calm = sampled & ~wild
        refitted = _subtract_fit(q, residuals, calm)
        if refitted[calm].std() < 0.5 * residuals[calm].std():
            residuals = refitted
    spread = look.spread(residuals, q, sampled) if has_scale and not exact_inliers else None
    if spread is not None and (curves or (wild & sampled).any()):
        # What is left of a curve, or a few wild rows, can pass for a change of spread.
        calmer = (
            look.spread(scores, 0 * q[:1], sampled & ~wild & (np.einsum("ij,ij->j", q, q) < 0.9))
            or spread
        )
        p_value = min(spread.p_value * 300, calmer.p_value * (30 if curves else 1))
        spread = spread._replace(p_value=p_value)
    if spread is not None and matters(spread.size, spread.p_value, SPREAD):
        weights = 1 / spread.shape
        curves = look.curves(weights) if curves else curves
        again = outliers(real, weights)
        if not wild.any() or np.abs(scores[wild]).min() < 6:
            wild, scores = wild & again[0], again[1]
    stands_for = np.where(
        far[row_numbers(batch.rows)] & (far.sum() < _SAMPLE), 1, sampled * count / sampled.sum()
    )
    share = (
        float(scores[wild] ** 2 @ stands_for[wild] / (scores**2 @ stands_for))
        if wild.any()
        else 0.0
    )
    calm = sampled & ~wild
    plain = look.pearson - (q[:, sampled] @ look.pearson[sampled]) @ q
    df = max(int(calm.sum()) - len(q), 1)
    dispersion = float(plain[calm] @ plain[calm] / df)
    # Satterthwaite's degrees of freedom, since small counts are far from normal.
    effective_df = 2 * df / max(look.square_variances[calm].mean(), 2)
    is_whole = sampled.sum() == count
    return Evidence(
        batch=batch,
        sampled=sampled,
        sampling_weights=sampling_weights,
        effective_row_count=effective_row_count,
        predictors=look.predictors,
        curves=curves,
        relative_noise=look.relative_noise,
        general_curve=bool(real),
        spread=spread,
        outliers=row_numbers(batch.rows)[wild][np.argsort(-np.abs(scores[wild]), kind="stable")],
        worst=float(np.abs(scores).max()),
        outlying_share=share,
        exact_inliers=exact_inliers,
        discrete_values=discrete_values,
        used=used,
        residuals=residuals if is_whole else everyone[used],
        adjusted_dispersion=(
            dispersion,
            float(chi_squared_p_value(dispersion * effective_df, effective_df)),
        ),
    )
