"""The compiled form of the B-spline recurrence."""

import numpy as np

from betahat.core.arrays import Floats
from betahat.numerics.compiled.jit import kernel


@kernel
def fill_basis(x: Floats, knots: Floats, degree: int, basis: Floats) -> None:
    values = np.empty(degree + 1)
    for i in range(len(x)):
        span = degree
        for k in range(degree + 1, len(basis)):
            span += x[i] >= knots[k]
        values[0] = np.nan if np.isnan(x[i]) else 1.0
        for order in range(1, degree + 1):
            carried = 0.0
            for r in range(order):
                left, right = knots[span + r + 1 - order], knots[span + r + 1]
                share = values[r] / (right - left)
                values[r], carried = carried + (right - x[i]) * share, (x[i] - left) * share
            values[order] = carried
        for r in range(degree + 1):
            basis[span - degree + r, i] = values[r]
