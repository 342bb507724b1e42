"""What the models that minimise a loss share: checks on the response, and notes on the outcome."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from betahat.core.arrays import Floats, Mask
from betahat.core.errors import BetahatError, counted, listing
from betahat.core.notes import Note
from betahat.data.source import MemorySource
from betahat.design.rows import Rows
from betahat.models.linear_fits import estimates_of, require_solvable, solution_notes
from betahat.numerics.block import Block, Mapped, Passes
from betahat.numerics.losses import Loss
from betahat.numerics.minimising import Minimum, minimise
from betahat.results.estimates import Estimates

_MIN_BIASED_RANK = 5
_MAX_BIASED_TRIALS = 10


def require_one_response(rows: Rows, model: str) -> None:
    if rows.design.layout.responses != 1:
        raise BetahatError(
            f"{model} takes one response. For successes out of trials, use glm with trials=."
        )


def require_support(block: Block, y: Floats, outside: Mask, label: str, support: str) -> None:
    if outside.any() and (outside := outside & np.isfinite(y)).any():
        place = int(outside.argmax())
        raise BetahatError(
            f"{label} must be {support}, but it is {y[place]:g} in row {block.rows[place]} "
            "(counting from 0)."
        )


def checked(passes: Passes, outside: Callable[[Floats], Mask], label: str, support: str) -> Passes:
    """The rows, with an error at any response that the model cannot have."""

    def check(block: Block) -> Block:
        y = block.responses(1)[0]
        require_support(block, y, outside(y), label, support)
        return block

    return Mapped(passes, check)


def minimum_of(
    rows: Rows,
    passes: Passes,
    loss: Loss,
    iterations: int,
    solver: str = "newton",
    after: Minimum | None = None,
    from_zero: bool = False,
) -> Minimum:
    """The passes are over these rows, perhaps changed."""
    layout = rows.design.layout
    require_solvable(rows, absorbing=loss.outputs == 1 and solver == "newton", outputs=loss.outputs)
    if not layout.predictors:
        raise BetahatError("The model has no terms to estimate. Keep the intercept.")
    rows.remember()
    size = rows.source.size if isinstance(rows.source, MemorySource) else None
    return minimise(
        passes,
        layout,
        loss,
        iterations,
        solver=solver,
        rows_in_memory=size,
        glimpse=None if "trials" in rows.design.spec.numbers else rows.glimpse(),
        after=after,
        from_zero=from_zero,
    )


def outcome_notes(rows: Rows, minimum: Minimum, way_out: str) -> list[Note]:
    names = rows.design.coding.names
    notes = solution_notes(rows, replace(minimum.first, trusted=True), names)
    if minimum.separated is not None:
        involved = [
            name
            for name, lost in zip(names, np.atleast_1d(minimum.separated.any(axis=0)), strict=True)
            if lost
        ]
        culprits = [name for name in involved if name != "Intercept"] or involved
        message = (
            f"There is separation: {listing(culprits)} can predict some rows perfectly, so the "
            f"likelihood has no maximum, and the terms involved have no finite estimate. {way_out}"
        )
        notes.append(Note("separation", message, warning=True))
    elif not minimum.outcome.converged:
        message = (
            f"The fit did not converge in {counted(minimum.iterations, 'iteration')}, so these "
            "are not the estimates, and they have no tests. Raise "
            "max_iterations=, or use the default link."
        )
        notes.append(Note("not_converged", message, warning=True))
    return notes


def describe_small_strata_bias(rows: Rows, rank: int, trial_count: float) -> list[Note]:
    """Neyman and Scott's (1948) incidental-parameter bias, of order `rank / trial_count`."""
    if rank < _MIN_BIASED_RANK or trial_count > _MAX_BIASED_TRIALS * rank:
        return []
    widest = max(rows.design.coding.terms, key=lambda term: term.width)
    source = f", mostly from {widest.label}" if 2 * widest.width > rank else ""
    message = (
        f"There is a parameter for every {trial_count / rank:.2g} observations{source}, so the "
        "estimates have a bias away from zero, which doubles a log odds ratio in matched pairs. "
        "Use fewer terms, or a linear probability model from ols."
    )
    return [Note("incidental_parameters", message, warning=True)]


def finite_estimates(minimum: Minimum, names: list[str], **fields: object) -> Estimates:
    """With no estimate for a coefficient that runs away."""
    estimates = estimates_of(
        replace(minimum.first, coefficients=minimum.coefficients), names, **fields
    )
    if minimum.separated is None:
        return estimates
    values = np.where(minimum.separated, np.nan, estimates.values)
    return replace(estimates, values=values, divergent=minimum.divergent)


def information_criteria(loglik: float, parameters: int, rows: float) -> dict[str, float]:
    return {
        "loglik": loglik,
        "aic": 2 * parameters - 2 * loglik,
        "bic": np.log(rows) * parameters - 2 * loglik,
    }
