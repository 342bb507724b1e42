"""Equations with parameters: their values, exact derivatives and predictions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from betahat.core.arrays import Floats, Ints
from betahat.core.errors import BetahatError
from betahat.design.design import Design
from betahat.formula.calculus import derivative
from betahat.formula.parser import parse_expression
from betahat.formula.program import Program, is_affine
from betahat.formula.tree import Name, Node
from betahat.numerics.block import Block
from betahat.results.estimates import Estimates
from betahat.results.linear import with_interval
from betahat.results.predictor import Predictor, Request, Scores


class Equations:
    """Right sides, as functions of the parameters and of the subtrees that hold only data."""

    # A singular value under this, with unit columns, is no more than the error of the derivatives.
    resolution = 1e-12
    broadcasts = True

    def __init__(
        self, rights: Sequence[Node], parameters: Sequence[str], inputs: Sequence[str]
    ) -> None:
        self.rights, self.parameters, self.inputs = rights, parameters, inputs
        self._leaves = [*inputs, *(Name(name).text for name in parameters)]
        self.slopes = [[derivative(right, name) for name in parameters] for right in rights]
        self._programs: dict[tuple[int, ...], Program] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Equations, (self.rights, self.parameters, self.inputs)

    def linear(self, candidates: Sequence[int]) -> Ints:
        """As many of the candidates as can be solved for together."""
        chosen: list[int] = []
        for place in candidates:
            names = {self.parameters[i] for i in (*chosen, place)}
            if all(is_affine(right, names) for right in self.rights):
                chosen.append(place)
        return np.array(chosen, np.int64)

    def __call__(
        self, inputs: Sequence[Any], point: Sequence[Any] | Floats, wanted: Sequence[int] = ()
    ) -> list[list[Any]]:
        """For each equation, its derivatives in the wanted parameters and then its value."""
        key = tuple(wanted)
        if key not in self._programs:
            pairs = zip(self.rights, self.slopes, strict=True)
            outputs = [
                node for right, slopes in pairs for node in (*(slopes[i] for i in key), right)
            ]
            self._programs[key] = Program(outputs, self._leaves)
        values = self._programs[key](*inputs, *point)
        return [values[i : i + len(key) + 1] for i in range(0, len(values), len(key) + 1)]


class PythonEquation(Equations):
    """A user's function, differentiated by central differences."""

    resolution = 1e-8
    broadcasts = False

    def __init__(
        self, function: Callable[..., Any], parameters: Sequence[str], inputs: Sequence[str]
    ) -> None:
        self.function, self.parameters, self.inputs, self.rights = function, parameters, inputs, []

    def __reduce__(self) -> tuple[Any, ...]:
        return PythonEquation, (self.function, self.parameters, self.inputs)

    def linear(self, candidates: Sequence[int]) -> Ints:
        return np.zeros(0, np.int64)

    def __call__(
        self, inputs: Sequence[Any], point: Sequence[Any] | Floats, wanted: Sequence[int] = ()
    ) -> list[list[Any]]:
        def at(values: Floats) -> Floats:
            result = np.asarray(
                self.function(
                    **dict(zip([*self.inputs, *self.parameters], [*inputs, *values], strict=True))
                ),
                float,
            )
            if inputs and result.shape not in ((), inputs[0].shape):
                raise BetahatError(
                    "The function must return one value for each row, not an array of shape "
                    f"{result.shape}."
                )
            return result

        centre, slopes = np.array(point, float), []
        for i in wanted:
            step = np.zeros(len(centre))
            step[i] = 3e-6 * (abs(centre[i]) or 1e-3)
            slopes.append(
                (at(centre + step) - at(centre - step)) / ((centre + step)[i] - (centre - step)[i])
            )
        return [[*slopes, at(centre)]]


def defined_slopes(parts: list[Any]) -> list[Any]:
    """Where the value is finite, an undefined slope is 0 times infinity, as in (x/c)**b at x =
    0."""
    return [np.where(np.isnan(slope) & np.isfinite(parts[-1]), 0.0, slope) for slope in parts[:-1]]


def sigma_role(equation: int) -> str:
    return f"sigma {equation + 1}" if equation else "sigma"


def known_errors(block: Block, count: int) -> Floats:
    """Each equation's `sigma` in each row; NaN where the block does not have it."""
    blank = np.full(block.size, np.nan)
    return np.array([block.extras.get(sigma_role(i), blank) for i in range(count)])


def inputs_of(block: Block, count: int) -> list[Floats]:
    return [np.asarray(column, np.float64) for column in block.columns[:count]]


@dataclass(frozen=True, eq=False)
class Curve(Predictor):
    kind = "curve"
    # The right sides, with the constants' values in place of their names.
    rights: list[str]
    inputs: list[str]
    parameters: list[str]
    values: Floats

    @cached_property
    def equations(self) -> Equations:
        return Equations(
            [parse_expression(text, "A saved equation") for text in self.rights],
            self.parameters,
            self.inputs,
        )

    def score(self, block: Block, design: Design, estimates: Estimates, request: Request) -> Scores:
        covariance, inputs = estimates.covariance, inputs_of(block, len(self.inputs))
        wanted = covariance.covered.tolist() if request.interval and covariance else []
        found = self.equations(inputs, self.values, wanted)
        # A gap must show even where the equation would hide it, as a comparison does.
        gaps = sum((0 * column for column in inputs), np.zeros(block.size))
        scores = Scores(np.array([parts[-1] + gaps for parts in found]))
        if not request.interval:
            return scores
        errors, noise = np.full(scores.prediction.shape, np.nan), np.nan
        if covariance is not None:
            slopes = [
                np.reshape([slope + gaps for slope in defined_slopes(parts)], (-1, block.size)).T
                for parts in found
            ]
            errors, noise = (
                np.array([covariance.errors(own @ covariance.root) for own in slopes]),
                covariance.scale[0],
            )
        if (
            request.interval == "prediction"
            and "sigma" in design.spec.numbers
            and "sigma" not in block.extras
        ):
            raise BetahatError(
                "A prediction interval needs each new row's sigma, "
                f"{design.spec.numbers['sigma'].label}. Add it, or use interval='confidence'."
            )
        sigma = known_errors(block, len(found)) if "sigma" in design.spec.numbers else noise
        return with_interval(scores, errors, block, design, request, sigma, estimates.df)

    def deviances(self, block: Block, scores: Scores) -> Floats:
        squares = super().deviances(block, scores)
        return (
            squares / known_errors(block, len(squares)) ** 2 if "sigma" in block.extras else squares
        )

    def remarks(self, design: Design) -> list[str]:
        columns = design.spec.columns_of(design.spec.variables)
        return [
            f"Parameters: {', '.join(self.parameters)}. Columns: {', '.join(columns) or 'none'}."
        ]


@dataclass(frozen=True, eq=False)
class PythonCurve(Curve):
    function: PythonEquation

    @cached_property
    def equations(self) -> Equations:
        return self.function

    def to_plain(self) -> dict[str, Any]:
        raise BetahatError(
            "A fit of a Python function cannot be saved, because a model file holds no code. "
            "Write it as an equation."
        )
