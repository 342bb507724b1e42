"""The learnt design: from the values of a batch to a block of numbers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
lazy from scipy import sparse

from betahat.core.arrays import Array, Floats, Ints
from betahat.core.errors import BetahatError
from betahat.data.columns import is_sparse
from betahat.design.coding import Coding, Variables, code_terms, strides
from betahat.design.functions import require_known_functions
from betahat.design.imputing import FILLS
from betahat.design.learning import State
from betahat.design.levels import Levels
from betahat.design.ranges import TrainingRanges
from betahat.design.screening import numbers_of
from betahat.design.spec import Spec
from betahat.design.values import Misuse, Value, Wide, as_doubled, as_stored_number
from betahat.design.variables import Variable
from betahat.design.weights import WEIGHT_SCALE
from betahat.formula.parser import parse_expression
from betahat.formula.terms import Term
from betahat.formula.tree import FEATURES, Node, is_call
from betahat.numerics import doubled
from betahat.numerics.block import Block
from betahat.numerics.doubled import Doubled
from betahat.numerics.layout import Layout
lazy from betahat.design.features import Step


def _parts(variable: Variable, value: Value) -> list[Any]:
    """A numeric variable as vectors, `Doubled` vectors and matrices."""
    if variable.kind in ("wide", "sparse"):
        if isinstance(value, Wide):
            return value.parts
        shape = getattr(value, "shape", ())
        if shape[1:] != (variable.width,):
            raise BetahatError(
                f"{variable.node.label!r} must be a matrix of {variable.width} columns, as it "
                "was in the fit."
            )
        if variable.kind == "wide":
            return [value.toarray() if is_sparse(value) else value]
        return [sparse.csr_array(value)]
    try:
        return [as_stored_number(value)]
    except Misuse as error:
        raise BetahatError(f"For {variable.node.label}, {error}.") from None


def _product(numbers: Variables, values: Mapping[str, Value]) -> list[Any]:
    first, *rest = (_parts(variable, values[variable.text]) for variable in numbers)
    for other in rest:
        first = [doubled.multiply(a, b) for b in _vectors(other) for a in _vectors(first)]
    return first


def _vectors(parts: list[Any]) -> list[Doubled]:
    return [
        as_doubled(v)
        for part in parts
        for v in (part.T if getattr(part, "ndim", 1) == 2 else [part])
    ]


@dataclass(frozen=True, eq=False)
class Design:
    spec: Spec
    # What each learnt function remembers, and what each variable is, by their text.
    states: dict[str, State]
    variables: dict[str, Variable]
    responses: tuple[Variable, ...]
    # Whether each column was "number", "text", "date" or "truth".
    kinds: dict[str, str]
    # The levels of each key. They are not saved.
    keys: dict[str, Levels]
    # The names of what a model gives for each row, where those are not its responses.
    outputs: tuple[str, ...] = ()
    ranges: TrainingRanges = field(default_factory=TrainingRanges)

    @cached_property
    def coding(self) -> Coding:
        terms = [tuple(self.variables[node.text] for node in term) for term in self.spec.terms]
        return Coding(code_terms(terms, self.spec.intercept), self.responses)

    @property
    def layout(self) -> Layout:
        return self.coding.layout

    @cached_property
    def response_names(self) -> list[str]:
        return (
            list(self.outputs)
            or [n for v in self.responses for n in ([v.node.label] if v.levels else v.names(False))]
            or ["density"]
        )

    @cached_property
    def factors(self) -> list[Variable]:
        return [variable for variable in self.variables.values() if variable.levels is not None]

    @cached_property
    def self_checking(self) -> frozenset[str]:
        """The nodes whose gaps would show in any sum over a block."""
        plain = [*self.variables.values(), *self.responses]
        scanned = {
            node.text
            for node in (*self.spec.offsets, *self.spec.numbers.values(), *self.spec.key_nodes)
        }
        scanned |= {v.text for v in plain if v.kind in ("factor", "sparse")}
        return frozenset(variable.text for variable in plain) - scanned

    @property
    def has_components(self) -> bool:
        return bool(self.outputs) and not self.responses

    @property
    def has_levels(self) -> bool:
        return bool(self.factors) or any("levels" in state for state in self.states.values())

    @property
    def learns_more_than_scales(self) -> bool:
        """Whether a fold's own design would differ by more than levels, a shift or a scale."""
        spec = self.spec
        # Centring a main effect beside an intercept changes no prediction; anywhere else it might.
        harmless = [
            term[0]
            for term in spec.terms
            if spec.intercept and len(term) == 1 and is_call(term[0], "center", "scale", "poly")
        ]
        elsewhere = [node for node in spec.nodes if node not in harmless]
        elsewhere += [node for term in spec.terms if len(term) > 1 for node in term]
        elsewhere += [child for node in harmless for child in node.children]
        filling = any(self.states.get(FILLS, {}).get("counts", {}).values())
        return filling or any(
            part.text in self.states for node in elsewhere for part in node.walk()
        )

    def narrowed(self, terms: tuple[Term, ...]) -> Design:
        """The design of some of the terms, on the rows that have them all."""
        spec = replace(self.spec, terms=terms, candidates=self.spec.terms)
        variables = {node.text: self.variables[node.text] for node in spec.variables}
        return replace(self, spec=spec, variables=variables)

    def without_keys(self) -> Design:
        """The keys' levels are the user's identifiers, which a fit has no need to keep."""
        if not self.keys:
            return self
        design = replace(self, keys={})
        vars(design)["coding"] = self.coding
        return design

    @cached_property
    def ungrouped(self) -> Design:
        """The design of one group's own fit."""
        keys = {role: nodes for role, nodes in self.spec.keys.items() if role != "by"}
        return replace(self, spec=replace(self.spec, keys=keys), keys={})

    def encode(self, values: Mapping[str, Value]) -> dict[str, Ints]:
        return {
            v.text: v.levels.encode(values[v.text]) for v in self.factors if v.levels is not None
        }

    def response_columns(self, values: Mapping[str, Value]) -> list[Any]:
        return [
            part
            for v in self.responses
            for part in (
                [v.levels.encode(values[v.text])] if v.levels else _parts(v, values[v.text])
            )
        ]

    def block(
        self,
        rows: Ints | range,
        values: Mapping[str, Value],
        codes: Mapping[str, Ints],
        responses: list[Any],
    ) -> Block:
        """The block for rows that have no gaps. Numbers that `values` lacks are left out."""
        coding, spec = self.coding, self.spec
        columns: list[Array] = []
        lows: dict[int, Floats] = {}
        value = 1
        for part in [
            *(p for numbers in coding.products for p in _product(numbers, values)),
            *responses,
        ]:
            if isinstance(part, Doubled):
                if np.ndim(part.low):
                    lows[value] = part.low
                part = part.high
            columns.append(part)
            value += part.shape[1] if part.ndim == 2 else 1
        cells = [
            reduce(
                np.add,
                (
                    codes[v.text] * np.int32(step) if step > 1 else codes[v.text]
                    for v, step in strides(factors).items()
                ),
            )
            for factors in coding.groupings
        ]
        extras = {
            role: numbers_of(role, node, values)
            for role, node in spec.numbers.items()
            if node.text in values
        }
        if "weights" in extras and spec.weight_type == "frequency":
            extras["frequency"] = extras["weights"]
        elif "weights" in extras and WEIGHT_SCALE in self.states:
            extras["weights"] = extras["weights"] / self.states[WEIGHT_SCALE]["mean"]
        if spec.offsets:
            extras["offset"] = reduce(
                np.add, (numbers_of("offset", node, values) for node in spec.offsets)
            )
        return Block(
            rows, columns, lows, cells, extras.pop("weights", None), self._sparse(values), extras
        )

    def _sparse(self, values: Mapping[str, Value]) -> Any:
        matrices = [_parts(variable, values[variable.text])[0] for variable in self.coding.sparse]
        if len(matrices) < 2:
            return matrices[0] if matrices else None
        return sparse.hstack(matrices, format="csr")

    def to_plain(self) -> dict[str, Any]:
        spec = self.spec
        return {
            "responses": [variable.to_plain() for variable in self.responses],
            "variables": [variable.to_plain() for variable in self.variables.values()],
            "terms": [[node.text for node in term] for term in spec.terms],
            "intercept": spec.intercept,
            "offsets": [node.text for node in spec.offsets],
            "where": spec.where and spec.where.text,
            "numbers": {role: node.text for role, node in spec.numbers.items()},
            "keys": {role: [node.text for node in nodes] for role, nodes in spec.keys.items()},
            "weight_type": spec.weight_type,
            "limits": self.ranges.get_limits(set(spec.inputs)),
            "response_kind": spec.response_kind,
            "event": spec.event,
            "numeric": spec.numeric,
            "columns": self.kinds,
            "states": self.states,
            "lenient": spec.lenient,
            "required": [node.text for node in spec.required],
            "outputs": self.outputs,
            "candidates": [[node.text for node in term] for term in spec.candidates],
            "encoded": [[node.text for node in term] for term in spec.encoded],
        }

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Design:
        def node(text: str) -> Node:
            tree = parse_expression(text, "A saved expression")
            require_known_functions([tree])
            return tree

        def variable(own: Mapping[str, Any]) -> Variable:
            levels = Levels.from_plain(own["levels"]) if own["kind"] == "factor" else None
            coding = (
                (own["sum_to_zero"], range(len(levels))[own["base"]]) if levels is not None else ()
            )
            return Variable(node(own["text"]), own["kind"], tuple(own["suffixes"]), levels, *coding)

        responses = tuple(map(variable, plain["responses"]))
        variables = {each.text: each for each in map(variable, plain["variables"])}
        spec = Spec(
            responses=tuple(response.node for response in responses),
            terms=tuple(tuple(variables[text].node for text in term) for term in plain["terms"]),
            intercept=bool(plain["intercept"]),
            offsets=tuple(map(node, plain["offsets"])),
            where=plain["where"] and node(plain["where"]),
            numbers={role: node(text) for role, text in plain["numbers"].items()},
            keys={role: tuple(map(node, texts)) for role, texts in plain["keys"].items()},
            weight_type=plain.get("weight_type"),
            response_kind=plain["response_kind"],
            event=plain["event"],
            numeric=plain["numeric"],
            columns=tuple(plain["columns"]),
            required=tuple(map(node, plain.get("required", ()))),
            lenient=bool(plain.get("lenient")),
            impute=FILLS in plain["states"],
            candidates=tuple(tuple(map(node, term)) for term in plain.get("candidates", ())),
            encoded=tuple(tuple(map(node, term)) for term in plain.get("encoded", ())),
        )
        states = dict(plain["states"])
        for text in [text for text in states if text.startswith(FEATURES + "(")]:
            states[text] = Step(states[text])
        outputs = tuple(plain.get("outputs", ()))
        ranges = TrainingRanges.from_limits(plain.get("limits", {}))
        return cls(spec, states, variables, responses, dict(plain["columns"]), {}, outputs, ranges)
