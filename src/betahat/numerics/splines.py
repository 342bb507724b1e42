"""B-splines by the recurrence of Cox (1972) and de Boor (1972)."""

from collections.abc import Sequence

import numpy as np

from betahat.core.arrays import Floats
from betahat.numerics import tuning
lazy from betahat.numerics.compiled.splines import fill_basis


def _all_knots(interior: Sequence[float], ends: Sequence[float], degree: int) -> Floats:
    return np.array([*[ends[0]] * (degree + 1), *interior, *[ends[1]] * (degree + 1)], float)


def bspline_basis(
    x: Floats, interior: Sequence[float], ends: Sequence[float], degree: int
) -> Floats:
    """A row for each B-spline. Beyond the ends, the end polynomials continue."""
    knots = _all_knots(interior, ends, degree)
    basis = np.zeros((len(knots) - degree - 1, len(x)))
    if len(x) * (degree + 1) ** 2 >= 2 * tuning.COMPILED_CELLS:
        fill_basis(np.array(x), knots, degree, basis)
        return basis
    spans = degree + np.searchsorted(interior, x, side="right")
    values = [np.where(np.isnan(x), np.nan, 1.0)]
    for order in range(1, degree + 1):
        carried = np.zeros(len(x))
        for r in range(order):
            left, right = knots[spans + r + 1 - order], knots[spans + r + 1]
            share = values[r] / (right - left)
            values[r], carried = carried + (right - x) * share, (x - left) * share
        values.append(carried)
    for r, value in enumerate(values):
        basis[spans - degree + r, np.arange(len(x))] = value
    return basis


def basis_derivatives(
    interior: Sequence[float], ends: Sequence[float], degree: int, order: int
) -> Floats:
    """A derivative of each B-spline at the two ends, from the splines of one degree less."""
    if not order:
        return bspline_basis(np.array(ends, float), interior, ends, degree)
    knots = _all_knots(interior, ends, degree - 1)
    widths = (knots[degree:] - knots[:-degree])[:, None]
    lower = np.where(
        widths > 0, degree * basis_derivatives(interior, ends, degree - 1, order - 1) / widths, 0
    )
    return -np.diff(np.pad(lower, ((1, 1), (0, 0))), axis=0)
