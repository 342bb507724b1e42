"""Dimensional analysis: the size that each parameter needs, given the sizes of the columns.

The terms of a sum should be of one size, and a function's argument of size 1. In logarithms these
conditions are linear, so least squares gives each parameter as a product of powers of the columns.
"""

from functools import lru_cache

import numpy as np

from betahat.core.arrays import Floats
from betahat.formula.tree import COMPARISONS, Call, Name, Node, Number, Operation, Sum
from betahat.models.curve.structure import Structure

_ROOTS = frozendict({"I": 1.0, "abs": 1.0, "sqrt": 1 / 2, "cbrt": 1 / 3})
_SELECTIONS = ("minimum", "maximum", "pmin", "pmax", "clip")
# The weight of a condition that gives way to any other.
_WEAK = 1e-3


def _get_constant(node: Node) -> float | None:
    if isinstance(node, Operation) and node.symbol == "-":
        value = _get_constant(node.operands[0])
        return None if value is None else -value
    return node.value if isinstance(node, Number) else None


@lru_cache(maxsize=64)
def solve_magnitudes(structure: Structure, exponent: float) -> Floats:
    """Return a row for each parameter: its log size, as weights on the log sizes of the inputs and
    of the responses, and then a constant. An unknown power is taken to be `exponent`."""
    names = [*structure.parameters, *structure.inputs]
    basis = np.eye(len(names) + len(structure.rights) + 1)
    zero, conditions = np.zeros(len(basis)), list[Floats]()

    def equate(nodes: tuple[Node, ...]) -> Floats:
        first, *others = map(measure, sorted(nodes, key=lambda n: not structure.has_inputs(n)))
        conditions.extend(other - first for other in others)
        return first

    def measure(node: Node) -> Floats:
        match node:
            case Name():
                return basis[names.index(node.name)]
            case Number():
                return basis[-1] * np.log(abs(node.value) or 1)
            case Sum() | Operation(symbol="%"):
                return equate(node.operands)
            case Operation(symbol="-"):
                return measure(node.operands[0])
            case Operation(symbol="*" | "/"):
                left, right = map(measure, node.operands)
                return left + right if node.symbol == "*" else left - right
            case Operation(symbol="**"):
                base, power = measure(node.operands[0]), _get_constant(node.operands[1])
                if power is None:
                    conditions.extend([measure(node.operands[1]), _WEAK * base])
                return base * (exponent if power is None else power)
            case Operation() if node.symbol in COMPARISONS:
                equate(node.operands)
            case Call() if node.function in _ROOTS:
                return measure(node.operands[0]) * _ROOTS[node.function]
            case Call() if node.function in _SELECTIONS:
                return equate(tuple(n for n in node.operands if _get_constant(n) != 0))
            case Call(function="ifelse"):
                measure(node.operands[0])
                return equate(node.operands[1:])
            case _:
                weight = _WEAK if isinstance(node, Call) and node.function.startswith("log") else 1
                conditions.extend([weight * measure(child) for child in node.children])
        return zero

    for i, right in enumerate(structure.rights):
        conditions.append(measure(right) - basis[len(names) + i])
    unknown, known = np.hsplit(np.array(conditions), [len(structure.parameters)])
    return np.linalg.lstsq(unknown, -known)[0]
