"""The in-memory problem that `robust` and `quantile` solve: orthonormal columns, and residuals from
a reference fit that extreme responses cannot corrupt."""

from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from betahat.core.arrays import Floats, Ints
from betahat.core.errors import BetahatError, listing
from betahat.core.limits import require_memory
from betahat.core.notes import Note
from betahat.design.rows import Rows
from betahat.models.linear_fits import less_offset, require_solvable
from betahat.numerics import doubled
from betahat.numerics.block import Block, Passes
from betahat.numerics.combinations import combine
from betahat.numerics.doubled import Doubled
from betahat.numerics.extremes import compute_rounding_errors, estimate_location_scale
from betahat.numerics.layout import Layout
from betahat.numerics.least_squares import absorbable, least_squares
from betahat.numerics.orthonormal import Orthonormal
from betahat.numerics.resistant import LEAST_SCALE
from betahat.numerics.solution import Solution, residual_combinations
from betahat.results.estimates import Estimates

# In robust scales of the response. Beyond the first, the root mean square residual shows that least
# squares is no usable reference. Responses are clipped at the second: the losses are linear or
# constant out there, so the estimate depends only on the side that such a row is on.
_MAX_REFERENCE_RMS = 100.0
_CLIP_LIMIT = 1e10


@dataclass(frozen=True)
class ResistantProblem:
    # The least-squares solution, with the coefficients of the reference fit.
    solution: Solution
    # A row for each column. Like `y`, it includes the roots of the weights.
    q: Floats
    # The reference fit's residuals, divided by `unit`.
    y: Floats
    unit: float
    row_numbers: Ints
    response: Floats
    root_weights: Floats | None
    # Whether the reference is the fit to the winsorized response, not to the response itself.
    winsorized: bool
    clipped_indices: Ints
    # What clipping removed from each of those responses, times its weight.
    clipped_excess: Floats

    def compute_coefficients(self, coordinates: Floats) -> Doubled:
        """Return the design's coefficients for each row of coordinates on `q`."""
        steps = (self.unit * coordinates) @ self.solution.root.T
        return doubled.add(self.solution.coefficients, doubled.exact(steps))

    def estimate_resolution(self, sample: Block, coordinates: Floats) -> float:
        """Return the size of residual, in `unit`s, up to which a typical row lies on this fit."""
        layout = self.solution.whitening.basis.layout
        coefficients = self.compute_coefficients(coordinates[None]).high[0]
        sample = sample.take(slice(None, None, sample.size // 100 + 1))
        errors = np.sort(compute_rounding_errors(sample, layout, coefficients))
        return max(8 * float(errors[len(errors) // 4]) / self.unit, 1e3 * LEAST_SCALE)

    def require_clipping_harmless(self, residuals: Floats, fit_label: str) -> None:
        """Raise if a fit has moved toward a clipped response, whose size then matters."""
        indices = self.clipped_indices
        if (reached := indices[residuals[indices] / self.y[indices] < 0.5]).size:
            raise BetahatError(
                f"The response is over {_CLIP_LIMIT:.0e} robust standard deviations from its "
                f"median in rows {listing(self.row_numbers[reached].tolist())} (counting from 0), "
                f"and {fit_label} passes through these values: too few other rows share their "
                "level or tail. If they are fill values, exclude them with where=."
            )


def _with_winsorized_reference(
    passes: Passes, layout: Layout, solution: Solution, data: Orthonormal
) -> tuple[Solution, Floats, Floats] | None:
    """Return the solution for the winsorized response, its residuals and what clipping removed
    from each weighted response; or None if least squares is a usable reference."""
    center, scale = estimate_location_scale(data.response)
    roots = np.ones(len(data.y)) if data.root_weights is None else data.root_weights
    if not scale or solution.residual_norms[0] <= _MAX_REFERENCE_RMS * scale * np.linalg.norm(
        roots
    ):
        return None
    winsorized = np.clip(data.response, center - 10 * scale, center + 10 * scale)
    coefficients = doubled.exact((solution.root @ (data.q @ (winsorized * roots)))[None])
    lower, upper = center - _CLIP_LIMIT * scale, center + _CLIP_LIMIT * scale

    def compute_residuals(block: Block) -> list[Floats]:
        clipped = block.with_responses(1, [np.clip(block.responses(1)[0], lower, upper)])
        return [combine(clipped, layout, residual_combinations(coefficients))[0]]

    return (
        replace(solution, coefficients=coefficients, perfect=np.zeros(1, bool)),
        np.concatenate(passes.reduce(compute_residuals)) * roots,
        (data.response - np.clip(data.response, lower, upper)) * roots**2,
    )


def build_problem(passes: Passes, layout: Layout, solution: Solution) -> ResistantProblem:
    """Hold the rows of `passes`, whose least-squares fit is `solution`."""
    data = Orthonormal.of(passes, solution)
    # Where most residuals are rounding errors, `min_unit` keeps the others in the solvers' range.
    if winsorized := _with_winsorized_reference(passes, layout, solution, data):
        solution, y, excess = winsorized
        min_unit = float(np.abs(y).max()) / (100 * _CLIP_LIMIT)
    else:
        y, excess = data.y, np.zeros(0)
        min_unit = float(np.abs(y).max()) / 1e6
    center, scale = estimate_location_scale(y)
    unit = max(abs(center) + scale, min_unit) or 1.0
    return ResistantProblem(
        solution,
        data.q,
        y / unit,
        unit,
        data.numbers,
        data.response,
        data.root_weights,
        bool(winsorized),
        np.flatnonzero(excess),
        excess[excess != 0],
    )


def load_problem(rows: Rows, model: str) -> ResistantProblem:
    """Check that `model` can fit all of `rows` in memory, and build its problem."""
    design, passes = rows.design, less_offset(rows)
    if design.layout.responses != 1 or not design.layout.predictors:
        raise BetahatError(f"{model} takes one response, and at least an intercept.")
    if absorbable(design.layout):
        raise BetahatError(
            f"{model} cannot absorb the many levels of {design.coding.widest}. Use lump() or by=."
        )
    require_solvable(rows)
    rows.remember()
    solution, row_count = least_squares(passes, design.layout), rows.observation_count
    if not solution.rank:
        raise BetahatError(f"{model} has nothing to estimate: every term is zero in every row.")
    if row_count <= solution.rank + 1:
        raise BetahatError(
            f"{model} needs more rows than {row_count:,} for {design.layout.predictors:,} terms."
        )
    require_memory(
        8.0 * row_count * (2 * solution.rank + 10),
        f"{model}, which holds its rows,",
        "Fit fewer rows with where=, or use erm with loss='huber', which streams.",
    )
    return build_problem(passes, design.layout, solution)


def list_unsupported_notes(estimates: Estimates) -> list[Note]:
    """Name the terms that have no standard error because too few rows determine them."""
    covariance = estimates.covariance
    if covariance is None or covariance.unknown is None:
        return []
    lacking = np.isnan(estimates.errors).all(axis=0) & ~np.isnan(estimates.values[0])
    message = (
        f"No standard error for {listing(list(compress(estimates.names, lacking)))}: too few rows "
        "(about 3 or fewer) determine the estimate to resist an outlier among them or to estimate "
        "its variance. Merge rare levels with lump()."
    )
    return [Note("leverage_one", message)]
