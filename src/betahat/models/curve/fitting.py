"""`curve`: least squares for any equation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, Literal

import numpy as np

from betahat.core.errors import BetahatError, listing, require_choice, require_count
from betahat.core.notes import Note
from betahat.data.source import Source
from betahat.design.rows import Rows, with_rows
from betahat.design.spec import Spec
from betahat.design.weights import WeightType
from betahat.models.curve.identification import find_unsupported_parameters
from betahat.models.curve.problem import CurveProblem, split
from betahat.models.curve.solving import (
    Answer,
    answer_notes,
    profile_intervals,
    solve_linear,
    solve_nonlinear,
)
from betahat.models.curve.statement import Statement, equation_spec
from betahat.models.curve.tracing import trace_function
from betahat.models.linear_fits import finish
from betahat.models.ols import gaussian_figures, known_error_figures
from betahat.models.registry import Impute, Model, fitting, run
from betahat.numerics.block import Block, add_each
from betahat.numerics.doubled import ROUNDOFF
from betahat.results.curve import Curve, PythonCurve, PythonEquation
from betahat.results.estimates import Covariance, Estimates
from betahat.results.fit import Fit
from betahat.results.recipe import Recipe
from betahat.results.single import SingleFit


@fitting()
def curve(
    equation: str | Sequence[str] | Callable[..., Any],
    data: Any,
    *,
    start: Mapping[str, float] | None = None,
    constants: Mapping[str, float] | None = None,
    sigma: str | float | Sequence[str | float] | None = None,
    weights: str | None = None,
    weight_type: WeightType | None = None,
    bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
    intervals: Literal["wald", "profile"] = "wald",
    response: str | None = None,
    level: float = 0.95,
    max_iterations: int = 1000,
    seed: int = 0,
    impute: Impute = None,
    where: str | None = None,
    by: str | Sequence[str] | None = None,
) -> Fit:
    """Fit the parameters of an equation by least squares.

    Args:
        equation: Such as "y = a*exp(-k*t)". Any name that is not a column, a constant or pi is a
            parameter. Several, in a list or between semicolons, may share parameters.
        start: Starting values, such as k=0.5. Any that are needed and left out are searched for.
        constants: Known values, such as R=8.314.
        sigma: Known standard deviations: a number, column or expression, or one for each equation.
        bounds: The least and greatest value of some parameters; in the command, k=0:5 or k=0:.
        intervals: "profile" follows the sum of squares, and need not be symmetric.
        response: In Python, when a function stands for the equation, the column that it predicts.
        max_iterations: The most steps from any one start.
        seed: For the search for starting values.
        where: A condition that picks the rows, such as "t > 0".
    """
    return run(
        "curve",
        equation,
        data,
        start=start,
        constants=constants,
        sigma=sigma,
        weights=weights,
        weight_type=weight_type,
        bounds=bounds,
        intervals=intervals,
        response=response,
        level=level,
        max_iterations=max_iterations,
        seed=seed,
        impute=impute,
        where=where,
        by=by,
    )


def _totals(rows: Rows, statement: Statement, answer: Answer, unit: float) -> tuple[Any, ...]:
    """For each equation, in this unit: the sum of log weights, and the roots of the total and
    residual sums of squares. The last are needed only to compare several equations."""
    count, equations, point = len(statement.lefts), statement.equations, answer.point
    centres = [y[0] for y in split(rows.sample(), count)[1]]

    def summarise(block: Block) -> tuple[Any, ...]:
        inputs, responses, roots = split(block, count)
        fitted = equations(inputs, point) if count > 1 else [[responses[0]]]
        sums = []
        for y, root, centre, (own,) in zip(responses, roots, centres, fitted, strict=True):
            weights, shifted = (
                np.ones(block.size) if root is None else (root / unit) ** 2,
                y - centre,
            )
            shifted = shifted / unit if root is None else shifted
            residual = (
                (y - own) / (unit if root is None else 1) if count > 1 else np.zeros(block.size)
            )
            logs = 0.0 if root is None else 2 * np.log(root).sum()
            sums.append(
                (
                    logs,
                    weights.sum(),
                    weights @ shifted,
                    weights @ shifted**2,
                    weights @ residual**2,
                )
            )
        return (np.array(sums),)

    logs, weights, first, second, residual = rows.reduce(summarise, add_each)[0].T
    return (
        logs.sum(),
        unit * np.sqrt(np.maximum(second - first**2 / weights, 0).sum()),
        np.sqrt(residual),
    )


def _list_unsupported_notes(names: list[str]) -> list[Note]:
    message = (
        f"The term with {listing(names, 12)} fits no better than such a term could fit noise, so "
        "these parameters are not identified and have no standard errors. Drop the term, or fix "
        "its shape with constants=."
    )
    return [Note("not_identified", message, warning=True)] if names else []


def fit_rows(recipe: Recipe, rows: Rows, statement: Statement) -> SingleFit:
    equations, design = statement.equations, rows.design
    if isinstance(equations, PythonEquation):
        equations = trace_function(equations)
    if wide := [
        v.node.label for v in (*design.variables.values(), *design.responses) if v.kind != "number"
    ]:
        raise BetahatError(
            f"{wide[0]} has several columns, which an equation cannot use. Use ols, or name "
            "each column."
        )
    parameters, inputs = list(equations.parameters), [node.text for node in statement.inputs]
    bounds = statement.bounds(recipe)
    start = statement.start(recipe, bounds)
    linear = equations.linear(
        np.flatnonzero(np.isinf(bounds.lower) & np.isinf(bounds.upper)).tolist()
    )
    rows.remember()
    problem = CurveProblem.of(equations, rows, len(statement.lefts))
    if problem.size < len(parameters):
        raise BetahatError(
            f"There are more parameters ({listing(parameters)}) than values to fit "
            f"({problem.size}). Is one a mistyped column?"
        )
    if len(linear) == len(parameters):
        answer = solve_linear(problem, inputs)
    else:
        answer = solve_nonlinear(
            problem, start, linear, bounds, recipe["max_iterations"], recipe["seed"]
        )
    notes, rank = answer_notes(answer, parameters), answer.root.shape[1]
    log_weights, total, remainders = _totals(rows, statement, answer, problem.response_norm or 1.0)
    count = rows.observation_count * len(statement.lefts)
    log_weights = 0.0 if recipe["weight_type"] == "frequency" else log_weights
    figures = gaussian_figures(count, rank, np.array(answer.remainder), total, True, log_weights)
    figures = {
        name: np.asarray(value).item()
        for name, value in figures.items()
        if name not in ("f", "df_model", "adj_r2")
    }
    figures["r2"] = 1 - (answer.remainder / total) ** 2 if total else np.nan
    scale, df = figures["sigma"], figures["df_resid"]
    if recipe["sigma"] is not None:
        figures |= known_error_figures(problem.size, rank, answer.remainder, log_weights)
        scale, df = 1.0, np.inf
    elif not df:
        notes.append(
            Note(
                "saturated",
                "There are as many parameters as values: the fit has no standard errors.",
                warning=True,
            )
        )
    elif remainders.max() > 3 * remainders.min():
        message = (
            "The equations' residuals differ in size more than threefold, but are weighted "
            "alike. Give each its sigma=."
        )
        notes.append(Note("unequal_errors", message, warning=True))
    covariance = None
    if recipe["weight_type"] == "sampling":
        notes.append(Note("sampling", "With sampling weights, a curve has no standard errors."))
    elif answer.converged:
        if (
            df
            and recipe["sigma"] is None
            and answer.remainder <= 8 * ROUNDOFF * problem.response_norm
        ):
            scale = 0.0
            message = "The equation fits every row exactly, so there are no tests or intervals."
            notes.append(Note("perfect_fit", message))
        root = answer.root
        if answer.factor is not None and scale > 0:
            unsupported = find_unsupported_parameters(
                problem, answer.point, answer.factor, start, scale, df
            )
            unsupported &= ~answer.undetermined
            root = np.where(unsupported[answer.free, None], np.nan, root)
            notes += _list_unsupported_notes(list(compress(parameters, unsupported)))
        covariance = Covariance(root, answer.free, np.array([scale]), np.ones((1, 1)))
    estimates = Estimates(
        parameters,
        np.where(answer.undetermined, np.nan, answer.point)[None],
        covariance,
        df,
        recipe["level"],
    )
    if recipe["intervals"] == "profile" and answer.converged and answer.method != "linear":
        ends = profile_intervals(
            problem, answer, bounds, linear, estimates.errors[0], scale, df, recipe["level"]
        )
        estimates = replace(estimates, intervals=ends)
        notes.append(Note("profile", "The intervals are profile intervals."))
    predictor = Curve([right.text for right in equations.rights], inputs, parameters, answer.point)
    if isinstance(statement.equations, PythonEquation):
        predictor = PythonCurve([], inputs, parameters, answer.point, statement.equations)
        notes.append(
            Note("python_function", "The model is a Python function, so this fit cannot be saved.")
        )
    figures |= {
        "method": answer.method,
        "iterations": answer.iterations,
        "converged": answer.converged,
    }
    return finish("Curve", recipe, rows, predictor, estimates, [figures], notes)


def _specify(recipe: Recipe, source: Source) -> Spec:
    require_choice("intervals", recipe["intervals"], ("wald", "profile"))
    if recipe["intervals"] == "profile" and recipe["weight_type"] == "sampling":
        raise BetahatError("intervals='profile' is not valid with weight_type='sampling'.")
    require_count("max_iterations", recipe["max_iterations"])
    require_count("seed", recipe["seed"], 0)
    statement = Statement.of(recipe, source.names)
    statement.start(recipe, statement.bounds(recipe))
    return equation_spec(recipe, statement, source)


def _estimate(recipe: Recipe, spec: Spec, source: Source) -> SingleFit:
    statement = Statement.of(recipe, spec.columns)
    try:
        return with_rows(source, spec, lambda rows: fit_rows(recipe, rows, statement))
    except BetahatError as error:
        if "a number is needed, not text" not in str(error):
            raise
        raise BetahatError(
            f"{error} A name that is a column cannot be a parameter; rename the parameter."
        ) from None


MODEL = Model(_specify, _estimate, lambda recipe: "Curve")
