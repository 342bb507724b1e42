"""Evaluate expression trees on a batch."""

from collections.abc import Container, Mapping
from typing import Any

from betahat.core.errors import BetahatError
from betahat.design import operators
from betahat.design.functions import CONSTANTS, FUNCTIONS, invoke
from betahat.design.imputing import FILLS, filled
from betahat.design.learning import State
from betahat.design.values import Misuse, Value, is_constant
from betahat.formula.tree import (
    COMPARISONS,
    Call,
    Items,
    Name,
    Node,
    Number,
    Operation,
    Sum,
    Text,
    is_call,
)


def uses_columns(node: Node, columns: Container[str]) -> bool:
    return any(name in columns for name in node.names)


def is_learnt(node: Node) -> bool:
    return isinstance(node, Call) and FUNCTIONS[node.function].learn is not None


def learnt_inputs(node: Node, columns: Container[str]) -> list[Node]:
    """The arguments of a learnt function that are data. The rest are its settings."""
    assert isinstance(node, Call)
    inputs = [argument for argument in node.arguments if uses_columns(argument, columns)]
    misplaced = inputs != list(node.arguments[: len(inputs)]) or any(
        uses_columns(option, columns) for option in node.options.values()
    )
    if misplaced or not inputs or (len(inputs) > 1 and not FUNCTIONS[node.function].several_inputs):
        raise BetahatError(
            f"In {node.text}, a column must come first, and the settings must be constants."
        )
    return inputs


def _is_arithmetic(node: Node) -> bool:
    operation = isinstance(node, Operation) and node.symbol in ("*", "/", "**", "-")
    return operation or isinstance(node, Sum) or is_call(node, "I")


def multiplies_columns(node: Node, columns: Container[str]) -> bool:
    """Whether the arithmetic holds a power or product of columns, whose rounding would matter."""
    if not _is_arithmetic(node):
        return False
    if isinstance(node, Operation) and node.symbol in ("*", "**"):
        left, right = (uses_columns(operand, columns) for operand in node.operands)
        if left and right == (node.symbol == "*"):
            return True
    return any(multiplies_columns(child, columns) for child in node.children)


def is_polynomial(node: Node) -> bool:
    """Whether double-double evaluates it with no rounding to speak of."""
    if isinstance(node, Operation) and node.symbol == "**":
        exponent = node.operands[1]
        whole = isinstance(exponent, Number) and exponent.value in range(
            1, operators.HIGHEST_EXACT_POWER + 1
        )
        return whole and is_polynomial(node.operands[0])
    return isinstance(node, Name | Number) or (
        _is_arithmetic(node) and all(map(is_polynomial, node.children))
    )


class Evaluator:
    """Each distinct subtree is evaluated once."""

    def __init__(
        self, columns: Mapping[str, Value], states: Mapping[str, State], precise: bool = True
    ) -> None:
        self.columns, self.states, self.precise = columns, states, precise
        self._fills = states[FILLS]["fills"] if FILLS in states else {}
        self._known: dict[tuple[str, bool], Value] = {}

    def __call__(self, node: Node, precise: bool = False) -> Value:
        if isinstance(node, Name):
            if node.name in self._fills:
                return filled(self.columns[node.name], self._fills[node.name])
            return self.columns[node.name] if node.name in self.columns else CONSTANTS[node.name]
        if isinstance(node, Number):
            # Identifiers may be too long for a float.
            return (
                int(node.spelling)
                if node.spelling.isdigit() and 2**53 < node.value < 2**63
                else node.value
            )
        precise = precise or (self.precise and multiplies_columns(node, self.columns))
        key = (node.text, precise)
        if key not in self._known:
            try:
                self._known[key] = self._evaluate(node, precise)
            except Misuse as error:
                raise BetahatError(f"In {node.text}: {error}.") from None
        return self._known[key]

    def _evaluate(self, node: Node, precise: bool) -> Value:
        if isinstance(node, Text):
            return node.value
        if self._fills and is_call(node, "is_missing"):
            states = {text: state for text, state in self.states.items() if text != FILLS}
            return Evaluator(self.columns, states)(node)
        if is_learnt(node):
            assert isinstance(node, Call)
            inputs = map(self, learnt_inputs(node, self.columns))
            return FUNCTIONS[node.function].apply(self.states[node.text], *inputs)
        operands = [self(child, precise and _is_arithmetic(node)) for child in node.children]
        if isinstance(node, Items):
            if not all(map(is_constant, operands)):
                raise Misuse("a list can hold only constants")
            return operands
        if isinstance(node, Call):
            count = len(node.arguments)
            options = dict(zip(node.keywords, operands[count:], strict=True))
            return _scalar(invoke(FUNCTIONS[node.function].apply, operands[:count], options))
        if isinstance(node, Sum):
            result = operands[0]
            for sign, operand in zip(node.signs[1:], operands[1:], strict=True):
                result = operators.arithmetic("+" if sign > 0 else "-", result, operand, precise)
            return result
        assert isinstance(node, Operation)
        return _operate(node.symbol, operands, precise)


def _scalar(value: Any) -> Value:
    return value[()] if getattr(value, "shape", None) == () else value


def _operate(symbol: str, operands: list[Value], precise: bool) -> Value:
    if symbol == "-":
        return operators.arithmetic("-", 0.0, operands[0], precise)
    if symbol in ("&", "|", "!"):
        return operators.logic(symbol, *operands)
    if symbol in ("in", "not in"):
        found = operators.member(*operands)
        return found if symbol == "in" else operators.logic("!", found)
    if symbol in COMPARISONS:
        return operators.compare(symbol, *operands)
    return operators.arithmetic(symbol, operands[0], operands[1], precise)
