"""What each variable of a formula turned out to be."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError, near_matches, require_choice
from betahat.data.columns import is_sparse, level_names
from betahat.design.evaluation import Evaluator, is_polynomial
from betahat.design.levels import Census, Levels
from betahat.design.values import Value, Wide, is_categorical
from betahat.formula.tree import FEATURES, Call, Name, Node, is_call
from betahat.numerics.doubled import Doubled


@dataclass(frozen=True, eq=False)
class Variable:
    node: Node
    kind: Literal["number", "wide", "sparse", "factor"]
    # The names of a wide or sparse variable's columns.
    suffixes: tuple[str, ...] = ()
    levels: Levels | None = None
    sum_to_zero: bool = False
    # The level that has no column of its own, when the factor is coded by contrasts.
    base: int = 0
    # How precise its values are; see `Layout`.
    family: str | None = None
    extended: bool = False
    single: bool = False

    @property
    def width(self) -> int:
        return len(self.levels) if self.levels is not None else len(self.suffixes) or 1

    def places(self, contrasted: bool) -> list[int]:
        """The levels, or columns, that get a design column."""
        places = list(range(self.width))
        if contrasted:
            del places[self.base]
        return places

    def names(self, contrasted: bool) -> list[str]:
        label = self.node.label
        if is_call(self.node, FEATURES):
            return list(self.suffixes)
        if self.levels is None:
            return [f"{label}[{suffix}]" for suffix in self.suffixes] or [label]
        start = f"{label}[" + ("" if not contrasted else "S." if self.sum_to_zero else "T.")
        names = [f"{start}{name}]" for name in self.levels.names]
        if contrasted:
            del names[self.base]
        return names

    def coding(self, contrasted: bool) -> Floats:
        """A row for each level or column, and a column for each design column."""
        matrix = np.eye(self.width)[:, self.places(contrasted)]
        if contrasted and self.sum_to_zero:
            matrix[self.base] = -1
        return matrix

    @cached_property
    def text(self) -> str:
        return self.node.text

    def to_plain(self) -> dict[str, Any]:
        plain: dict[str, Any] = {
            "text": self.text,
            "kind": self.kind,
            "suffixes": list(self.suffixes),
        }
        if self.levels is not None:
            plain |= {
                "levels": self.levels.to_plain(),
                "sum_to_zero": self.sum_to_zero,
                "base": self.base,
            }
        return plain


def is_factor(node: Node, value: Value) -> bool:
    return is_call(node, "C", "factor") or is_categorical(value)


def numeric_variable(node: Node, value: Value) -> Variable:
    if isinstance(value, Wide):
        family = node.names[0] if value.polynomial and is_polynomial(node.children[0]) else None
        family = family if len(node.children[0].names) == 1 else None
        return Variable(
            node, "wide", tuple(value.suffixes), family=family, extended=value.polynomial
        )
    single = getattr(value, "dtype", None) in (np.float32, np.float16)
    if getattr(value, "ndim", 1) == 2:
        if not value.shape[1]:
            raise BetahatError(f"The matrix {node.label!r} has no columns.")
        suffixes = tuple(map(str, range(value.shape[1])))
        return Variable(node, "sparse" if is_sparse(value) else "wide", suffixes, single=single)
    if isinstance(node, Name):
        return Variable(node, "number", family=node.name, single=single)
    family = node.names[0] if len(node.names) == 1 and is_polynomial(node) else None
    extended = isinstance(value, Doubled)
    return Variable(node, "number", family=family if extended else None, extended=extended)


def level_place(levels: Levels, wanted: Any, what: str) -> int:
    name = level_names(np.array([wanted]))[0]
    if name not in levels.places:
        raise BetahatError(
            f"{what} {name!r} is not a level of the rows in use. {near_matches(name, levels.names)}"
        )
    return levels.places[name]


def factor_variable(node: Node, census: Census) -> Variable:
    variable = Variable(node, "factor", levels=Levels(census.levels))
    if not is_call(node, "C", "factor"):
        _require_not_numbers(node, census)
        return variable
    assert isinstance(node, Call)
    assert variable.levels is not None
    settings = dict(zip(("contrast", "base"), node.arguments[1:], strict=False)) | node.options
    if "ref" in settings:
        settings["base"] = settings.pop("ref")
    try:
        given = {name: Evaluator({}, {})(setting) for name, setting in settings.items()}
    except KeyError:
        raise BetahatError(
            f"In {node.text}, the options must be constants; put a level in quotes."
        ) from None
    contrast = str(given.get("contrast", "treatment")).lower()
    require_choice("contrast", contrast, ("treatment", "sum"))
    base = variable.width - 1 if contrast == "sum" else 0
    if "base" in given:
        base = level_place(variable.levels, given["base"], f"In {node.text}, the base")
    return replace(variable, sum_to_zero=contrast == "sum", base=base)


def _reads_as_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _require_not_numbers(node: Node, census: Census) -> None:
    """Measurements that are stored as text would silently become a level each."""
    if census.declared or census.levels.dtype != object or len(census.levels) < 20:
        return
    levels = census.levels.tolist()
    if np.mean([_reads_as_number(level) for level in levels[:: len(levels) // 50 + 1]]) < 0.8:
        return
    strays = [level for level in levels if not _reads_as_number(level)]
    if len(strays) <= len(levels) // 10 and (strays or any("." in level for level in levels)):
        cause = f", because of values such as {strays[0]!r}" if strays else ""
        raise BetahatError(
            f"Column {node.label!r} holds numbers as text{cause}. Convert it to numbers or, if its "
            f"{len(levels):,} values are really levels, write C({node.text})."
        )
