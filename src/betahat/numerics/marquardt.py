"""Nonlinear least squares: Levenberg-Marquardt with variable projection and bounds.

The damping follows Nielsen (1999) and the scaling Moré (1978). Linear parameters are solved for at
every trial point (Golub and Pereyra, 1973), with Kaufman's (1975) Jacobian. Near the minimum the
sum of squares no longer tells steps apart, so the last Gauss-Newton steps are judged by their size.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np
from scipy.linalg import lapack

from betahat.core.arrays import Floats, Ints
from betahat.numerics.block import Block
from betahat.numerics.cholesky import row_norms
from betahat.numerics.doubled import ROUNDOFF
from betahat.numerics.products import sum_products

_NEGLIGIBLE = 1e-14


@cache
def _upper_ones(size: int) -> Floats:
    return np.triu(np.ones((size, size)))


def triangle(
    columns: Sequence[Floats], roots: Floats | None, rows: int, large: bool = False
) -> Floats:
    """The square R of the QR factorisation of some columns, each row times its root weight."""
    count = len(columns)
    if large:
        weights = None if roots is None else np.broadcast_to(roots**2, rows)
        block = Block(range(rows), [np.broadcast_to(c, rows) for c in columns], weights=weights)
        gram = sum_products(block, np.zeros(count + 1))[0][1:, 1:]
        lengths = np.sqrt(gram.diagonal())
        unit = gram / lengths / lengths[:, None]
        # The moments are several times quicker, and as good where the columns are far from
        # dependent.
        if (
            np.isfinite(unit).all()
            and lengths.min() > 1e-100
            and np.linalg.eigvalsh(unit)[0] > 1e-6
        ):
            return np.linalg.cholesky(unit).T * lengths
    matrix = np.zeros((count, max(rows, count)))
    for row, column in zip(matrix, columns, strict=True):
        row[:rows] = column
    if roots is not None:
        matrix[:, :rows] *= roots
    if not np.isfinite(matrix).all():
        return np.full((count, count), np.nan)
    # LAPACK is called directly: for a small fit, NumPy's checks cost more than the arithmetic.
    return lapack.dgeqrf(matrix.T, overwrite_a=True)[0][:count] * _upper_ones(count)


def merge_triangles(a: Floats, b: Floats) -> Floats:
    return triangle(list(np.vstack([a, b]).T), None, 2 * len(a))


class Problem(Protocol):
    @property
    def size(self) -> int:
        """The number of residuals."""

    @property
    def response_norm(self) -> float:
        """The norm of the weighted responses."""

    def linearised(self, point: Floats) -> Floats:
        """The `triangle` of the Jacobian and then the residuals."""

    def separated(self, point: Floats, linear: Ints) -> Floats:
        """The same for these linear parameters alone, with them at zero."""


class Bounds(NamedTuple):
    lower: Floats
    upper: Floats


def _svd(matrix: Floats) -> tuple[Floats, Floats, Floats]:
    if not matrix.size:
        return matrix, np.zeros(0), np.zeros((0, 0))
    return lapack.dgesvd(np.where(np.isfinite(matrix), matrix, 0), full_matrices=False)[:3]


class _Decomposition:
    """The singular values of a Jacobian with scaled columns, and the residual along each."""

    def __init__(self, jacobian: Floats, residual: Floats, scales: Floats | None = None) -> None:
        scales = row_norms(jacobian.T) if scales is None else scales
        self.scales = np.where(scales > 0, scales, 1.0)
        self.left, self.values, self.right = _svd(jacobian / self.scales)
        self.sound = self.values > _NEGLIGIBLE * self.values.max(initial=0)
        self.effects = residual @ self.left

    def step(self, damping: float = 0.0) -> tuple[Floats, float]:
        """The step, and the fall in the sum of squares that it predicts."""
        squares = self.values**2
        shares = squares / (squares + damping) if damping else self.sound * 1.0
        lengths = np.where(shares > 0, shares * self.effects / self.values, 0)
        return lengths @ self.right / self.scales, float(self.effects**2 @ (shares * (2 - shares)))


@dataclass
class Descent:
    point: Floats
    # The `triangle` at the point, and the parameters that no bound is holding.
    factor: Floats
    free: Ints
    iterations: int
    converged: bool
    remainder: float = field(init=False)

    def __post_init__(self) -> None:
        self.remainder = math.hypot(*self.factor[:, -1])
        self.remainder = math.inf if math.isnan(self.remainder) else self.remainder

    def is_regular(self, tolerance: float) -> bool:
        """Whether it converged to a point where every free parameter is determined."""
        if not self.converged or not len(self.free):
            return self.converged
        return bool(
            _Decomposition(self.factor[:, self.free], self.factor[:, -1]).values[-1] > tolerance
        )


def _free(point: Floats, factor: Floats, bounds: Bounds) -> Ints:
    if not ((point <= bounds.lower) | (point >= bounds.upper)).any():
        return np.arange(len(point))
    downhill = factor[:, -1] @ factor[:, :-1]
    return np.flatnonzero(
        ~(((point <= bounds.lower) & (downhill <= 0)) | ((point >= bounds.upper) & (downhill >= 0)))
    )


def _stepped(point: Floats, free: Ints, found: _Decomposition, bounds: Bounds) -> Floats:
    """After a Gauss-Newton step."""
    trial = point.copy()
    trial[free] += found.step()[0]
    return np.minimum(np.maximum(trial, bounds.lower), bounds.upper)


def project_linear(problem: Problem, point: Floats, linear: Ints) -> tuple[Floats, float]:
    """The point with its best linear parameters, and its residual norm."""
    factor = problem.separated(point, linear)
    if not np.isfinite(factor).all():
        return point, np.inf
    point = point.copy()
    point[linear] = _Decomposition(factor[:, :-1], factor[:, -1]).step()[0]
    return point, float(row_norms(factor[:, -1] - factor[:, :-1] @ point[linear]))


def descend(
    problem: Problem,
    start: Floats,
    linear: Ints,
    bounds: Bounds,
    iterations: int,
    precision: float,
    damping: float = 1e-3,
) -> Descent:
    """`precision` is the distance from the minimum to stop at, in standard errors."""
    point = project_linear(problem, start, linear)[0] if len(linear) else start
    factor = problem.linearised(point)
    if not np.isfinite(factor).all():
        return Descent(point, factor, np.arange(len(point)), 0, False)
    scales, growth, stalled, trusting = np.zeros(len(point)), 2.0, False, False
    is_linear = np.zeros(len(point), bool)
    is_linear[linear] = True
    best: tuple[float, Descent] | None = None
    earlier = 0.0
    for iteration in range(iterations + 1):
        free, remainder = _free(point, factor, bounds), float(row_norms(factor[:, -1]))
        whole = _Decomposition(factor[:, free], factor[:, -1])
        offset, error = (
            float(row_norms(whole.effects[whole.sound])),
            remainder / np.sqrt(problem.size),
        )
        noise = 64 * ROUNDOFF * problem.response_norm
        here = Descent(point, factor, free, iteration, offset <= 1e-4 * error + noise)
        if best is not None and not offset < best[0]:
            return best[1]
        if offset <= precision * error or iteration == iterations:
            return here
        if offset <= 1e-6 * error and offset * offset <= precision * error * earlier:
            # At the rate that the steps shrink, this one is the last, and too small to check.
            here.point = _stepped(point, free, whole, bounds)
            return here
        earlier = offset
        if best is not None or stalled or offset <= 1e-7 * remainder + noise:
            best, point = (offset, here), _stepped(point, free, whole, bounds)
            factor = problem.linearised(point)
            if not row_norms(factor[:, -1]) <= remainder * (1 + 1e-9) + noise:
                return here
            continue
        if trusting and offset < 0.9 * remainder:
            # Close to the minimum, one undamped step in every parameter is quicker.
            following = problem.linearised(trial := _stepped(point, free, whole, bounds))
            fall = 1 - (row_norms(following[:, -1]) / remainder) ** 2
            if trusting := bool(abs(fall / (offset / remainder) ** 2 - 1) < 0.1):
                point, factor = trial, following
                continue
        moving = free[~is_linear[free]]
        jacobian = factor[:, moving]
        if len(linear):
            span = _Decomposition(factor[:, linear], factor[:, -1])
            jacobian = jacobian - span.left[:, span.sound] @ (span.left[:, span.sound].T @ jacobian)
        # Relative to the residual, so that the response's units cannot overflow anything.
        scales[moving] = np.maximum(0.5 * scales[moving], row_norms(jacobian.T))
        reduced = _Decomposition(
            jacobian / remainder, factor[:, -1] / remainder, scales[moving] / remainder
        )
        stalled = True
        while damping < 1e20:
            step, predicted = reduced.step(damping)
            if not predicted > 4 * ROUNDOFF:
                break
            trial = point.copy()
            trial[moving] += step
            trial = np.clip(trial, *bounds)
            if len(linear):
                trial, found = project_linear(problem, trial, linear)
                following = problem.linearised(trial) if found < remainder else factor
            else:
                following = problem.linearised(trial)
                found = float(row_norms(following[:, -1]))
            if found < remainder and np.isfinite(following).all():
                gain = min((1 - (found / remainder) ** 2) / predicted, 1.0)
                damping, growth = max(damping * max(0.1, 1 - (2 * gain - 1) ** 3), 1e-30), 2.0
                point, factor, stalled = trial, following, False
                trusting = gain > 0.8
                break
            damping, growth = damping * growth, growth * 2
    raise AssertionError("the last iteration returns")


def covariance_root(descent: Descent, tolerance: float) -> tuple[Floats, Floats]:
    """A root of the inverse of J'J on the free parameters; and unit-free null directions, as
    rows."""
    found = _Decomposition(descent.factor[:, descent.free], descent.factor[:, -1])
    sound = found.values > tolerance
    return (found.right[sound] / found.values[sound, None] / found.scales).T, found.right[~sound]
