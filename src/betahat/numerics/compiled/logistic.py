"""The logistic loss, its gradient and its moments, from one reading of the rows.

The library's exp and log take one number at a time, so these are polynomials that vectorise.
"""

from math import factorial

import numpy as np

from betahat.core.arrays import Floats, Ints
from betahat.numerics.compiled.jit import inlined, kernel
from betahat.numerics.compiled.packing import cache_lines, pack
from betahat.numerics.compiled.products import add_gram
from betahat.numerics.compiled.vectors import LANES, fma, load, multiply, power_of_two, splat, store

_EXP_SERIES = np.array([1 / factorial(k) for k in range(13, -1, -1)])
_ATANH_SERIES = 2 / np.arange(33, 0, -2)
# Adding this rounds to an integer, which is left in the lowest bits.
_ROUNDER = 1.5 * 2.0**52


@inlined
def _exp_minus(x: float) -> float:
    """For x from 0 up, by Cody and Waite's (1980) reduction with log(2) in two parts."""
    x = 700.0 if x > 700.0 else x
    marked = fma(x, -1.4426950408889634, _ROUNDER)
    k = marked - _ROUNDER
    r = fma(k, -2.3190468138462996e-17, fma(k, -0.6931471805599453, -x))
    total = 0.0
    for i in range(14):
        total = fma(total, r, _EXP_SERIES[i])
    return total * power_of_two(marked)


@inlined
def _log1p(x: float) -> float:
    """For x from 0 to 1."""
    s = x / (2 + x)
    total = 0.0
    for i in range(17):
        total = fma(total, s * s, _ATANH_SERIES[i])
    return total * s


@kernel
def logistic_pass(
    strips: Ints,
    shift: Floats,
    coefficients: Floats,
    rows: Floats,
    buffer: Floats,
    gram: Floats,
    curvature: bool,
) -> Floats:
    """`rows` holds the 0/1 responses, the weights and the offsets.

    The last column of `gram` gets the shifted values' sums with the scores, and its corner the
    Pearson statistic; without `curvature`, its first row gets only those sums. Returns the loss,
    and the curvature-weighted sum of squared predictors or, without `curvature`, the sum of the
    scores.
    """
    width, chunk, size = len(shift), buffer.shape[1] - 8, rows.shape[1]
    lines, pitch = cache_lines(strips, chunk), buffer.shape[1]
    eta, totals = np.zeros(chunk), np.zeros((2, chunk))
    odds, logs, misses, variances = (
        np.empty(chunk),
        np.empty(chunk),
        np.empty(chunk),
        np.empty(chunk),
    )
    losses, squares, roots, residuals = totals[0], totals[1], buffer[0], buffer[width]
    for start in range(0, size, chunk):
        count = min(chunk, size - start)
        padded = pack(strips, shift, start, count, buffer)
        y, weights, offsets = rows[0, start:], rows[1, start:], rows[2, start:]
        for i in range(count):
            eta[i] = offsets[i] + coefficients[0]
        for j in range(1, width):
            b = splat(coefficients[j])
            for i in range(0, padded, LANES):
                store(eta, i, fma(load(buffer, j * pitch + i), b, load(eta, i)))
        # Short loops over few arrays, which is what the compiler vectorises.
        for i in range(count):
            odds[i] = _exp_minus(abs(eta[i]))
        for i in range(count):
            logs[i] = _log1p(odds[i])
        for i in range(count):
            misses[i] = y[i] - (1.0 if eta[i] > 0 else 0.0)
        for i in range(count):
            losses[i] += 2 * weights[i] * (logs[i] - misses[i] * eta[i])
        for i in range(count):
            greater = 1 / (1 + odds[i])
            misses[i] += (odds[i] if eta[i] > 0 else -odds[i]) * greater
            variances[i] = (odds[i] + 1e-100) * greater * greater
        if not curvature:
            for i in range(count):
                roots[i] = weights[i] * misses[i]
            add_gram(buffer, padded, width, 1, gram, lines, start + chunk)
            for i in range(count):
                squares[i] += roots[i]
            continue
        for i in range(count):
            squares[i] += weights[i] * variances[i] * eta[i] * eta[i]
        for i in range(count):
            roots[i] = np.sqrt(weights[i] * variances[i])
        for i in range(count):
            residuals[i] = roots[i] * misses[i] / variances[i]
        residuals[count:padded] = 0.0
        for j in range(1, width):
            for i in range(0, padded, LANES):
                at = j * pitch + i
                store(buffer, at, multiply(load(buffer, at), load(buffer, i)))
        add_gram(buffer, padded, width + 1, width + 1, gram, lines, start + chunk)
    return totals.sum(axis=1)
