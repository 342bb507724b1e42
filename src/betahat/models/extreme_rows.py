"""Screening of extreme predictor values, such as missing-value codes, for high-breakdown fits.

One such row dominates the orthonormal columns, so the other rows' variation is lost to rounding.
It also offers any fit a free inlier at a slope of zero. So it is judged by the other rows' fit.
"""

from dataclasses import replace

import numpy as np

from betahat.core.arrays import Floats, Ints, Mask
from betahat.models.linear_fits import estimates_of
from betahat.models.resistant_problem import ResistantProblem, build_problem
from betahat.numerics.block import Block, BlockList, Passes
from betahat.numerics.cholesky import row_norms
from betahat.numerics.combinations import combine
from betahat.numerics.extremes import estimate_location_scale
from betahat.numerics.layout import Layout
from betahat.numerics.least_squares import least_squares
from betahat.numerics.orthonormal import Orthonormal
from betahat.numerics.resistant import OUTLIER_CUTOFF, Estimate, mm_estimate, s_estimate
from betahat.numerics.solution import residual_combinations
from betahat.results.linear import estimable_rows

# In robust scales of the column.
_EXTREME_DISTANCE = 100.0
# In residual scales: a prediction with a larger standard error cannot check an ordinary response.
_MAX_PREDICTION_ERROR = 100.0


def _find_extreme_rows(blocks: list[Block]) -> tuple[Mask, Mask]:
    """Return the rows with an extreme predictor, and those whose response is that same value."""
    *predictors, response = np.hstack([block.values()[1:] for block in blocks])
    extreme, coded = np.zeros((2, len(response)), bool)
    for column in predictors:
        center, scale = estimate_location_scale(column)
        if max(column.max() - center, center - column.min()) > _EXTREME_DISTANCE * scale:
            own = np.abs(column - center) > _EXTREME_DISTANCE * scale
            extreme |= own
            coded |= own & (column == response)
    return extreme, coded


def _build_subproblem(passes: BlockList, layout: Layout, mask: Mask) -> ResistantProblem:
    subset = passes.select_rows(mask)
    return build_problem(subset, layout, least_squares(subset, layout))


def _check_predictions(
    passes: Passes, problem: ResistantProblem, estimate: Estimate, center: float
) -> Mask:
    """Return which of these rows, which are not in `problem`, follow `estimate`. `center` is a
    typical response."""
    scale = estimate.scale * problem.unit
    data = Orthonormal.of(passes, problem.solution)
    layout = problem.solution.whitening.basis.layout
    combinations = residual_combinations(problem.compute_coefficients(estimate.coordinates[None]))
    residuals = np.concatenate(passes.reduce(lambda b: [combine(b, layout, combinations)[0]]))
    errors = scale * np.hypot(1, row_norms(data.q.T))
    roots = 1 if data.root_weights is None else data.root_weights
    checkable = errors <= _MAX_PREDICTION_ERROR * scale
    checkable |= np.abs(data.response - center) * roots > errors
    return checkable & (np.abs(residuals) * roots <= OUTLIER_CUTOFF * errors)


def _insert_outliers(problem: ResistantProblem, kept: Mask, numbers: Ints) -> ResistantProblem:
    """Return `problem` with a row that no fit can reach wherever `kept` is false."""
    q: Floats = np.zeros((len(problem.q), len(kept)))
    y = np.full(len(kept), max(1e6, 10 * float(np.abs(problem.y).max())))
    q[:, kept], y[kept] = problem.q, problem.y
    clipped_indices = np.flatnonzero(kept)[problem.clipped_indices]
    return replace(problem, q=q, y=y, row_numbers=numbers, clipped_indices=clipped_indices)


def screen_extreme_rows(
    passes: Passes, layout: Layout, problem: ResistantProblem, breakdown: float, seed: int
) -> ResistantProblem:
    """Return `problem` with the extreme rows that the other rows do not predict as fixed outliers.

    If those are over half the estimator's `breakdown` share of the rows, they are omitted instead.
    """
    blocks = BlockList(passes.reduce(lambda block: [block]))
    extreme, coded = _find_extreme_rows(blocks.blocks)
    if not extreme.any() or (~extreme).sum() <= problem.solution.rank + 1:
        return problem
    screened = _build_subproblem(blocks, layout, ~extreme)
    if screened.solution.rank < problem.solution.rank:
        estimates = estimates_of(screened.solution, [])
        masks = (estimable_rows(block, layout, estimates) for block in blocks.blocks)
        extreme &= np.concatenate([mask for mask in masks if mask is not None])
        if not extreme.any():
            return problem
        screened = _build_subproblem(blocks, layout, ~extreme)
    initial = s_estimate(screened.q, screened.y, seed, 200, 1e-3)
    estimate, kept = mm_estimate(screened.q, screened.y, initial, 1e-6), ~extreme
    responses = np.concatenate([block.responses(1)[0] for block in blocks.blocks])
    center = estimate_location_scale(responses[kept])[0]
    kept[extreme] = _check_predictions(blocks.select_rows(extreme), screened, estimate, center)
    kept &= ~(coded & extreme)
    if kept.all():
        return problem
    if kept[extreme].any():
        screened = _build_subproblem(blocks, layout, kept)
    if (~kept).sum() > 0.5 * breakdown * (len(kept) - len(screened.q)):
        return screened
    return _insert_outliers(screened, kept, problem.row_numbers)
