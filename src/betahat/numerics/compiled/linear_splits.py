"""Scoring splits by the ridge regressions that they allow on each side."""

import numpy as np

from betahat.core.arrays import Floats, Ints
from betahat.numerics.compiled.jit import kernel, reordered


@reordered
def _side(moments: Floats, penalties: Floats, scratch: Floats) -> tuple[float, float]:
    """The penalised sum of squares, and the log determinant that the evidence pays for it."""
    last, ratio = len(penalties), 1.0
    for a in range(last + 1):
        for b in range(last + 1):
            scratch[a, b] = moments[a, b]
    for j in range(last):
        pivot = max(scratch[j, j], 0.0) + penalties[j]
        ratio *= pivot / penalties[j]
        for a in range(j + 1, last + 1):
            factor = scratch[j, a] / pivot
            for b in range(a, last + 1):
                scratch[a, b] -= factor * scratch[j, b]
    return max(scratch[last, last], 0.0), np.log(ratio)


@reordered
def _add_row(moments: Floats, row: Floats) -> None:
    for a in range(len(row)):
        own, target = row[a], moments[a]
        for b in range(len(row)):
            target[b] += own * row[b]


@kernel
def split_gains(
    design: Floats, x: Floats, extras: Floats, edges: Floats, penalties: Floats, fewest: int
) -> Floats:
    """The log evidence for each row of `x` being split at each of its `edges`, against no change.

    `design` has a row for each row of data, times the root of its weight: the constant, a place for
    the split's own `extras`, some columns, and the residual.
    """
    size, side = design.shape
    gains = np.full(edges.shape, -np.inf)
    count = edges.shape[1]
    moments, scratch = np.empty((count + 1, side, side)), np.empty((side, side))
    sizes: Ints = np.empty(count + 1, np.int64)
    found, row = np.empty((2, count, 2)), np.empty(side)
    for j in range(len(x)):
        moments[:], sizes[:] = 0.0, 0
        for i in range(size):
            place = 0
            for k in range(count):
                place += x[j, i] > edges[j, k]
            for a in range(side):
                row[a] = design[i, a]
            row[1] = extras[j, i]
            _add_row(moments[place], row)
            sizes[place] += 1
        total, usable, before = moments[:, -1, -1].sum(), np.zeros(count, np.bool_), 0
        for k in range(count):
            before += sizes[k]
            usable[k] = sizes[k] > 0 and fewest <= before <= size - fewest
        for backward in range(2):
            running = np.zeros((side, side))
            for step in range(count):
                k = count - 1 - step if backward else step
                if sizes[k + backward]:
                    running += moments[k + backward]
                if usable[k]:
                    found[backward, k] = _side(running, penalties, scratch)
        for k in range(count):
            if not usable[k]:
                continue
            left = max(found[0, k, 0] + found[1, k, 0], 1e-14 * total)
            gains[j, k] = (size * np.log(total / left) - found[0, k, 1] - found[1, k, 1]) / 2
    return gains
