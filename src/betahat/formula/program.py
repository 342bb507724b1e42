"""Expression trees as a flat list of NumPy calls, for evaluating many times."""

import operator
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from betahat.core.errors import BetahatError
from betahat.formula.calculus import ELEMENTARY
from betahat.formula.tree import Call, Node, Number, Operation, Sum


def _as_float(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*operands) * 1.0


_OPERATORS: dict[str, Callable[..., Any]] = {
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
    "%": operator.mod,
    "-": operator.neg,
}
_CONDITIONS = {
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
}
_LOGIC = {"&": np.logical_and, "|": np.logical_or, "!": np.logical_not}
_OPERATORS |= {symbol: _as_float(function) for symbol, function in (_CONDITIONS | _LOGIC).items()}
_FUNCTIONS: dict[tuple[str, int], Callable[..., Any]] = {
    (name, len(each.derivatives)): each.evaluate for name, each in ELEMENTARY.items()
}
_FUNCTIONS |= {
    ("I", 1): operator.pos,
    ("ifelse", 3): np.where,
    ("clip", 3): np.clip,
    ("log", 2): lambda x, base: np.log(x) / np.log(base),
}


def _signed_sum(signs: tuple[int, ...], total: Any, *rest: Any) -> Any:
    for sign, operand in zip(signs[1:], rest, strict=True):
        total = total + operand if sign > 0 else total - operand
    return total


def _function_of(node: Node) -> Callable[..., Any]:
    if isinstance(node, Sum):
        return partial(_signed_sum, node.signs)
    if isinstance(node, Operation) and node.symbol in _OPERATORS:
        return _OPERATORS[node.symbol]
    if (
        isinstance(node, Call)
        and not node.keywords
        and (node.function, len(node.operands)) in _FUNCTIONS
    ):
        return _FUNCTIONS[node.function, len(node.operands)]
    raise BetahatError(
        f"{node.text} cannot be used with a parameter in an equation; only arithmetic and "
        "elementary functions can."
    )


class Program:
    """Computes the outputs from the subtrees named in `inputs`. Shared subtrees are computed
    once."""

    def __init__(self, outputs: Sequence[Node], inputs: Sequence[str]) -> None:
        slots = {text: place for place, text in enumerate(inputs)}
        self._fixed: list[Any] = []
        self._steps: list[tuple[int, Callable[..., Any], list[int]]] = []

        def slot(node: Node) -> int:
            if node.text not in slots:
                operands = [slot(child) for child in node.children]
                slots[node.text] = len(inputs) + len(self._fixed)
                self._fixed.append(np.float64(node.value) if isinstance(node, Number) else None)
                if not isinstance(node, Number):
                    self._steps.append((slots[node.text], _function_of(node), operands))
            return slots[node.text]

        self._outputs = [slot(node) for node in outputs]

    def __call__(self, *inputs: Any) -> list[Any]:
        values = [*inputs, *self._fixed]
        for place, function, operands in self._steps:
            values[place] = function(*[values[i] for i in operands])
        return [values[i] for i in self._outputs]


def is_affine(node: Node, names: Container[str]) -> bool:
    """Whether the node is a constant plus a multiple of each of these names."""
    varying = [any(name in names for name in child.names) for child in node.children]
    if not any(varying):
        return True
    symbol = (
        node.symbol
        if isinstance(node, Operation)
        else node.function
        if isinstance(node, Call)
        else "+"
    )
    allowed: Mapping[str, bool] = {
        "+": True,
        "-": True,
        "I": True,
        "*": not all(varying),
        "/": not varying[-1],
        "ifelse": not varying[0],
    }
    return allowed.get(symbol, False) and all(is_affine(child, names) for child in node.children)
