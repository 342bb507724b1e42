"""Cross-validating least squares without refitting: per-fold moments, and exact leave-one-out.

Both hold only where the design learns nothing but levels, a shift or a scale from the rows.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from betahat.assess.outcomes import Outcomes
from betahat.core.arrays import Floats, Ints
from betahat.design.new_rows import Status
from betahat.design.rows import Rows, changed_error
from betahat.models.linear_fits import less_offset
from betahat.numerics import tuning
from betahat.numerics.block import Block, row_numbers
from betahat.numerics.combinations import combine, plain_combination
from betahat.numerics.least_squares import absorbable, least_squares
from betahat.numerics.parts import Parts
from betahat.numerics.sandwich import Scores
from betahat.numerics.solution import Solution
from betahat.results.fit import Fit
from betahat.results.linear import Linear, estimable_rows
from betahat.results.single import SingleFit


def has_shortcut(fit: Fit) -> bool:
    if (
        not isinstance(fit, SingleFit)
        or fit.recipe.model != "ols"
        or len(absorbable(fit.design.layout)) > 1
    ):
        return False
    return not fit.design.learns_more_than_scales


def _outcomes(block: Block, actual: Floats, prediction: Floats, status: Ints) -> Outcomes:
    return Outcomes(row_numbers(block.rows), actual, prediction, status, block.weights)


def _gathered(
    fit: SingleFit, rows: Rows, pairs: list[tuple[Outcomes, Floats]]
) -> tuple[Outcomes, Outcomes]:
    held_out = Outcomes.joined([own for own, _ in pairs])
    training = replace(held_out, prediction=np.hstack([fitted for _, fitted in pairs]))
    errors = training.actual - training.prediction
    found = np.einsum(
        "kn,kn->k", errors, errors if training.weights is None else errors * training.weights
    )
    sizes = np.abs(training.prediction).max(axis=1) ** 2 * (
        len(errors[0]) if training.weights is None else training.weights.sum()
    )
    fit.require_same_rows(rows, found, sizes)
    return held_out, training


def by_fold_moments(
    fit: SingleFit, rows: Rows, folds: Ints, trained_on: Sequence[Sequence[int]]
) -> tuple[Outcomes, Outcomes]:
    """The held-out and the training outcomes. `folds` has an entry for every input row, and each
    fold is predicted from those that it is `trained_on`."""
    layout, predictor = fit.design.layout, fit.predictor
    assert isinstance(predictor, Linear)

    def fold_of(block: Block) -> Ints:
        own = block.rows
        if own[-1] >= len(folds):
            raise changed_error()
        return folds[slice(own.start, own.stop, own.step) if isinstance(own, range) else own]

    parts = Parts(less_offset(rows), layout, fold_of, len(trained_on))
    solutions = {fold: parts.solve(others) for fold, others in enumerate(trained_on) if others}
    if (
        len(solutions) == len(trained_on)
        and layout.responses == 1
        and all(map(_is_plain, solutions.values()))
    ):
        full = layout.expand(
            np.vstack(
                [*(s.coefficients.high for s in solutions.values()), predictor.coefficients]
            ).T
        )
    else:
        full = None

    def visit(block: Block) -> tuple[Outcomes, Floats]:
        own, status = fold_of(block), np.zeros(block.size, np.uint8)
        actual, offset = np.array(block.responses(layout.responses)), block.extras.get("offset", 0)
        if full is not None:
            step, both = tuning.piece_rows(block.width), np.empty((2, block.size))
            bare = block.with_responses(1, [])
            for start in range(0, block.size, step):
                part = slice(start, start + step)
                each = plain_combination(bare.take(part), layout, full)
                both[0, part], both[1, part] = each[own[part], np.arange(each.shape[1])], each[-1]
            return _outcomes(block, actual, both[:1] + offset, status), both[1:] + offset
        prediction = np.full(actual.shape, np.nan)
        for fold, solution in solutions.items():
            if len(places := np.flatnonzero(own == fold)):
                piece = block.take(places)
                prediction[:, places] = combine(piece, layout, solution.coefficients)
                estimates = replace(fit.estimates, null=solution.null, sizes=solution.sizes)
                if (estimable := estimable_rows(piece, layout, estimates)) is not None:
                    prediction[:, places[~estimable]], status[places[~estimable]] = (
                        np.nan,
                        Status.NOT_ESTIMABLE,
                    )
        return _outcomes(block, actual, prediction + offset, status), predictor.combination(
            block, layout
        )

    return _gathered(fit, rows, list(rows.stream(visit)))


def _is_plain(solution: Solution) -> bool:
    """Whether float64 predicts to far below the residuals' size."""
    noise = solution.residual_norms[0] / solution.response_norms[0] * solution.response_size
    return not solution.aliased.any() and bool(
        np.abs(solution.coefficients.high[0]) @ solution.sizes < 1e5 * noise
    )


def leave_one_out(fit: SingleFit, rows: Rows) -> tuple[Outcomes, Outcomes]:
    """A row's held-out residual is its residual over one less its leverage."""
    layout, passes = fit.design.layout, less_offset(rows)
    scores = Scores(least_squares(passes, layout).whitening, np.ones(layout.responses))

    def visit(block: Block) -> tuple[Outcomes, Floats]:
        working, residuals = scores.working(passes.change(block) if passes is not rows else block)  # type: ignore[attr-defined]
        residuals = residuals / np.sqrt(block.weighted(np.ones(block.size)))
        actual, rest = np.array(block.responses(layout.responses)), 1 - scores.leverages(working)
        prediction = np.where(rest > 1e-6, actual - residuals / rest, np.nan)
        return _outcomes(
            block, actual, prediction, np.where(rest > 1e-6, 0, Status.NOT_ESTIMABLE)
        ), actual - residuals

    return _gathered(fit, rows, list(rows.stream(visit)))
