"""What a model asks of the data: its formula and row options, checked against the columns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from betahat.core.errors import BetahatError, near_matches, require_choice
from betahat.core.notes import Note
from betahat.data.source import Source
from betahat.design.functions import CONSTANTS, require_known_functions
from betahat.design.weights import WeightType, get_weight_type
from betahat.formula.parser import parse_expression, parse_relation
from betahat.formula.terms import Term, expand, split_responses
from betahat.formula.tree import Name, Node, Number, is_call


def distinct(nodes: Iterable[Node]) -> list[Node]:
    return list({node.text: node for node in nodes}.values())


@dataclass(frozen=True)
class Spec:
    responses: tuple[Node, ...] = ()
    terms: tuple[Term, ...] = ()
    intercept: bool = False
    offsets: tuple[Node, ...] = ()
    where: Node | None = None
    # Other numbers for each row, by role: "weights", "trials", "sigma".
    numbers: dict[str, Node] = field(default_factory=dict)
    # What the user declared the weights to be. Undeclared weights are precisions.
    weight_type: WeightType | None = None
    # Columns whose values name a group of rows, by role: "cluster", "by", "folds".
    keys: dict[str, tuple[Node, ...]] = field(default_factory=dict)
    # Whether the response is a number, a class, or whichever its type suggests.
    response_kind: Literal["number", "class", "either"] = "number"
    # The class to put last, and so to code as 1 of two.
    event: str | None = None
    # Whether every term must be a number, as the inputs of an equation must.
    numeric: bool = False
    # More that a row must have, although the model does not use it.
    required: tuple[Node, ...] = ()
    # Whether gaps in the predictors are filled.
    impute: bool = False
    # Whether a level that no training row had then counts as a gap.
    lenient: bool = False
    # The terms that a selection chose among, and those that the features are made from.
    candidates: tuple[Term, ...] = ()
    encoded: tuple[Term, ...] = ()
    # States that were learnt elsewhere, by their nodes' text.
    given: dict[str, Any] = field(default_factory=dict)
    # The names that are columns. Any other is a constant such as `pi`.
    columns: tuple[str, ...] = ()
    # The columns that only `.` brought in.
    swept_in: tuple[str, ...] = ()
    notes: tuple[Note, ...] = ()

    @cached_property
    def variables(self) -> list[Node]:
        return distinct(variable for term in self.terms for variable in term)

    @cached_property
    def key_nodes(self) -> list[Node]:
        return distinct(node for nodes in self.keys.values() for node in nodes)

    @cached_property
    def nodes(self) -> list[Node]:
        """Everything that a row needs in order to be used."""
        others = [*self.offsets, *self.numbers.values(), *self.key_nodes, *self.required]
        others += [node for term in self.candidates for node in term]
        return distinct([*self.responses, *self.variables, *others])

    @cached_property
    def inputs(self) -> list[str]:
        """The columns that a prediction needs."""
        return self.columns_of([*self.variables, *self.offsets])

    @property
    def label_columns(self) -> dict[str, str]:
        """Hints for reading the columns whose values are used only as names."""
        labels = [*self.key_nodes, *(self.responses if self.response_kind == "class" else ())]
        labels += [
            node.children[0]
            for node in (*self.variables, *(node for term in self.encoded for node in term))
            if is_call(node, "C", "factor", "lump", "ordered_binary") and node.children
        ]
        return {node.name: "label" for node in labels if isinstance(node, Name)}

    def columns_of(self, nodes: Iterable[Node]) -> list[str]:
        known = set(self.columns)
        return list(dict.fromkeys(name for node in nodes for name in node.names if name in known))

    def resolved(self, source: Source) -> Spec:
        """The spec with its functions checked and its columns found."""
        nodes = [*self.nodes, *([self.where] if self.where else [])]
        require_known_functions(nodes)
        available = set(source.names)
        names = dict.fromkeys(name for node in nodes for name in node.names)
        columns = [name for name in names if name in available or name not in CONSTANTS]
        source.require(columns)
        for node in (*self.responses, *self.variables):
            if available.isdisjoint(node.names):
                raise BetahatError(
                    f"{node.text} uses no column. {near_matches(node.text, source.names)}"
                )
        return replace(self, columns=tuple(columns))


def row_expression(option: str, given: Any, source: Source) -> Node:
    """A column's name, however awkward, or an expression."""
    if isinstance(given, int | float) and not isinstance(given, bool):
        return Number(float(given))
    if not isinstance(given, str):
        raise BetahatError(
            f"{option} must be a column's name or an expression, not a {type(given).__name__}. "
            "Add the values to the data as a column."
        )
    return Name(given) if given in source.names else parse_expression(given, option)


def key_expressions(option: str, given: Any, source: Source) -> tuple[Node, ...]:
    items = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(item, str) for item in items):
        raise BetahatError(f"{option} must be a column's name or a list of them.")
    return tuple(distinct(row_expression(option, item, source) for item in items))


def row_spec(options: Mapping[str, Any], source: Source) -> Spec:
    """The part of a spec that comes from the options which models share."""
    given = {name: value for name, value in options.items() if value is not None}
    if source.own_weights and "weights" in options and "sigma" not in given:
        given.setdefault("weights", source.own_weights)
    roles = [role for role in ("weights", "trials", "sigma") if role in given]
    keys = {
        role: key_expressions(role, given[role], source)
        for role in ("cluster", "by", "folds")
        if role in given and not isinstance(given[role], int | float)
    }
    require_choice("impute", given.get("impute"), ("mean", None))
    return Spec(
        impute="impute" in given,
        weight_type=get_weight_type(given),
        required=(Name(str(given["time"])),) if "time" in given else (),
        offsets=(row_expression("offset", given["offset"], source),) if "offset" in given else (),
        where=row_expression("where", given["where"], source) if "where" in given else None,
        numbers={role: row_expression(role, given[role], source) for role in roles},
        keys={role: nodes for role, nodes in keys.items() if nodes},
    )


def formula_spec(
    formula: Any,
    options: Mapping[str, Any],
    source: Source,
    responses: bool = True,
    **settings: Any,
) -> Spec:
    relation = parse_relation(formula, "The formula")
    if not responses and (relation.symbol != "~" or relation.left is not None):
        raise BetahatError(f"This model has no response: write '~ x + z', not {formula!r}.")
    if responses and (relation.symbol != "~" or relation.left is None):
        raise BetahatError(
            f"A formula has a response, '~' and the terms, as in 'y ~ x + z'; not {formula!r}."
        )
    rows, left = row_spec(options, source), split_responses(relation.left)
    offsets = expand(relation.right, ()).offsets if "offset(" in relation.right.text else ()
    taken = {name for node in (*left, *rows.nodes, *offsets) for name in node.names}
    right = expand(relation.right, _others(source, taken))
    _require_apart(left, right.terms)
    spec = replace(
        rows,
        responses=tuple(distinct(left)),
        terms=right.terms,
        intercept=right.intercept,
        offsets=right.offsets + rows.offsets,
        notes=right.notes,
        swept_in=tuple(
            {n for term in right.terms for v in term for n in v.names} - set(relation.right.names)
        ),
        **settings,
    ).resolved(source)
    # A mistyped name after a minus would otherwise remove nothing, silently.
    known = {*source.names, *CONSTANTS}
    source.require([name for name in relation.right.names if name not in known])
    return spec


def _others(source: Source, taken: set[str]) -> list[str]:
    return [name for name in source.names if name not in taken and name not in source.unlisted]


def _require_apart(responses: Sequence[Node], terms: Sequence[Term]) -> None:
    texts = {response.text for response in responses}
    for term in terms:
        if len(term) == 1 and term[0].text in texts:
            raise BetahatError(
                f"{term[0].text} is on both sides of the formula. Remove it from the right."
            )
