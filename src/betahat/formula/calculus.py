"""The elementary functions, and exact derivatives of expressions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import special

from betahat.core.errors import BetahatError
from betahat.formula.parser import parse_expression
from betahat.formula.tree import COMPARISONS, Call, Name, Node, Number, Operation, Sum


class Elementary(NamedTuple):
    evaluate: Callable[..., Any]
    # The derivative in each argument, written in u and v.
    derivatives: tuple[str, ...]
    # The function's inverse, written in u, where it is increasing.
    inverse: str | None = None


def _special(name: str) -> Callable[..., Any]:
    def evaluate(x: Any) -> Any:
        return getattr(special, name)(x)

    return evaluate


ELEMENTARY = {
    "log": Elementary(np.log, ("1/u",), "exp(u)"),
    "log2": Elementary(np.log2, ("1/(u*log(2))",), "2**u"),
    "log10": Elementary(np.log10, ("1/(u*log(10))",), "10**u"),
    "log1p": Elementary(np.log1p, ("1/(1 + u)",), "expm1(u)"),
    "exp": Elementary(np.exp, ("exp(u)",), "log(u)"),
    "expm1": Elementary(np.expm1, ("exp(u)",), "log1p(u)"),
    "sqrt": Elementary(np.sqrt, ("0.5/sqrt(u)",), "maximum(u, 0)**2"),
    "cbrt": Elementary(np.cbrt, ("1/(3*cbrt(u)**2)",), "u**3"),
    "abs": Elementary(np.abs, ("sign(u)",)),
    "sign": Elementary(np.sign, ("0",)),
    "floor": Elementary(np.floor, ("0",)),
    "ceil": Elementary(np.ceil, ("0",)),
    "round": Elementary(np.rint, ("0",)),
    "sin": Elementary(np.sin, ("cos(u)",)),
    "cos": Elementary(np.cos, ("-sin(u)",)),
    "tan": Elementary(np.tan, ("1 + tan(u)**2",)),
    "arcsin": Elementary(np.arcsin, ("1/sqrt(1 - u**2)",), "sin(u)"),
    "arccos": Elementary(np.arccos, ("-1/sqrt(1 - u**2)",)),
    "arctan": Elementary(np.arctan, ("1/(1 + u**2)",), "tan(u)"),
    "sinh": Elementary(np.sinh, ("cosh(u)",), "arcsinh(u)"),
    "cosh": Elementary(np.cosh, ("sinh(u)",)),
    "tanh": Elementary(np.tanh, ("1/cosh(u)**2",), "arctanh(u)"),
    "arcsinh": Elementary(np.arcsinh, ("1/sqrt(u**2 + 1)",), "sinh(u)"),
    "arccosh": Elementary(np.arccosh, ("1/sqrt(u**2 - 1)",), "cosh(u)"),
    "arctanh": Elementary(np.arctanh, ("1/(1 - u**2)",), "tanh(u)"),
    "expit": Elementary(_special("expit"), ("expit(u)*expit(-u)",), "logit(u)"),
    "logit": Elementary(_special("logit"), ("1/(u*(1 - u))",), "expit(u)"),
    "erf": Elementary(_special("erf"), (f"{2 / np.pi**0.5!r}*exp(-u**2)",)),
    "erfc": Elementary(_special("erfc"), (f"-{2 / np.pi**0.5!r}*exp(-u**2)",)),
    "minimum": Elementary(np.minimum, ("u <= v", "u > v")),
    "maximum": Elementary(np.maximum, ("u >= v", "u < v")),
    "arctan2": Elementary(np.arctan2, ("v/(u**2 + v**2)", "-u/(u**2 + v**2)")),
}
_R_NAMES = {
    "asin": "arcsin",
    "acos": "arccos",
    "atan": "arctan",
    "asinh": "arcsinh",
    "acosh": "arccosh",
}
_R_NAMES |= {
    "atanh": "arctanh",
    "atan2": "arctan2",
    "pmin": "minimum",
    "pmax": "maximum",
    "ceiling": "ceil",
}
ELEMENTARY |= {alias: ELEMENTARY[name] for alias, name in _R_NAMES.items()}

ZERO, ONE = Number(0.0), Number(1.0)


def is_number(node: Node, value: float) -> bool:
    return isinstance(node, Number) and node.value == value


def negative(node: Node) -> Node:
    if isinstance(node, Operation) and node.symbol == "-":
        return node.operands[0]
    return node if is_number(node, 0) else Operation((node,), "-")


def total(parts: list[tuple[int, Node]]) -> Node:
    parts = [(sign, part) for sign, part in parts if not is_number(part, 0)]
    if not parts:
        return ZERO
    first = parts[0][1] if parts[0][0] > 0 else negative(parts[0][1])
    if len(parts) == 1:
        return first
    return Sum((first, *(part for _, part in parts[1:])), (1, *(sign for sign, _ in parts[1:])))


def times(left: Node, right: Node) -> Node:
    if is_number(left, 0) or is_number(right, 0):
        return ZERO
    return (
        right
        if is_number(left, 1)
        else left
        if is_number(right, 1)
        else Operation((left, right), "*")
    )


def over(left: Node, right: Node) -> Node:
    return left if is_number(left, 0) or is_number(right, 1) else Operation((left, right), "/")


def instance(template: str, *arguments: Node) -> Node:
    """A template in u and v, with these in their place."""
    given = dict(zip("uv", arguments, strict=False))
    tree = parse_expression(template, "a template")
    return tree.substituted(lambda node: given.get(node.name) if isinstance(node, Name) else None)


def _power_derivative(node: Operation, in_base: Node, in_exponent: Node) -> Node:
    base, exponent = node.operands
    lowered = (
        Number(exponent.value - 1)
        if isinstance(exponent, Number)
        else total([(1, exponent), (-1, ONE)])
    )
    raised = base if is_number(lowered, 1) else Operation((base, lowered), "**")
    # At a base of zero the limit is zero, where log(0) would leave it undefined.
    logarithm = instance("log(u + (u == 0))", base)
    return total(
        [
            (1, times(times(exponent, raised), in_base)),
            (1, times(times(node, logarithm), in_exponent)),
        ]
    )


def derivative(node: Node, name: str) -> Node:
    if name not in node.names:
        return ZERO
    if isinstance(node, Name):
        return ONE
    if isinstance(node, Operation) and node.symbol in (*COMPARISONS, "&", "|", "!"):
        return ZERO
    inner = [derivative(child, name) for child in node.children]
    if isinstance(node, Sum):
        return total(list(zip(node.signs, inner, strict=True)))
    if isinstance(node, Operation):
        if node.symbol == "-":
            return negative(inner[0])
        left, right = node.operands
        if node.symbol == "*":
            return total([(1, times(inner[0], right)), (1, times(left, inner[1]))])
        if node.symbol == "/":
            return over(total([(1, inner[0]), (-1, times(node, inner[1]))]), right)
        if node.symbol == "%":
            return total(
                [(1, inner[0]), (-1, times(instance("floor(u/v)", left, right), inner[1]))]
            )
        if node.symbol == "**":
            return _power_derivative(node, *inner)
    if isinstance(node, Call) and not node.keywords:
        if node.function == "I" and len(inner) == 1:
            return inner[0]
        if node.function == "ifelse" and len(inner) == 3:
            return Call((node.operands[0], *inner[1:]), "ifelse")
        if node.function == "log" and len(inner) == 2:
            return derivative(instance("log(u)/log(v)", *node.operands), name)
        if node.function == "clip" and len(inner) == 3:
            return derivative(
                instance(
                    "minimum(u, v)", instance("maximum(u, v)", *node.operands[:2]), node.operands[2]
                ),
                name,
            )
        rules = ELEMENTARY[node.function].derivatives if node.function in ELEMENTARY else ()
        if len(rules) == len(inner):
            pairs = zip(rules, inner, strict=True)
            return total([(1, times(instance(rule, *node.operands), own)) for rule, own in pairs])
    raise BetahatError(f"{node.text} cannot be differentiated with respect to {name!r}.")


def inverse(node: Node, value: Node) -> Node | None:
    """The one name in `node` in terms of its `value`, where each step can be undone."""
    while not isinstance(node, Name):
        varying = [i for i, child in enumerate(node.children) if child.names not in ((), ("pi",))]
        if len(varying) != 1:
            return None
        place, children = varying[0], node.children
        if isinstance(node, Sum):
            rest = [(-node.signs[i], child) for i, child in enumerate(children) if i != place]
            value = total([(node.signs[place], total([(1, value), *rest]))])
        elif isinstance(node, Operation) and (rule := _UNDONE.get((node.symbol, place))):
            value = instance(rule, value, children[-1 - place])
        elif isinstance(node, Call) and len(children) == 1 and node.function in (*ELEMENTARY, "I"):
            if (rule := "u" if node.function == "I" else ELEMENTARY[node.function].inverse) is None:
                return None
            value = instance(rule, value)
        else:
            return None
        node = children[place]
    return value


_UNDONE = {("-", 0): "-u", ("*", 0): "u/v", ("*", 1): "u/v", ("/", 0): "u*v", ("/", 1): "v/u"}
_UNDONE |= {("**", 0): "u**(1/v)", ("**", 1): "log(u)/log(v)"}
