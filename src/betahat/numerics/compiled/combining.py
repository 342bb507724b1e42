"""Linear combinations of columns, in float64 or in double-double."""

import numpy as np

from betahat.core.arrays import Floats, Ints
from betahat.numerics.compiled.jit import inlined, kernel
from betahat.numerics.compiled.packing import FIRST, LOW, pack
from betahat.numerics.compiled.vectors import fma, pointer

# The fields of a lookup: a value whose coefficient depends on the row's cell.
CODES, VALUE, START, STEP = range(4)


@inlined
def _two_sum(a: float, b: float) -> tuple[float, float]:
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


@inlined
def _add_product(
    high: float, low: float, x: float, upper: float, lower: float
) -> tuple[float, float]:
    """One step of Dot2: Ogita, Rump and Oishi (2005), "Accurate sum and dot product"."""
    product = x * upper
    total, error = _two_sum(high, product)
    return total, low + (error + fma(x, lower, fma(x, upper, -product)))


@kernel
def elementwise(
    product: bool, a: Floats, a_low: Floats, b: Floats, b_low: Floats, high: Floats, low: Floats
) -> None:
    for i in range(len(high)):
        if product:
            value = a[i] * b[i]
            error = fma(a[i], b[i], -value) + (a[i] * b_low[i] + a_low[i] * b[i])
        else:
            value, error = _two_sum(a[i], b[i])
            error += a_low[i] + b_low[i]
        high[i], low[i] = _two_sum(value, error if np.isfinite(error) else 0.0)


@kernel
def combine(
    strips: Ints,
    width: int,
    lookups: Ints,
    uppers: Floats,
    lowers: Floats,
    buffer: Floats,
    result: Floats,
) -> None:
    """Fill each row of `result` from that row of coefficients. The values' own come last."""
    chunk, size = buffer.shape[1] - 8, result.shape[1]
    no_shift, dense = np.zeros(width), uppers.shape[1] - width
    high, low = np.empty(chunk), np.empty(chunk)
    for start in range(0, size, chunk):
        rows = min(chunk, size - start)
        pack(strips, no_shift, start, rows, buffer)
        for k in range(len(result)):
            upper, lower = uppers[k], lowers[k]
            high[:] = 0.0
            low[:] = 0.0
            for j in range(width):
                a, b, x = upper[dense + j], lower[dense + j], buffer[j]
                for i in range(rows):
                    high[i], low[i] = _add_product(high[i], low[i], x[i], a, b)
            for t in range(len(lookups)):
                codes, x = (
                    pointer(lookups[t, CODES] + 4 * start, np.int32),
                    buffer[lookups[t, VALUE]],
                )
                first, step = lookups[t, START], lookups[t, STEP]
                for i in range(rows):
                    at = np.uint64(first + codes[i] * step)
                    high[i], low[i] = _add_product(high[i], low[i], x[i], upper[at], lower[at])
            for s in range(len(strips)):
                if strips[s, LOW]:
                    tail, j = pointer(strips[s, LOW] + 8 * start, np.float64), strips[s, FIRST]
                    for i in range(rows):
                        low[i] += tail[i] * upper[dense + j]
                    for t in range(len(lookups)):
                        if lookups[t, VALUE] == j:
                            codes = pointer(lookups[t, CODES] + 4 * start, np.int32)
                            first, step = lookups[t, START], lookups[t, STEP]
                            for i in range(rows):
                                low[i] += tail[i] * upper[first + codes[i] * step]
            target = result[k, start : start + rows]
            for i in range(rows):
                target[i] = high[i] + low[i]
