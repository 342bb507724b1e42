"""A tree with a linear model in each leaf, as flat arrays. `x` has a row for each column."""

from dataclasses import dataclass

import numpy as np

from betahat.core.arrays import Floats, Ints
lazy from betahat.numerics.compiled import classic_tree as kernels

# The weight, in rows, that M5 gives a parent's model beside its child's.
_SMOOTHING = 15


@dataclass(frozen=True, eq=False)
class Tree:
    # For each node in preorder: its column, or -1 for a leaf. A row whose value is at most the cut
    # goes to the next node, and any other to `seconds`. For a leaf, that is its number.
    features: Ints
    cuts: Floats
    seconds: Ints
    # For each leaf: its intercept and slopes, the limits of its predictions, and its rows.
    models: Floats
    limits: Floats
    sizes: Ints

    def leaves(self, x: Floats) -> Ints:
        found, flat = np.empty(x.shape[1], np.int64), x.ravel()
        rows, nodes = np.arange(x.shape[1]), np.zeros(x.shape[1], np.int64)
        while len(rows):
            if (done := (features := self.features[nodes]) < 0).any():
                found[rows[done]] = self.seconds[nodes[done]]
                rows, nodes, features = rows[~done], nodes[~done], features[~done]
            first = flat[features * x.shape[1] + rows] <= self.cuts[nodes]
            nodes = np.where(first, nodes + 1, self.seconds[nodes])
        return found

    def predict(self, x: Floats) -> tuple[Floats, Ints]:
        leaves = self.leaves(x)
        values = self.models[:, 0][leaves]
        for column, slopes in zip(x, self.models.T[1:], strict=True):
            values += column * slopes[leaves]
        return np.clip(values, self.limits[:, 0][leaves], self.limits[:, 1][leaves]), leaves

    def depths(self) -> Ints:
        found = np.zeros(len(self.features), np.int64)
        for node in np.flatnonzero(self.features >= 0).tolist():
            found[node + 1] = found[self.seconds[node]] = found[node] + 1
        return found


def assembled(
    features: Ints,
    cuts: Floats,
    seconds: Ints,
    models: Floats,
    limits: Floats,
    sizes: Ints,
    shares: Floats,
) -> Tree:
    """The tree without what is below its leaves, with its smoothing folded into their models.

    On the way up from a leaf, each node keeps its `share` of the prediction, and its parent's model
    gets the rest.
    """
    kept, leaves, folded = list[int](), list[int](), []
    waiting = [(0, 1.0, np.zeros(models.shape[1]))]
    while waiting:
        node, weight, above = waiting.pop()
        kept.append(node)
        if features[node] < 0:
            leaves.append(node)
            folded.append(above + weight * models[node])
            continue
        for child in (seconds[node], node + 1):
            waiting.append(
                (child, weight * shares[child], above + weight * (1 - shares[child]) * models[node])
            )
    own = features[kept]
    places = np.where(own < 0, np.cumsum(own < 0) - 1, np.searchsorted(kept, seconds[kept]))
    return Tree(own, cuts[kept], places, np.array(folded), limits[leaves], sizes[leaves])


def classic_tree(x: Floats, y: Floats, weights: Floats, smooth: bool) -> Tree:
    spread = float(np.sqrt(np.cov(y, aweights=weights, bias=True)))
    orders = np.argsort(x, axis=1).astype(np.int32)
    nodes, cuts = kernels.grow(x, y, weights, orders, 0.05 * spread)
    features, starts, stops, seconds = nodes.T
    both, depth = np.empty((len(y), len(x) + 1)), int(8 * np.log(len(y))) + 10
    both[:, :-1], both[:, -1] = x.T, y
    models = kernels.fit_and_prune(both, weights, orders[0], nodes, depth, 1e-5 * spread)
    sizes, limits = stops - starts, np.broadcast_to([-np.inf, np.inf], (len(cuts), 2))
    return assembled(
        features, cuts, seconds, models, limits, sizes, sizes / (sizes + _SMOOTHING * smooth)
    )
