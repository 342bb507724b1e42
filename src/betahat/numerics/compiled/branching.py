"""Exact best subsets by branch and bound (Furnival and Wilson, 1974), dropping terms from the full
model. Each node orders its free terms by their worth (Hofmann, Gatu and Kontoghiorghes, 2007).
"""

import numpy as np

from betahat.core.arrays import Floats, Ints
from betahat.numerics.compiled.jit import kernel


@kernel
def _drop(matrix: Floats, first: int, stop: int, side: int) -> None:
    """Sweep out columns `first` to `stop`, keeping up the upper triangle after them."""
    for j in range(first, stop):
        for a in range(j + 1, side):
            ratio, source, target = (
                matrix[j, a] / matrix[j, j],
                matrix[j, a:side],
                matrix[a, a:side],
            )
            for k in range(len(target)):
                target[k] -= ratio * source[k]


@kernel
def _gather(source: Floats, places: Ints, side: int, target: Floats) -> None:
    for a in range(side):
        for b in range(a, side):
            target[a, b] = source[min(places[a], places[b]), max(places[a], places[b])]


@kernel
def best_subsets(swept: Floats, widths: Ints, needs: Ints) -> Ints:
    """For each number of columns or fewer, the best terms as bits. `swept` has every column in,
    and the response last. `needs` has, for each term, the bits of those that it cannot be
    without."""
    count, total = len(widths), len(swept) - 1
    least, winners = np.full(total + 1, np.inf), np.zeros(total + 1, np.int64)
    # For each depth: the matrix on the free terms' columns, those terms in order of worth, where
    # each one's columns start, the sum of squares without each, and the node's own figures.
    matrices, scratch = np.empty((count + 1, total + 1, total + 1)), np.empty_like(swept)
    frees, starts = np.zeros((count + 1, count), np.int64), np.zeros((count + 1, count), np.int64)
    costs, places = np.empty((count + 1, count)), np.empty(total + 1, np.int64)
    figures = np.zeros((count + 1, 5), np.int64)
    inherited, free, side = np.arange(count), count, total + 1
    members, size, depth, nested = (1 << count) - 1, total, 0, needs.max() > 0
    for a in range(side):
        for b in range(side):
            matrices[0, a, b] = swept[a, b]
    least[total], winners[total], offset = swept[total, total], members, 0
    while True:
        matrix, at = matrices[depth], offset
        for i in range(free):
            term, width = inherited[i], widths[inherited[i]]
            if width == 1:
                cost = matrix[side - 1, side - 1] - matrix[at, side - 1] ** 2 / matrix[at, at]
            else:
                for k in range(width):
                    places[k] = at + k
                places[width] = side - 1
                _gather(matrix, places, width + 1, scratch)
                _drop(scratch, 0, width, width + 1)
                cost = scratch[width, width]
            k = i
            while k and costs[depth, k - 1] < cost:
                costs[depth, k], frees[depth, k] = costs[depth, k - 1], frees[depth, k - 1]
                starts[depth, k] = starts[depth, k - 1]
                k -= 1
            costs[depth, k], frees[depth, k], starts[depth, k] = cost, term, at
            at += width
            rest, allowed = members ^ (1 << term), cost < least[size - width]
            for other in range(count if nested and allowed else 0):
                allowed = allowed and not (rest >> other & 1 and needs[other] & ~rest)
            for room in range(size - width, total + 1 if allowed else 0):
                if cost < least[room]:
                    least[room], winners[room] = cost, rest
        figures[depth, 0], figures[depth, 1], figures[depth, 2] = free, free - 1, members
        figures[depth, 3], figures[depth, 4] = size, side
        # The next branch drops one term, and keeps for good those that are worth more.
        while True:
            figures[depth, 1] -= 1
            branch = figures[depth, 1]
            if branch < 0:
                if not depth:
                    return winners
                depth -= 1
                continue
            side = 0
            for i in range(branch, figures[depth, 0]):
                for k in range(widths[frees[depth, i]]):
                    places[side] = starts[depth, i] + k
                    side += 1
            if costs[depth, branch] < least[figures[depth, 3] - side]:
                break
        places[side] = figures[depth, 4] - 1
        side, term, free = side + 1, frees[depth, branch], figures[depth, 0] - branch - 1
        offset = widths[term]
        _gather(matrices[depth], places, side, matrices[depth + 1])
        _drop(matrices[depth + 1], 0, offset, side)
        for i in range(free):
            inherited[i] = frees[depth, branch + 1 + i]
        members, size = figures[depth, 2] ^ (1 << term), figures[depth, 3] - offset
        depth += 1
