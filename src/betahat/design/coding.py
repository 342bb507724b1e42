"""Terms as design columns: their names, and where a block keeps each."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from math import prod

import numpy as np

from betahat.core import limits
from betahat.core.arrays import Ints
from betahat.core.errors import BetahatError
from betahat.design.variables import Variable
from betahat.formula.terms import contrasted
from betahat.numerics.layout import Grouping, Indicators, Layout

Variables = tuple[Variable, ...]
_ABSORBING_WIDTH = 4


@dataclass(frozen=True)
class CodedTerm:
    """A term's columns are its variables' columns multiplied, the first changing fastest."""

    variables: Variables
    contrasted: frozenset[str]
    columns: slice

    @cached_property
    def label(self) -> str:
        return ":".join(variable.node.label for variable in self.variables) or "Intercept"

    @cached_property
    def factors(self) -> Variables:
        return tuple(
            sorted((v for v in self.variables if v.kind == "factor"), key=lambda v: v.text)
        )

    @cached_property
    def numbers(self) -> Variables:
        return tuple(v for v in self.variables if v.kind != "factor")

    @property
    def width(self) -> int:
        return int(self.columns.stop - self.columns.start)

    def names(self) -> list[str]:
        if not self.variables:
            return ["Intercept"]
        names, *rest = (v.names(v.text in self.contrasted) for v in self.variables)
        for own in rest:
            names = [f"{earlier}:{name}" for name in own for earlier in names]
        return names

    def offsets(self, steps: dict[Variable, int], at_base: Variables = ()) -> list[int]:
        """Each column's sum of places times steps; for the `at_base` factors, the base's place."""
        found = [0]
        for variable in self.variables:
            places, step = variable.places(variable.text in self.contrasted), steps.get(variable, 0)
            places = [variable.base] * len(places) if variable in at_base else places
            found = [earlier + place * step for place in places for earlier in found]
        return found


def strides(variables: Variables, unit: int = 1) -> dict[Variable, int]:
    return {v: unit * prod(w.width for w in variables[:i]) for i, v in enumerate(variables)}


def _size(variables: Variables) -> int:
    return prod(variable.width for variable in variables)


def _require_feasible(term: CodedTerm) -> None:
    if _size(term.variables) > limits.FACTOR_CELLS:
        raise BetahatError(
            f"The term {term.label} has {_size(term.variables):,} columns; the limit is "
            f"{limits.FACTOR_CELLS:,}. Join its factors into one column, whose levels are only the "
            "combinations that occur, or use by=."
        )
    if len(term.numbers) > 1 and _size(term.numbers) > limits.DESIGN_COLUMNS:
        raise BetahatError(
            f"The term {term.label} has {_size(term.numbers):,} products; the limit is "
            f"{limits.DESIGN_COLUMNS:,}."
        )
    if len(term.variables) > 1 and any(variable.kind == "sparse" for variable in term.variables):
        raise BetahatError(
            f"In {term.label}, a sparse matrix cannot be part of an interaction. Add the "
            "products to the matrix."
        )


def code_terms(terms: list[Variables], intercept: bool) -> list[CodedTerm]:
    factors = {v.text for term in terms for v in term if v.kind == "factor"}
    codings = [frozenset[str]()] * len(terms)
    if factors:
        codings = contrasted([tuple(v.node for v in term) for term in terms], factors, intercept)
    coded, start = [CodedTerm((), frozenset(), slice(0, 1))] * intercept, int(intercept)
    for variables, own in zip(terms, codings, strict=True):
        width = prod(v.width - (v.text in own) for v in variables)
        coded.append(CodedTerm(variables, own, slice(start, start + width)))
        _require_feasible(coded[-1])
        start += width
    return coded


class Coding:
    """The design columns of some terms and responses."""

    def __init__(self, terms: list[CodedTerm], responses: Variables) -> None:
        self.terms, self.responses = terms, responses
        # The first value of each product of numeric variables, and each grouping's values.
        self.products: dict[Variables, int] = {}
        self.groupings: dict[Variables, dict[int, None]] = {}
        self.sparse = [t.variables[0] for t in terms if t.numbers and t.numbers[0].kind == "sparse"]
        self.width = 1
        for term in terms:
            if (
                term.numbers
                and term.numbers[0].kind != "sparse"
                and term.numbers not in self.products
            ):
                self.products[term.numbers] = self.width
                self.width += _size(term.numbers)
            if term.factors:
                first = self.products.get(term.numbers, 0)
                own = dict.fromkeys(range(first, first + _size(term.numbers)))
                self.groupings.setdefault(term.factors, {}).update(own)

    @cached_property
    def names(self) -> list[str]:
        names = [name for term in self.terms for name in term.names()]
        if any(
            variable.text.startswith("`") or variable.text == "Intercept"
            for t in self.terms
            for variable in t.variables
        ) and len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise BetahatError(f"Two terms would both be called {twice!r}. Rename that column.")
        return names

    @cached_property
    def constant(self) -> CodedTerm | None:
        """The term whose columns add up to 1 in every row."""
        return next((term for term in self.terms if not term.numbers and not term.contrasted), None)

    @property
    def widest(self) -> str:
        if not self.terms:
            return "no term"
        term = max(
            self.terms, key=lambda term: term.width * (1000 if term.numbers and term.factors else 1)
        )
        return f"{term.label} ({term.width:,})"

    def _anchors(self, term: CodedTerm) -> tuple[list[int], list[int]]:
        columns = range(term.columns.start, term.columns.stop)
        if not term.factors:
            margin = self.constant
            if (
                margin is None
                or margin.columns.stop > columns.start
                or margin.width * len(columns) > 1 << 20
            ):
                return [], []
            anchors = range(margin.columns.start, margin.columns.stop)
            return [c for c in columns for _ in anchors], [*anchors] * len(columns)
        for margin in self.terms:
            if not margin.numbers and (margin.factors, margin.contrasted) == (
                term.factors,
                term.contrasted,
            ):
                cells = strides(term.factors)
                by_cell = {
                    cell: margin.columns.start + i for i, cell in enumerate(margin.offsets(cells))
                }
                return [*columns], [by_cell[cell] for cell in term.offsets(cells)]
        return [], []

    @cached_property
    def layout(self) -> Layout:
        groupings = tuple(
            Grouping(_size(factors), tuple(values)) for factors, values in self.groupings.items()
        )
        responses = sum(v.width if v.kind == "wide" else 1 for v in self.responses)
        sparse = sum(variable.width for variable in self.sparse)
        starts = Layout(0, np.zeros(0), 0, groupings, sparse).starts
        pick: list[int] = []
        signed: tuple[list[int], list[int], list[float]] = ([], [], [])
        anchored: list[int] = []
        anchors: list[int] = []
        indicators, sparse_start = [], starts[-2]
        for term in self.terms:
            if term.numbers and term.numbers[0].kind == "sparse":
                pick += range(sparse_start, sparse_start := sparse_start + term.width)
                continue
            first = self.products.get(term.numbers, 0)
            if term.numbers:
                columns, margins = self._anchors(term)
                anchored += columns
                anchors += margins
            if not term.factors:
                pick += range(starts[-1] + first, starts[-1] + first + term.width)
                continue
            index = list(self.groupings).index(term.factors)
            values = groupings[index].values
            start = starts[index] + values.index(first)
            steps = strides(term.factors, len(values)) | strides(term.numbers)
            pick += [start + offset for offset in term.offsets(steps)]
            summed = [f for f in term.factors if f.sum_to_zero and f.text in term.contrasted]
            for at_base in (
                each for n in range(len(summed)) for each in combinations(summed, n + 1)
            ):
                signed[0].extend(range(term.columns.start, term.columns.stop))
                signed[1].extend(start + offset for offset in term.offsets(steps, at_base))
                signed[2].extend([(-1.0) ** len(at_base)] * term.width)
            if not term.numbers and not summed:
                indicators.append(Indicators(index, term.columns))
        columns, margins = self._anchors(
            CodedTerm((), frozenset(), slice(len(pick), len(pick) + responses))
        )
        pick += range(starts[-1] + self.width, starts[-1] + self.width + responses)
        return Layout(
            self.width + responses,
            np.array(pick, np.int64),
            responses,
            groupings,
            sparse,
            tuple(indicators),
            np.array(signed[0], np.int64),
            np.array(signed[1], np.int64),
            np.array(signed[2]),
            np.array(anchored + columns, np.int64),
            np.array(anchors + margins, np.int64),
            *self._precision(),
            self._order_by_precedence(),
        )

    def _order_by_precedence(self) -> Ints | None:
        """Factors of many levels come first, the widest and its margins before the others, so that
        a term which their levels span is the one without an estimate."""
        factors = [term for term in self.terms if not term.numbers]
        wide = [term for term in factors if term.width >= _ABSORBING_WIDTH]

        def get_width(term: CodedTerm) -> int:
            owners = (other for other in wide if set(term.variables) <= set(other.variables))
            return max((other.width for other in owners), default=0)

        terms = sorted(self.terms, key=get_width, reverse=True) if wide else self.terms
        if all(a is b for a, b in zip(terms, self.terms, strict=True)):
            return None
        return np.concatenate([np.arange(term.columns.start, term.columns.stop) for term in terms])

    def _precision(self) -> tuple[dict[int, int], frozenset[int], frozenset[int]]:
        numbering: dict[str, int] = {}
        families, extended, single = {}, set[int](), set[int]()
        for numbers, first in self.products.items():
            values, variable = range(first, first + _size(numbers)), numbers[0]
            if any(number.single for number in numbers):
                single.update(values)
            if len(numbers) == 1 and variable.family is not None:
                families.update(
                    dict.fromkeys(values, numbering.setdefault(variable.family, len(numbering) + 1))
                )
                extended.update(values if variable.extended else ())
        return families, frozenset(extended), frozenset(single)
