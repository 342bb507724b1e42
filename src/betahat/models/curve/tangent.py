"""`linearize`: an equation's tangent model, and whether it is good enough."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from betahat.core.errors import BetahatError, near_matches
from betahat.core.notes import Note, raise_warnings
from betahat.core.options import checks_options
from betahat.core.threads import computing
from betahat.data.inputs import as_source
from betahat.design.rows import Rows, with_rows
from betahat.design.weights import WeightType
from betahat.formula.calculus import derivative, times, total
from betahat.formula.program import Program
from betahat.formula.tree import Name, Node, Number
from betahat.models.curve.fitting import curve
from betahat.models.curve.problem import CurveProblem
from betahat.models.curve.statement import (
    Statement,
    equation_spec,
    numbers_by_name,
    sides,
    with_values,
)
from betahat.numerics.cholesky import row_norms
from betahat.results.curve import Equations
from betahat.results.single import SingleFit

# A departure under this share of the residual standard deviation hardly changes any conclusion.
_HARMLESS = 0.1


def _folded(node: Node) -> Node:
    """With every part that has no names replaced by its value."""
    return node.substituted(
        lambda part: None if part.names or not part.children else _value_of(part)
    )


def _value_of(part: Node) -> Node | None:
    value = float(Program([part], [])()[0])
    if not np.isfinite(value):
        raise BetahatError(f"The equation has no tangent at that point: {part.text} is undefined.")
    return Number(value)


def _tangent(right: Node, point: Mapping[str, float]) -> Node:
    slopes = {name: _folded(with_values(derivative(right, name), point)) for name in point}
    changes = [
        (1, times(slope, total([(1, Name(name)), (-1, Number(point[name]))])))
        for name, slope in slopes.items()
    ]
    return total([(1, _folded(with_values(right, point))), *changes])


@checks_options
def linearize(
    equation: str | Sequence[str],
    data: Any,
    *,
    at: Mapping[str, float],
    constants: Mapping[str, float] | None = None,
    sigma: str | float | Sequence[str | float] | None = None,
    weights: str | None = None,
    weight_type: WeightType | None = None,
    level: float = 0.95,
    where: str | None = None,
) -> SingleFit:
    """Fit the tangent of an equation around a point: one Gauss-Newton step from there.

    `stats["departure"]` is the root mean square gap between the equation and its tangent at the
    solution, in residual standard deviations. A note says whether that matters.

    Args:
        equation: As for `curve`, as are the options not listed here.
        at: The point: values of parameters, of columns, or of both.
    """
    source, point = as_source(data), numbers_by_name("at", at)
    pairs = sides(
        list(equation) if isinstance(equation, list | tuple) else equation, constants, source.names
    )
    names = [name for _, right in pairs for name in right.names]
    for name in point:
        if name not in names:
            raise BetahatError(
                f"at names {name!r}, which is not on the equation's right side. "
                f"{near_matches(name, names)}"
            )
    with computing():
        tangents = [_tangent(right, point) for _, right in pairs]
    parameters = list(dict.fromkeys(name for name in names if name not in source.names))
    linear = Equations(tangents, parameters, []).linear(range(len(parameters)))
    if lacking := [name for i, name in enumerate(parameters) if i not in linear]:
        raise BetahatError(
            f"The tangent is not yet linear in {lacking[0]!r}. Give every parameter a value in at=."
        )
    fit = curve(
        [f"{left.text} = {right.text}" for (left, _), right in zip(pairs, tangents, strict=True)],
        source,
        sigma=sigma,
        weights=weights,
        weight_type=weight_type,
        level=level,
        where=where,
    )
    assert isinstance(fit, SingleFit)
    solution = {name: point.get(name, 0.0) for name in parameters} | {
        n: v for n, v in fit.coef.items() if v is not None
    }

    def norm(rights: list[str]) -> float:
        """Of what these right sides, at the solution, leave of the left sides."""
        texts = [f"{left.text} = {right}" for (left, _), right in zip(pairs, rights, strict=True)]
        recipe = replace(fit.recipe, formula=texts)
        statement = Statement.of(recipe, source.names)
        values = np.array([solution[name] for name in statement.equations.parameters])
        return with_rows(
            source,
            equation_spec(recipe, statement, source),
            partial(_residual_norm, statement, values),
        )

    with computing():
        remainder = norm([right.text for _, right in pairs])
        gap = norm(
            [
                f"({left.text}) + ({right.text}) - ({t.text})"
                for (left, right), t in zip(pairs, tangents, strict=True)
            ]
        )
        unit = 1.0 if sigma is not None else np.float64(fit.figures[0]["sigma"])
        departure = float(gap / np.sqrt(fit.stats["nobs"] * len(pairs)) / unit) if gap else 0.0
    enough = departure <= _HARMLESS
    verdict = (
        "linearising was enough"
        if enough
        else "linearising was not enough. Use curve, which repeats this step"
    )
    note = Note(
        "linearisation",
        f"At the solution the equation departs from its tangent by {departure:.2g} residual "
        f"standard deviations: {verdict}.",
        not enough,
    )
    raise_warnings([note])
    figures = fit.figures[0] | {
        "departure": departure,
        "equation_rss": remainder**2,
        "enough": enough,
    }
    return replace(fit, title="Tangent model", notes=(*fit.notes, note), figures=[figures])


def _residual_norm(statement: Statement, values: Any, rows: Rows) -> float:
    problem = CurveProblem.of(statement.equations, rows, len(statement.lefts))
    return float(
        np.nan_to_num(row_norms(problem.separated(values, np.zeros(0, int))[:, -1]), nan=np.inf)
    )
