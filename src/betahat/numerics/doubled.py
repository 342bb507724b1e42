"""Double-double arithmetic: a number as the unevaluated sum of two floats, good to 32 digits.

Two-sum is Knuth's, the split product is Dekker's (1971), and the long sum follows Rump, Ogita and
Oishi (2008), "Accurate floating-point summation".
"""

from typing import Any, NamedTuple

import numpy as np

from betahat.core.arrays import Floats
from betahat.numerics import tuning
lazy from betahat.numerics.compiled.combining import elementwise

ROUNDOFF = 2.0**-53


class Doubled(NamedTuple):
    high: Any
    low: Any

    def at(self, index: Any) -> Doubled:
        return Doubled(self.high[index], self.low[index])

    def negated(self) -> Doubled:
        return Doubled(-self.high, -self.low)

    def scaled(self, exponent: Any) -> Doubled:
        return Doubled(np.ldexp(self.high, exponent), np.ldexp(self.low, exponent))


def exact(values: Floats) -> Doubled:
    return Doubled(values, np.zeros_like(values))


def two_sum(a: Any, b: Any) -> Doubled:
    total = a + b
    b_part = total - a
    return Doubled(total, (a - (total - b_part)) + (b - b_part))


def _halves(a: Any) -> tuple[Any, Any]:
    spread = a * 134217729.0
    upper = spread - (spread - a)
    return upper, a - upper


def two_product(a: Any, b: Any) -> Doubled:
    product = a * b
    (a1, a2), (b1, b2) = _halves(a), _halves(b)
    return Doubled(product, ((a1 * b1 - product) + a1 * b2 + a2 * b1) + a2 * b2)


def _normalised(high: Any, low: Any) -> Doubled:
    # Splitting overflows before the product does; the plain result is then the best there is.
    return two_sum(high, np.where(np.isfinite(low), low, 0.0))


def _compiled(a: Doubled, b: Doubled, product: bool) -> Doubled | None:
    size = max(np.size(a.high), np.size(b.high))
    if 8 * size < tuning.COMPILED_CELLS or max(np.ndim(a.high), np.ndim(b.high)) > 1:
        return None
    parts = [np.broadcast_to(np.asarray(part, np.float64), (size,)) for part in (*a, *b)]
    result = Doubled(np.empty(size), np.empty(size))
    elementwise(product, *parts, *result)  # type: ignore[call-arg]
    return result


def add(a: Doubled, b: Doubled) -> Doubled:
    if result := _compiled(a, b, product=False):
        return result
    high, low = two_sum(a.high, b.high)
    return _normalised(high, low + (a.low + b.low))


def multiply(a: Doubled, b: Doubled) -> Doubled:
    if result := _compiled(a, b, product=True):
        return result
    high, low = two_product(a.high, b.high)
    return _normalised(high, low + (a.high * b.low + a.low * b.high))


def divide(a: Doubled, b: Doubled) -> Doubled:
    quotient = np.divide(a.high, b.high)
    left = add(a, multiply(Doubled(-quotient, 0.0), b))
    return _normalised(quotient, np.divide(left.high, b.high))


def power(base: Doubled, exponent: int) -> Doubled:
    if exponent == 1:
        return base
    half = power(base, exponent // 2)
    square = multiply(half, half)
    return multiply(square, base) if exponent % 2 else square


def dot(a: Doubled, b: Doubled, axis: int = -1) -> Doubled:
    """The sum of products along an axis, after broadcasting."""
    high, low = two_product(a.high, b.high)
    low += a.high * b.low + a.low * b.high
    count = high.shape[axis]
    largest = np.abs(high).max(axis, keepdims=True, initial=0.0)
    ceiling = np.ldexp(2.0 ** (count + 1).bit_length(), np.frexp(largest)[1])
    # The leading bits lie on one grid, so they add up without rounding; so do the next ones.
    leading = (high + ceiling) - ceiling
    high -= leading
    ceiling *= 2.0 ** ((count + 1).bit_length() - 52)
    following = (high + ceiling) - ceiling
    high -= following
    total, error = two_sum(leading.sum(axis), following.sum(axis))
    return _normalised(total, error + (high + low).sum(axis))


def matmul(a: Doubled, b: Floats) -> Doubled:
    """`a @ b`, a few columns at a time."""
    result = exact(np.zeros((len(a.high), b.shape[1])))
    step = 1 + 100_000 // (1 + a.high.size)
    for start in range(0, b.shape[1], step):
        part = slice(start, start + step)
        products = dot(a.at(np.s_[:, None]), Doubled(b.T[part], 0.0))
        result.high[:, part], result.low[:, part] = products
    return result
