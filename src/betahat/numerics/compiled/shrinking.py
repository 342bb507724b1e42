"""A quadratic with l1 and l2 penalties, minimised exactly.

Coordinate descent (Friedman, Hastie and Tibshirani, 2010) finds the support. Where it is slow, as
on correlated columns, Newton's method on that support finishes (Osborne, Presnell and Turlach,
2000), with a Cholesky factor that is updated as columns come and go.
"""

import numpy as np

from betahat.core.arrays import Floats, Ints
from betahat.numerics.compiled.jit import kernel
from betahat.numerics.compiled.loops import add_scaled, dot

# Dependent columns then give a long step along their null direction, which a sign change ends.
_DAMPING = 1e-11
_MOST_SWEEPS = 5000


@kernel
def _forward(factor: Floats, count: int, vector: Floats) -> None:
    for i in range(count):
        vector[i] /= factor[i, i]
        if vector[i] != 0:
            add_scaled(vector[i + 1 : count], -vector[i], factor[i, i + 1 : count])


@kernel
def _append(gram: Floats, ridge: float, j: int, factor: Floats, members: Ints, count: int) -> None:
    column = np.empty(count)
    for i in range(count):
        column[i] = gram[j, members[i]]
    _forward(factor, count, column)
    for i in range(count):
        factor[i, count] = column[i]
    own = gram[j, j] + ridge
    factor[count, count] = np.sqrt(max(own - dot(column, column), 0.0) + _DAMPING * own)
    members[count] = j


@kernel
def _remove(place: int, factor: Floats, members: Ints, count: int) -> None:
    """Close the gap, and restore the triangle by Givens rotations."""
    for i in range(count):
        row = factor[i, max(place, i - 1) : count]
        for k in range(len(row) - 1):
            row[k] = row[k + 1]
    for i in range(place, count - 1):
        members[i] = members[i + 1]
        upper, lower = factor[i, i : count - 1], factor[i + 1, i : count - 1]
        length = np.hypot(upper[0], lower[0])
        cosine, sine = upper[0] / length, lower[0] / length
        for k in range(len(upper)):
            a, b = upper[k], lower[k]
            upper[k], lower[k] = cosine * a + sine * b, cosine * b - sine * a


@kernel
def _newton(
    gram: Floats,
    gradient: Floats,
    b: Floats,
    l1: Floats,
    l2: Floats,
    bounded: Floats,
    factor: Floats,
    members: Ints,
    count: int,
) -> int:
    """Go to the minimum at which no coefficient has changed sign. Returns the members' count."""
    size, before = len(b), b.copy()
    inside = np.zeros(size, np.bool_)
    for i in range(count - 1, -1, -1):
        if b[members[i]] == 0:
            _remove(i, factor, members, count)
            count -= 1
        else:
            inside[members[i]] = True
    for j in range(size):
        if b[j] != 0 and not inside[j]:
            _append(gram, l2[j], j, factor, members, count)
            count += 1
    pull, step = np.empty(size), np.empty(count)
    for i in range(count):
        j = members[i]
        pull[j] = gradient[j] - l2[j] * b[j] - l1[j] * np.sign(b[j])
    while count:
        for i in range(count):
            step[i] = pull[members[i]]
        _forward(factor, count, step)
        for i in range(count - 1, -1, -1):
            step[i] = (step[i] - dot(factor[i, i + 1 : count], step[i + 1 : count])) / factor[i, i]
        share, blocker = 1.0, -1
        for i in range(count):
            j = members[i]
            if (l1[j] > 0 or bounded[j]) and step[i] * b[j] < 0 and -b[j] / step[i] < share:
                share, blocker = -b[j] / step[i], i
        for i in range(count):
            j = members[i]
            moved = b[j] + share * step[i]
            crossed = i == blocker or (bounded[j] and moved < 0)
            b[j] = 0.0 if crossed else moved
            pull[j] *= 1 - share
        if blocker < 0:
            break
        _remove(blocker, factor, members, count)
        count -= 1
    for j in range(size):
        if b[j] != before[j]:
            add_scaled(gradient, before[j] - b[j], gram[j])
    return count


@kernel
def _sweep(
    gram: Floats,
    gradient: Floats,
    b: Floats,
    l1: Floats,
    l2: Floats,
    bounded: Floats,
    slack: Floats,
) -> int:
    """Move each coefficient that breaks its optimality condition, and count them."""
    moves = 0
    for j in range(len(b)):
        if b[j] == 0 and abs(gradient[j]) <= l1[j]:
            continue
        curvature, pull = gram[j, j] + l2[j], gradient[j] + gram[j, j] * b[j]
        best = np.sign(pull) * max(abs(pull) - l1[j], 0.0) / curvature if curvature > 0 else 0.0
        if bounded[j]:
            best = max(best, 0.0)
        if abs(best - b[j]) * curvature > slack[j] or (best == 0 and b[j] != 0):
            add_scaled(gradient, b[j] - best, gram[j])
            b[j] = best
            moves += 1
    return moves


@kernel
def solve_path(
    gram: Floats,
    gradient: Floats,
    b: Floats,
    penalties: Floats,
    columns: Floats,
    factor: Floats,
    members: Ints,
    state: Floats,
    path: Floats,
) -> bool:
    """Fill a row of `path` for each penalty, from `b` and minus the quadratic's `gradient` there.

    The rows of `columns` are each one's l1 and l2 at a penalty of 1, whether it is non-negative,
    and its tolerance. `state` is the count of the factor's members, and the penalty that it is for.
    """
    size, count, converged = len(b), int(state[0]), True
    ridged = columns[1].max() > 0 if size else False
    for k in range(len(penalties)):
        l1, l2 = penalties[k] * columns[0], penalties[k] * columns[1]
        if ridged and state[1] != penalties[k]:
            count = 0
        state[1], spent = penalties[k], 0.0
        for sweep in range(_MOST_SWEEPS):
            # Factorise once sweeping has cost as much as that would.
            active = int(np.count_nonzero(b))
            lacking = max(active - count - 16 * (count > 0), 0)
            if spent >= lacking * active * active / 3:
                count = _newton(gram, gradient, b, l1, l2, columns[2], factor, members, count)
            moves = _sweep(gram, gradient, b, l1, l2, columns[2], columns[3])
            if not moves:
                break
            spent += moves * size
            converged = converged and sweep < _MOST_SWEEPS - 1
        for j in range(size):
            path[k, j] = b[j]
    state[0] = count
    return converged
