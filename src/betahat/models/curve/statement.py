"""From equations as users write them to columns, parameters, starts and bounds."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from numbers import Real
from typing import Any

import numpy as np

from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError, listing, near_matches
from betahat.data.source import Source
from betahat.design.functions import require_known_functions
from betahat.design.spec import Spec, distinct, row_expression, row_spec
from betahat.formula.parser import parse_relation
from betahat.formula.tree import Name, Node, Number, is_call
from betahat.numerics.marquardt import Bounds
from betahat.results.curve import Equations, PythonEquation, sigma_role
from betahat.results.recipe import Recipe

_MOST_PARAMETERS = 200


def numbers_by_name(option: str, given: Any) -> dict[str, float]:
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(
        isinstance(v, Real) and np.isfinite(float(v)) for v in given.values()
    ):
        raise BetahatError(
            f"{option} must map names to finite numbers, as in {option}={{'k': 0.5}}."
        )
    return {name: float(value) for name, value in given.items()}


def with_values(node: Node, values: Mapping[str, float]) -> Node:
    return node.substituted(
        lambda n: Number(values[n.name]) if isinstance(n, Name) and n.name in values else None
    )


def sides(formula: Any, constants: Any, columns: Any) -> list[tuple[Node, Node]]:
    """Each equation's left and right, with the constants' values in place."""
    texts = formula if isinstance(formula, list) else [formula]
    if (
        len(texts) == 1
        and isinstance(texts[0], str)
        and ";" in texts[0]
        and not any(mark in texts[0] for mark in "`'\"")
    ):
        texts = [text for text in texts[0].split(";") if text.strip()]
    values = numbers_by_name("constants", constants)
    if clash := [name for name in values if name in columns]:
        raise BetahatError(f"{clash[0]!r} is both a constant and a column. Rename one.")
    values |= {
        name: np.pi for name in ("pi", "np.pi") if name not in columns and name not in values
    }
    found, used = [], set[str]()
    for text in texts:
        left, _, right = parse_relation(text, "An equation")
        if left is None:
            raise BetahatError(f"An equation has two sides, as in 'y = a*exp(-k*t)'; not {text!r}.")
        require_known_functions([left, right])
        used.update(left.names, right.names)
        found.append((with_values(left, values), with_values(right, values)))
    if not found:
        raise BetahatError("Give at least one equation.")
    if unused := [name for name in constants or () if name not in used]:
        raise BetahatError(
            f"The constant {unused[0]!r} is in no equation. {near_matches(unused[0], used)}"
        )
    return found


def _data_parts(node: Node, parameters: list[str]) -> Iterator[Node]:
    """The largest subtrees that have columns and no parameters."""
    if any(name in parameters for name in node.names):
        for child in node.children:
            yield from _data_parts(child, parameters)
    elif node.names:
        yield node


@dataclass(frozen=True)
class Statement:
    lefts: list[Node]
    inputs: list[Node]
    equations: Equations

    @classmethod
    def of(cls, recipe: Recipe, columns: Any) -> Statement:
        if callable(recipe.formula):
            return cls._of_function(recipe, columns)
        if recipe["response"] is not None:
            raise BetahatError(
                "response= is for a Python function. An equation has its response on the left."
            )
        texts = recipe.formula if isinstance(recipe.formula, list) else [recipe.formula]
        constants = tuple(numbers_by_name("constants", recipe["constants"]).items())
        if not all(isinstance(text, str) for text in texts):
            raise BetahatError("An equation must be text or a Python function.")
        return cls._of_text(tuple(texts), constants, frozenset(columns))

    @staticmethod
    @lru_cache(maxsize=32)
    def _of_text(texts: tuple[str, ...], constants: Any, columns: frozenset[str]) -> Statement:
        """Groups and folds fit one equation many times, so its derivatives are kept."""
        pairs = sides(list(texts), dict(constants), columns)
        rights = [right for _, right in pairs]
        parameters = list(
            dict.fromkeys(name for right in rights for name in right.names if name not in columns)
        )
        _require_parameters(parameters)
        for left, _ in pairs:
            if misplaced := [name for name in left.names if name in parameters]:
                raise BetahatError(
                    f"The parameter {misplaced[0]!r} is on the left side, which must hold "
                    "only data. Solve for the response."
                )
        inputs = distinct(part for right in rights for part in _data_parts(right, parameters))
        if factors := [node for node in inputs if is_call(node, "C", "factor", "cut", "lump")]:
            raise BetahatError(
                f"An equation cannot hold the factor {factors[0].text}. Use by=, or ifelse(g "
                "== 'a', b1, b2)."
            )
        return Statement(
            [left for left, _ in pairs],
            inputs,
            Equations(rights, parameters, [node.text for node in inputs]),
        )

    @classmethod
    def _of_function(cls, recipe: Recipe, columns: Any) -> Statement:
        constants, response = (
            numbers_by_name("constants", recipe["constants"]),
            recipe["response"] or "y",
        )
        arguments = inspect.signature(recipe.formula).parameters.values()
        if any(a.kind in (a.VAR_POSITIONAL, a.POSITIONAL_ONLY) for a in arguments):
            raise BetahatError(
                "The function's arguments must be named after columns and parameters, as in "
                "f(t, a, k)."
            )
        wanted = [a.name for a in arguments if a.name not in constants and a.kind != a.VAR_KEYWORD]
        inputs, parameters = (
            [n for n in wanted if n in columns],
            [n for n in wanted if n not in columns],
        )
        _require_parameters(parameters)
        if response not in columns:
            raise BetahatError(
                "Name the column that the function predicts with response=. "
                f"{near_matches(response, columns)}"
            )
        function = partial(recipe.formula, **constants)
        return cls(
            [Name(response)],
            [Name(name) for name in inputs],
            PythonEquation(function, parameters, inputs),
        )

    def _by_parameter(self, option: str, given: Mapping[str, Any], blank: Any) -> list[Any]:
        parameters = self.equations.parameters
        if unknown := [name for name in given if name not in parameters]:
            raise BetahatError(
                f"{option} names {unknown[0]!r}, which is not a parameter. The parameters are "
                f"{listing(parameters, 20)}."
            )
        return [given.get(name, blank) for name in parameters]

    def bounds(self, recipe: Recipe) -> Bounds:
        try:
            ends = np.array(
                self._by_parameter("bounds", dict(recipe["bounds"] or {}), (None, None)), float
            )
            lower, upper = ends.T.reshape(2, len(ends))
        except BetahatError:
            raise
        except TypeError, ValueError:
            raise BetahatError(
                "bounds must map parameters to pairs, as in bounds={'k': (0, None)}."
            ) from None
        if (wrong := lower > upper).any():
            raise BetahatError(
                f"The lower bound of {self.equations.parameters[int(wrong.argmax())]!r} is above "
                "its upper bound."
            )
        return Bounds(
            np.where(np.isnan(lower), -np.inf, lower), np.where(np.isnan(upper), np.inf, upper)
        )

    def start(self, recipe: Recipe, bounds: Bounds) -> Floats:
        """NaN where none is given."""
        start = np.array(
            self._by_parameter("start", numbers_by_name("start", recipe["start"]), np.nan)
        )
        if (outside := (start < bounds.lower) | (start > bounds.upper)).any():
            raise BetahatError(
                f"The start of {self.equations.parameters[int(outside.argmax())]!r} is outside its "
                "bounds."
            )
        return start


def _require_parameters(parameters: list[str]) -> None:
    if not 0 < len(parameters) <= _MOST_PARAMETERS:
        raise BetahatError(
            f"The equation has {len(parameters)} parameters, and needs from 1 to "
            f"{_MOST_PARAMETERS}. A parameter is any name that is not a column or a constant."
        )


def equation_spec(recipe: Recipe, statement: Statement, source: Source) -> Spec:
    sigma, count = recipe["sigma"], len(statement.lefts)
    if sigma is not None and recipe["weights"] is not None:
        raise BetahatError("Give sigma= (known errors) or weights= (relative ones), not both.")
    sigmas = [] if sigma is None else sigma if isinstance(sigma, list) else [sigma]
    if len(sigmas) not in (0, 1, count):
        raise BetahatError(
            "sigma must be a number, column or expression, or one for each equation. Add "
            "per-row values as a column."
        )
    sigmas = sigmas * count if len(sigmas) == 1 else sigmas
    rows = row_spec(recipe.options | {"sigma": next(iter(sigmas), None)}, source)
    numbers = rows.numbers | {
        sigma_role(i): row_expression("sigma", own, source) for i, own in enumerate(sigmas)
    }
    terms = tuple((node,) for node in statement.inputs)
    return replace(
        rows, responses=tuple(statement.lefts), terms=terms, numbers=numbers, numeric=True
    ).resolved(source)
