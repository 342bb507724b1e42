"""The default model tree.

Each node's model is its parent's plus a ridge regression of what that leaves, with the penalty
averaged over by its evidence (MacKay, 1992). A split is scored by the evidence for the regressions
on its two sides. Its posterior probability, found from the leaves up as in context-tree weighting
(Willems, Shtarkov and Tjalkens, 1995), prunes the tree and smooths what is left.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from betahat.core.arrays import Floats, Ints
from betahat.numerics.trees import Tree, assembled
lazy from betahat.numerics.compiled.linear_splits import split_gains

# These were chosen on the development sets of benchmarks/tree_accuracy.py.
_FEWEST_ROWS = 4
_MOST_LEAVES = 2000
_LEAST_SHARE = 0.08
# In scoring splits: the columns that each side may use, and the penalties on its intercept and
# slopes.
_SCORED_COLUMNS = 9
_SCORING_PENALTIES = 0.5, 5.0
# What a split pays for each unit of the logarithm of the number that were tried.
_SEARCH_COST = 0.15
# A split that does not pay may still lead to one that does, so a path may owe this much evidence.
_MOST_DEBT = 3.0
_LEAST_CHANCE = 0.2
_PENALTIES = np.geomspace(1e-7, 1e4, 34)
_EDGES = 15
_SCORED_ROWS = 1500


class _Split(NamedTuple):
    feature: int
    cut: float
    gain: float


def _update(
    z: Floats, residuals: Floats, w: Floats, scales: Floats, root: bool
) -> tuple[Floats, Floats]:
    """The change in the intercept and slopes, and the columns' `scales` for the children."""
    total = w.sum()
    means, mean = z @ w / total, residuals @ w / total
    rooted = (z - means[:, None]) * np.sqrt(w)
    about, products = (residuals - mean) * np.sqrt(w), rooted @ rooted.T
    # A column that hardly varies here must not get a steep slope cheaply.
    sizes = np.sqrt(0.3 * scales**2 + 0.7 * products.diagonal() / total)
    values, vectors = np.linalg.eigh(products / sizes / sizes[:, None])
    values, effects = np.maximum(values, 0), (rooted @ about / sizes) @ vectors
    inverses = 1 / (values + _PENALTIES[:, None])
    left = np.maximum(about @ about - inverses @ effects**2, 1e-14 * (about @ about) + 1e-300)
    evidence = (
        np.log(inverses * _PENALTIES[:, None]).sum(axis=1) - (len(w) - 1) * np.log(left)
    ) / 2
    # Below the root, a large change is unlikely beforehand.
    evidence -= 3 * (not root) * np.log1p(5 / _PENALTIES)
    chances = special.softmax(evidence)
    slopes = vectors @ (chances @ inverses * effects) / sizes
    noise = chances @ left / max(len(w) - 1, 1)
    mean *= 1 if root else total / (total + 5 * min(noise / (mean**2 + 1e-300), 1))
    return np.append(mean - means @ slopes, slopes), sizes


def _edges(x: Floats) -> Floats:
    return np.sort(x, axis=1)[
        :, np.arange(1, _EDGES + 1) * x.shape[1] // (_EDGES + 1) - (x.shape[1] > _EDGES)
    ]


def _best_split(
    x: Floats, z: Floats, residuals: Floats, w: Floats, slopes: Floats, fewest: int
) -> _Split | None:
    """Among quantiles of each column in a sample; then ever more finely near the best."""
    size, some = len(w), slice(None, None, -(-len(w) // _SCORED_ROWS))
    means, sizes = z[:, some].mean(axis=1), z[:, some].std(axis=1)
    leading = np.argsort(-np.abs(slopes) * sizes, kind="stable")[:_SCORED_COLUMNS]
    factors = np.divide(1, sizes, out=np.zeros(len(sizes)), where=sizes > 1e-12)
    own = factors.copy()
    own[leading] = 0
    penalties = np.repeat(_SCORING_PENALTIES, [1, len(leading) + 1])
    fewest = max(fewest, int(_LEAST_SHARE * size))

    def scorer(rows: slice, features: Ints) -> Callable[[Floats], Floats]:
        roots = np.sqrt(w[rows] / w.mean())
        design = np.empty((len(roots), len(leading) + 3))
        design[:, 0], design[:, -1] = roots, residuals[rows] * roots
        design[:, 2:-1] = (
            (z[leading, rows] - means[leading, None]) * factors[leading, None] * roots
        ).T
        extras = (z[features, rows] - means[features, None]) * own[features, None] * roots
        columns, least = np.ascontiguousarray(x[features, rows]), -(-fewest * len(roots) // size)
        return lambda edges: split_gains(
            design,
            columns,
            np.ascontiguousarray(extras),
            np.ascontiguousarray(edges),
            penalties,
            least,
        )

    edges = _edges(x[:, some])
    gains = scorer(some, np.arange(len(x)))(edges)
    if not np.isfinite(gains).any():
        return None
    feature = int(gains.max(axis=1).argmax())
    choices, edges, gains = np.isfinite(gains).sum(), edges[feature], gains[feature]
    values, score = np.unique(x[feature]), scorer(slice(None), np.array([feature]))
    low, high = 0, len(values) - 2
    while True:
        places, best = np.searchsorted(values, edges), int(gains.argmax())
        below, above = places[places < places[best]], places[places > places[best]]
        low, high = below.max(initial=low - 1) + 1, above.min(initial=high + 1) - 1
        tried = np.unique(
            [*np.linspace(low, max(high, low), _EDGES).round().astype(int), places[best]]
        )
        edges = values[tried]
        gains = score(edges[None])[0]
        if high - low < _EDGES or not np.isfinite(gains).any():
            break
    if not np.isfinite(gains).any():
        return None
    place = tried[gains.argmax()]
    cut = values[place] / 2 + values[place + 1] / 2
    return _Split(
        feature,
        cut if cut < values[place + 1] else values[place],
        gains.max() - _SEARCH_COST * np.log(choices),
    )


def shrunk_tree(x: Floats, y: Floats, weights: Floats, smooth: bool) -> Tree:
    means, scales = x.mean(axis=1), np.where(np.ptp(x, axis=1) > 0, x.std(axis=1), 1)
    centre, unit = y.mean(), y.std() or 1.0
    z, target = (x - means[:, None]) / scales[:, None], (y - centre) / unit
    fewest = max(_FEWEST_ROWS, len(y) // _MOST_LEAVES)
    splits, seconds, models, limits, sizes = list[_Split](), list[int](), [], [], []
    waiting = [(np.arange(len(y)), np.zeros(len(x) + 1), np.ones(len(x)), -1, 0.0)]
    while waiting:
        rows, model, spreads, parent, debt = waiting.pop()
        if parent >= 0:
            seconds[parent] = len(splits)
        own, w, values = z.take(rows, axis=1), weights[rows], target[rows]
        change, spreads = _update(own, values - model[0] - model[1:] @ own, w, spreads, not splits)
        model = model + change
        residuals, split = values - model[0] - model[1:] @ own, None
        if len(rows) >= 2 * fewest and np.abs(residuals).max() > 1e-6:
            split = _best_split(x.take(rows, axis=1), own, residuals, w, model[1:], fewest)
        if split is None or (debt := min(debt + split.gain, 0)) < -_MOST_DEBT:
            split = _Split(-1, 0.0, 0.0)
        else:
            first = x[split.feature, rows] <= split.cut
            waiting += [
                (rows[~first], model, spreads, len(splits), debt),
                (rows[first], model, spreads, -1, debt),
            ]
        # Against wild extrapolation: no prediction is further outside the responses than they span.
        margin = np.ptp(values)
        splits.append(split)
        seconds.append(0)
        models.append(model)
        limits.append((values.min() - margin, values.max() + margin))
        sizes.append(len(rows))
    features, cuts, gains = map(np.array, zip(*splits, strict=True))
    evidence, shares, bounds = np.zeros(len(gains)), np.ones(len(gains)), np.array(limits)
    for node in np.flatnonzero(features >= 0)[::-1]:
        children = [node + 1, seconds[node]]
        odds = gains[node] + evidence[children].sum()
        evidence[node], chance = np.logaddexp(0, odds) - np.log(2), special.expit(odds)
        if chance < (_LEAST_CHANCE if smooth else 0.5):
            features[node] = -1
        shares[children] = chance if smooth else 1
    slopes = np.array(models)[:, 1:] * unit / scales
    plain = np.column_stack([centre + unit * np.array(models)[:, 0] - slopes @ means, slopes])
    return assembled(
        features, cuts, np.array(seconds), plain, centre + unit * bounds, np.array(sizes), shares
    )
