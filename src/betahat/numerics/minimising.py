"""From a design and a loss to the coefficients that minimise it, and their information."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from betahat.core.arrays import Floats, Mask
from betahat.core.errors import BetahatError
from betahat.numerics import doubled
from betahat.numerics.attempt import spread
from betahat.numerics.block import Block, BlockList, Mapped, Passes
from betahat.numerics.descent import (
    Objective,
    Outcome,
    Probe,
    gradient_descent,
    newton,
    quasi_newton,
)
from betahat.numerics.doubled import Doubled
from betahat.numerics.layout import Layout
from betahat.numerics.least_squares import absorbable, least_squares
from betahat.numerics.losses import Loss
from betahat.numerics.risk import Columns, LadderRisk, linearised, risk_of
from betahat.numerics.separation import find_divergent_direction
from betahat.numerics.solution import Solution


@dataclass(frozen=True)
class Minimum:
    # A row for each output.
    coefficients: Doubled
    # The first least-squares fit, which settled what can be estimated.
    first: Solution
    outcome: Outcome
    columns: Columns | None
    iterations: int
    # For each output, the direction in which its coefficients diverge, if there is separation.
    divergent: Floats | None

    @property
    def separated(self) -> Mask | None:
        """The coefficients that have no finite estimate."""
        return None if self.divergent is None else self.divergent != 0

    @property
    def value(self) -> float:
        last = self.outcome.last
        return max(
            last.value
            - (last.decrement if self.outcome.converged and last.step is not None else 0),
            0.0,
        )


def _first_fit(passes: Passes, layout: Layout, loss: Loss, flat: bool = False) -> Solution:
    """Regress the loss's first guess at the predictor; if `flat`, the guess for the mean
    response."""
    sample = passes.sample()
    mean = float(np.average(sample.responses(1)[0], weights=sample.weights))

    def change(block: Block) -> Block:
        y = block.responses(1)[0]
        target, weights = loss.start(0 * y + mean if flat else y, mean)
        target = target - block.extras["offset"] if "offset" in block.extras else target
        return block.with_responses(1, [target], weights=block.weighted(weights))

    return least_squares(Mapped(passes, change), layout, rough=True)


def _point_of(first: Solution, columns: Columns, loss: Loss) -> Floats:
    if loss.outputs > 1:
        return np.zeros(loss.outputs * len(columns.kept))
    basis = columns.basis
    on_design = np.ldexp(first.coefficients.high[0], columns.exponents)
    return (
        np.linalg.solve(
            basis.to_design(columns.padded(np.eye(len(columns.kept))))[columns.kept],
            on_design[columns.kept],
        )
        if basis.replaced
        else basis.unshifted(on_design)[columns.kept]
    )


def _warm_start(passes: Passes, layout: Layout, loss: Loss) -> tuple[Solution, Outcome] | None:
    """The fit to the sample, if that is large enough to stand for all the rows and has every
    column."""
    sample = passes.sample()
    if (
        passes.whole() is not None
        or sample.size < 40 * layout.predictors * loss.outputs
        or absorbable(layout)
    ):
        return None
    rows = BlockList([sample])
    first = _first_fit(rows, layout, loss)
    if first.aliased.any() or len(first.fragile):
        return None
    columns = Columns.of(first)
    outcome = newton(risk_of(rows, columns, loss), _point_of(first, columns, loss), 1e-2, 10)
    return (first, outcome) if outcome.converged else None


def minimise(
    passes: Passes,
    layout: Layout,
    loss: Loss,
    iterations: int,
    *,
    solver: str = "newton",
    rows_in_memory: int | None = None,
    glimpse: Passes | None = None,
    from_zero: bool = False,
    after: Minimum | None = None,
) -> Minimum:
    """Start from an earlier minimum on the same design, if there is one `after` which to go on."""
    warm = (
        _warm_start(passes, layout, loss)
        if after is None and solver == "newton" and iterations > 10 and not from_zero
        else None
    )
    first = after.first if after else warm[0] if warm else _first_fit(passes, layout, loss)
    columns = None if first.absorbed else Columns.of(first)
    objective: Objective = (
        LadderRisk(passes, layout, loss) if columns is None else risk_of(passes, columns, loss)
    )

    if after is not None and after.columns is None:
        objective, columns = LadderRisk(passes, layout, loss), None

    def start(fit: Solution) -> Floats:
        if columns is None:
            return fit.coefficients.high[0]
        if fit is first:
            return _point_of(fit, columns, loss)
        return np.linalg.solve(
            columns.root(np.eye(len(columns.kept)))[columns.kept],
            fit.coefficients.high[0, columns.kept],
        )

    def coefficients(point: Floats) -> Doubled:
        return doubled.exact(point[None]) if columns is None else columns.coefficients(point)

    def watch(directions: list[Floats]) -> list[Floats]:
        for direction in directions:
            if (
                found := find_divergent_direction(
                    passes, layout, loss, first.sizes, coefficients(direction).high
                )
            ) is not None:
                return [found]
        return []

    point, earlier = after.outcome.point if after else warm[1].point if warm else start(first), 0
    tolerance = 1e-6
    if warm and columns and rows_in_memory:
        # In memory a gradient costs a fraction of the moments; from a file, the reading costs most.
        rough = warm[1].last
        if glimpse and loss.outputs == 1:
            some = risk_of(glimpse, columns, loss).probe(point, True)
            if some.step is not None and some.decrement < 0.05 * some.spread:
                point, rough = point + some.step, some
        inverse = rough.detail[0] @ rough.detail[0].T * (rough.rows / rows_in_memory)
        point, earlier = quasi_newton(objective, point, inverse, 0.8 * tolerance)
    if solver == "gradient" and columns is not None:
        outcome = _by_gradient(objective, point * (not from_zero), columns, loss, iterations, watch)
    else:
        outcome = newton(objective, point * (not from_zero), tolerance, iterations, watch)
    if not np.isfinite(outcome.path[0]):
        outcome = newton(
            objective,
            start(_first_fit(passes, layout, loss, flat=True)),
            tolerance,
            iterations,
            watch,
        )
    if not np.isfinite(outcome.path[0]):
        raise BetahatError(
            "No starting coefficients give every row a mean that the family allows. Use its "
            "default link, or add an intercept."
        )
    if (
        columns is not None
        and loss.outputs == 1
        and not outcome.finding
        and not _is_well_conditioned(outcome.last, 1e5)
    ):
        # The weights have moved to rows in which the first fit's basis no longer tells columns
        # apart.
        point, earlier, columns = (
            coefficients(outcome.point).high[0],
            earlier + len(outcome.path),
            None,
        )
        outcome = newton(LadderRisk(passes, layout, loss), point, tolerance, iterations, watch)
    divergent = outcome.finding[0] if outcome.finding else None
    if after is not None and after.separated is not None:
        # From so far out, the steps are too small to show it again.
        divergent, outcome.converged = after.divergent, False
    return Minimum(
        coefficients(outcome.point),
        first,
        outcome,
        columns,
        earlier + len(outcome.path) - (not outcome.converged),
        divergent,
    )


def _is_well_conditioned(probe: Probe, limit: float) -> bool:
    if probe.detail is None:
        return True
    unit = probe.detail[1]
    return bool(unit.diagonal().all() and spread(unit, 0).max(initial=0) < limit)


def _by_gradient(
    objective: Objective,
    point: Floats,
    columns: Columns,
    loss: Loss,
    iterations: int,
    watch: Callable[[list[Floats]], Any],
) -> Outcome:
    metric = np.kron(np.eye(loss.outputs), columns.factor @ columns.factor.T)
    outcome = gradient_descent(objective, point, metric, 1e-9, iterations, watch)
    # One look at the curvature says whether this is the minimum; if not, whether there is any.
    check = newton(objective, outcome.point, 1e-6, 0 if outcome.converged else 100, watch)
    if outcome.converged and not check.converged:
        check = newton(objective, outcome.point, 1e-6, 100, watch)
    return replace(
        outcome,
        last=check.last if check.finding is None and len(check.path) == 1 else outcome.last,
        converged=outcome.converged and check.finding is None,
        finding=check.finding,
    )


def expected_information(
    passes: Passes, layout: Layout, loss: Loss, minimum: Minimum, exactly: bool
) -> tuple[Solution, Passes, float]:
    """The least-squares problem at the minimum: its solution, its rows and the Pearson statistic.

    Newton's last factor serves where it is the same matrix and is well conditioned, unless the
    caller needs the solution `exactly`, for a sandwich.
    """
    problem = linearised(passes, layout, loss, minimum.coefficients, "expected")
    last, columns = minimum.outcome.last, minimum.columns
    same = loss.canonical and not exactly and last.step is not None
    if columns and same and (minimum.separated is not None or _is_well_conditioned(last, 1e3)):
        return replace(minimum.first, root=columns.root(last.detail[0])), problem, last.spread
    solution = least_squares(problem, layout)
    return solution, problem, float(solution.response_norms[0] ** 2)
