"""A Python function as an equation, found by calling it with symbols for its arguments."""

from collections.abc import Callable
from numbers import Real
from typing import Any

from numpy.lib.mixins import NDArrayOperatorsMixin

from betahat.formula.calculus import ELEMENTARY, instance
from betahat.formula.tree import Call, Name, Node, Number
from betahat.results.curve import Equations, PythonEquation

_TEMPLATES = frozendict(
    add="u + v",
    subtract="u - v",
    multiply="u*v",
    divide="u/v",
    power="u**v",
    remainder="u % v",
    negative="-u",
    square="u**2",
    absolute="abs(u)",
)


class _Symbol(NDArrayOperatorsMixin):
    def __init__(self, node: Node) -> None:
        self.node = node

    def __array_ufunc__(
        self, ufunc: Callable[..., Any], method: str, *operands: Any, **options: Any
    ) -> Any:
        name = ufunc.__name__
        if (
            method != "__call__"
            or options
            or not all(isinstance(o, _Symbol | Real) for o in operands)
        ):
            return NotImplemented
        nodes = tuple(o.node if isinstance(o, _Symbol) else Number(float(o)) for o in operands)
        if name in _TEMPLATES:
            return _Symbol(instance(_TEMPLATES[name], *nodes))
        return _Symbol(Call(nodes, name)) if name in ELEMENTARY else NotImplemented

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("A symbol has no values.")

    def __bool__(self) -> bool:
        raise TypeError("A symbol has no truth value.")


def trace_function(function: PythonEquation) -> Equations:
    """Return the function as an equation if it uses only arithmetic and elementary NumPy functions,
    so that it gets the same derivatives, search and conventions. Otherwise return it as it is."""
    symbols = {name: _Symbol(Name(name)) for name in (*function.inputs, *function.parameters)}
    try:
        result = function.function(**symbols)
    except Exception:  # A real fault of the function is raised when it is called with numbers.
        return function
    if not isinstance(result, _Symbol):
        return function
    return Equations([result.node], function.parameters, [Name(n).text for n in function.inputs])
