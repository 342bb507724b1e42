"""M5' (Quinlan, 1992; Wang and Witten, 1997). Nodes are numbered in preorder, so a node's first
child is the next one."""

from math import sqrt

import numpy as np

from betahat.core.arrays import Floats, Ints
from betahat.numerics.compiled.jit import kernel

# The fields of a node.
FEATURE, START, STOP, SECOND = range(4)
_FEWEST_ROWS = 4
# Choices closer than this are ties, which go to the first and not to rounding.
_TIE = 1 - 1e-6
# Each side of a split gets this share of the rows, which keeps the time near n log n.
_LEAST_SHARE = 0.2


@kernel
def _best_cut(
    x: Floats, y: Floats, w: Floats, rows: Ints, mean: float, sums: Floats
) -> tuple[float, int]:
    """The least weighted sum of the two sides' standard deviations, and the rows before that
    cut."""
    margin = max(int(len(rows) * _LEAST_SHARE), 1)
    weight = total = squares = 0.0
    least, place = np.inf, 0
    for i in range(len(rows) - margin):
        row = rows[i]
        deviation = y[row] - mean
        weight += w[row]
        total += w[row] * deviation
        squares += w[row] * deviation * deviation
        if i + 1 >= margin:
            first = max(weight * squares - total * total, 0.0)
            second = max((sums[0] - weight) * (sums[1] - squares) - total * total, 0.0)
            spread = sqrt(first) + sqrt(second)
            # Looking at x last saves most of its cache misses.
            if spread < least * _TIE and x[row] < x[rows[i + 1]]:
                least, place = spread, i + 1
    return least, place


@kernel
def grow(x: Floats, y: Floats, w: Floats, orders: Ints, least_sd: float) -> tuple[Ints, Floats]:
    """Split by the reduction in standard deviation. `orders` sorts each row of `x`, and is
    rearranged so that each node's rows stay together."""
    size = len(y)
    nodes, cuts = np.empty((2 * size, 4), np.int64), np.zeros(2 * size)
    waiting, first_side = [(0, size, -1)], np.zeros(size, np.bool_)
    spare, sums, count = np.empty(size, orders.dtype), np.empty(2), 0
    while waiting:
        start, stop, parent = waiting.pop()
        node, count = count, count + 1
        nodes[node, FEATURE], nodes[node, START], nodes[node, STOP], nodes[node, SECOND] = (
            -1,
            start,
            stop,
            0,
        )
        if parent >= 0:
            nodes[parent, SECOND] = node
        weight = mean = squares = 0.0
        for row in orders[0, start:stop]:
            weight += w[row]
            mean += w[row] * y[row]
        mean /= weight
        for row in orders[0, start:stop]:
            squares += w[row] * (y[row] - mean) ** 2
        if stop - start < _FEWEST_ROWS or squares <= least_sd**2 * weight:
            continue
        sums[0], sums[1] = weight, squares
        least, middle = np.inf, 0
        for j in range(len(x)):
            spread, place = _best_cut(x[j], y, w, orders[j, start:stop], mean, sums)
            if spread < least * _TIE:
                least, middle, nodes[node, FEATURE] = spread, start + place, j
        j = nodes[node, FEATURE]
        if j < 0:
            continue
        below, above = x[j, orders[j, middle - 1]], x[j, orders[j, middle]]
        cuts[node] = below / 2 + above / 2 if below / 2 + above / 2 < above else below
        for i in range(start, stop):
            first_side[orders[j, i]] = i < middle
        for order in orders:
            kept, moved = start, 0
            for i in range(start, stop):
                row = order[kept] = spare[moved] = order[i]
                kept += first_side[row]
                moved += 1 - first_side[row]
            for i in range(moved):
                order[middle + i] = spare[i]
        waiting.append((middle, stop, node))
        waiting.append((start, middle, -1))
    return nodes[:count], cuts[:count]


@kernel
def _sweep(matrix: Floats, size: int, j: int, sign: float) -> None:
    pivot = matrix[j, j]
    for a in range(size):
        if a != j:
            ratio = matrix[a, j] / pivot
            for b in range(size):
                if b != j:
                    matrix[a, b] -= ratio * matrix[j, b]
    for a in range(size):
        matrix[a, j] = matrix[j, a] = sign * matrix[j, a] / pivot
    matrix[j, j] = -1 / pivot


@kernel
def _simplified(
    means: Floats, products: Floats, allowed: Floats, rows: int, scratch: Floats, model: Floats
) -> tuple[float, int]:
    """Least squares on the allowed columns, dropping each that does not pay its way by Akaike's
    criterion. Returns the sum of squares, and the number of parameters."""
    places = np.append(np.flatnonzero(allowed), len(allowed))
    last = len(places) - 1
    for a in range(last + 1):
        for b in range(last + 1):
            scratch[a, b] = products[places[a], places[b]]
    inside, count = np.zeros(last, np.bool_), 1
    for a in range(last):
        if scratch[a, a] > 1e-7 * products[places[a], places[a]]:
            _sweep(scratch, last + 1, a, 1.0)
            inside[a], count = True, count + 1
    worth = max(2 * scratch[last, last] / max(rows - count, 1), 1e-10 * products[-1, -1])
    while count > 1:
        cheapest, cost = -1, np.inf
        for a in range(last):
            if (
                inside[a]
                and -(scratch[a, last] ** 2) / scratch[a, a] + 1e-11 * products[-1, -1]
                < cost * _TIE
            ):
                cheapest, cost = a, -(scratch[a, last] ** 2) / scratch[a, a]
        if cost * _TIE > worth:
            break
        _sweep(scratch, last + 1, cheapest, -1.0)
        inside[cheapest], count = False, count - 1
    model[0] = means[-1]
    for a in range(last):
        if inside[a]:
            model[1 + places[a]] = scratch[a, last]
            model[0] -= scratch[a, last] * means[places[a]]
    return max(scratch[last, last], 0.0), count


@kernel
def _merge(weight: float, means: Floats, products: Floats, more: float, other: Floats) -> None:
    """Add weight `more` at the point `other` (Chan, Golub and LeVeque, 1983)."""
    share = more / (weight + more)
    for a in range(len(means)):
        gap = (other[a] - means[a]) * weight * share
        for b in range(len(means)):
            products[a, b] += gap * (other[b] - means[b])
    for a in range(len(means)):
        means[a] += (other[a] - means[a]) * share


@kernel
def _inflation(rows: int, parameters: int) -> float:
    return (rows + 2 * parameters) / (rows - parameters) if rows > parameters else 10.0


@kernel
def fit_and_prune(
    both: Floats, w: Floats, order: Ints, nodes: Ints, depth: int, noise: float
) -> Floats:
    """Each node's model, on the columns that are tested below it, from moments that merge up the
    tree. A node whose model does as well as its subtree becomes a leaf.

    `both` has a row for each row of data, with the response last.
    """
    side = both.shape[1]
    models, scratch = np.zeros((len(nodes), side)), np.empty((side, side))
    means, products = np.zeros((depth, side)), np.zeros((depth, side, side))
    tested, figures, top = np.zeros((depth, side - 1)), np.zeros((depth, 3)), -1
    for node in range(len(nodes) - 1, -1, -1):
        feature, rows = nodes[node, FEATURE], nodes[node, STOP] - nodes[node, START]
        if feature < 0:
            top += 1
            means[top], products[top], tested[top], weight = 0.0, 0.0, 0.0, 0.0
            for row in order[nodes[node, START] : nodes[node, STOP]]:
                _merge(weight, means[top], products[top], w[row], both[row])
                weight += w[row]
            models[node, 0], squares, parameters = means[top, -1], products[top, -1, -1], 1
        else:
            top -= 1
            _merge(figures[top, 0], means[top], products[top], figures[top + 1, 0], means[top + 1])
            products[top] += products[top + 1]
            tested[top] += tested[top + 1]
            tested[top, feature] = 1
            weight, squares = (
                figures[top, 0] + figures[top + 1, 0],
                figures[top, 1] + figures[top + 1, 1],
            )
            parameters = int(figures[top, 2] + figures[top + 1, 2]) + 1
            own, count = _simplified(
                means[top], products[top], tested[top], rows, scratch, models[node]
            )
            error = np.sqrt(own / weight) * _inflation(rows, count)
            if error * _TIE <= max(np.sqrt(squares / weight) * _inflation(rows, parameters), noise):
                nodes[node, FEATURE], squares, parameters = -1, own, count
        figures[top, 0], figures[top, 1], figures[top, 2] = weight, squares, parameters
    return models
