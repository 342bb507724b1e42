"""The penalties to try, and the solution at each."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from betahat.core.arrays import Floats
from betahat.numerics.samples import Covariances, Sample, Table
from betahat.numerics.shrinkage import Quadratic, Shrinkage
from betahat.numerics.working_set import ENORMOUS, LARGEST_WORKING_SET, WorkingSet

STEPS = 100
# For squared error, this many penalties share one scan of all the columns.
_STRETCH = 8


class Path(NamedTuple):
    # A row of the intercept and slopes for each penalty. Those past `reached` repeat the last.
    coefficients: Floats
    reached: int
    converged: bool


def _table_path(
    table: Table, shrinkage: Shrinkage, penalties: Floats, tolerance: float, needed: int
) -> Path:
    work, found = (
        WorkingSet(table, shrinkage, tolerance),
        np.zeros((len(penalties), 1 + len(table.shift))),
    )
    step, null, reached = _STRETCH if shrinkage.loss is None else 1, work.point.deviance, 0
    while reached < len(penalties):
        own = slice(reached, reached := min(reached + step, len(penalties)))
        intercepts, path = work.advance(penalties[own])
        found[own, 1 + work.chosen] = path
        found[own, 0] = intercepts - path @ table.shift[work.chosen]
        # Beyond an almost perfect fit, a GLM's coefficients run away.
        if shrinkage.loss is not None and reached >= needed and work.point.deviance < 1e-3 * null:
            found[reached:] = found[reached - 1]
            break
    return Path(found, reached, work.converged and work.quadratic.converged)


def _ridge_path(sample: Sample, shrinkage: Shrinkage, penalties: Floats) -> Path:
    """Every penalty from one eigendecomposition."""
    scales = sample.scales(shrinkage.standardise) * np.sqrt(shrinkage.factors)
    values, vectors = sample.spectrum(scales)
    effects = (sample.with_responses[:, 0] / scales) @ vectors
    slopes = (effects / (values + penalties[:, None])) @ vectors.T / scales
    return Path(sample.with_intercepts(slopes[:, None])[:, 0], len(penalties), True)


def _has_closed_form(sample: Sample, shrinkage: Shrinkage) -> bool:
    sizes = (sample.squares / sample.scales(shrinkage.standardise) ** 2)[sample.squares > 0]
    return bool(
        not (shrinkage.l1_ratio or shrinkage.nonnegative or shrinkage.loss)
        and shrinkage.factors.all()
        and min(sample.rows, len(shrinkage.factors)) <= LARGEST_WORKING_SET
        # Small eigenvalues drown if the columns' sizes differ widely.
        and len(sizes)
        and np.ptp(np.log10(sizes)) + np.ptp(np.log10(shrinkage.factors)) < 6
    )


def path_of(
    sample: Sample, shrinkage: Shrinkage, penalties: Floats, tolerance: float, needed: int = 0
) -> Path:
    """Optimality holds to `tolerance`, relative to the sizes of the column and of the response.

    The first `needed` penalties are solved even if the fit is already almost perfect.
    """
    if _has_closed_form(sample, shrinkage):
        return _ridge_path(sample, shrinkage, penalties)
    if isinstance(sample, Table):
        return _table_path(sample, shrinkage, penalties, tolerance, needed)
    assert isinstance(sample, Covariances)
    count, quadratic = sample.count, Quadratic(sample.count)
    columns = shrinkage.per_column(sample, tolerance * np.sqrt(sample.products[-1, -1]))
    gram = np.ascontiguousarray(sample.products)
    path = quadratic.solve(gram, sample.with_responses[:, 0], np.zeros(count), penalties, columns)
    return Path(sample.with_intercepts(path[:, None])[:, 0], len(penalties), quadratic.converged)


def penalty_grid(sample: Sample, shrinkage: Shrinkage) -> Floats:
    """From the least penalty that holds every coefficient at zero, or nearly, to almost none."""
    l1, l2 = shrinkage.per_column(sample, 1.0)[:2]
    live, curvature = (shrinkage.factors > 0) & (sample.squares > 0), 1.0
    lasso = replace(shrinkage, l1_ratio=1.0, standardise=True, in_working_units=True)
    if shrinkage.loss is None and shrinkage.factors.all():
        gradient = sample.with_responses[:, 0]
    elif isinstance(sample, Table):
        work = WorkingSet(sample, lasso, 1e-8)
        work.advance(np.array([ENORMOUS]))
        gradient, curvature = work.gradient, float(work.point.curvatures.sum())
    else:
        free = path_of(sample, lasso, np.array([ENORMOUS]), 1e-10).coefficients[:, 1:].T
        gradient = (sample.with_responses - sample.times(free))[:, 0]
    if not live.any():
        return np.ones(1)
    wide, top = sample.rows <= len(l1), 0.0
    if shrinkage.l1_ratio:
        gradient = (gradient if shrinkage.nonnegative else np.abs(gradient))[live]
        top = max((gradient / l1[live]).max() * (1 + 1e-9), 0.0)
    bottom = top * (1e-2 if wide else 1e-4)
    if shrinkage.l1_ratio == 1:
        return np.geomspace(top, bottom, STEPS) if top else np.ones(1)
    # The l2 part acts on the scale of the curvature, whatever the response's units.
    sizes = curvature * sample.squares[live] / l2[live]
    ridge_top = 1e3 * sizes.max() * max(1, len(l1) / sample.rows)
    if not top:
        return np.geomspace(ridge_top, sizes.min() * (1e-2 if wide else 1e-5), STEPS)
    bottom = min(bottom, sizes.min() * (1e-2 if wide else 1e-3))
    if top > 1e3 * ridge_top:
        # Between these two, the l2 part holds every coefficient at almost zero.
        return np.append(top, np.geomspace(ridge_top, bottom, STEPS - 1))
    return np.geomspace(top, bottom, STEPS)
