"""The fixed table of functions that formulas may call."""

import inspect
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from betahat.core.errors import BetahatError, listing, near_matches
from betahat.design import bases, ordering, recoding
from betahat.design.learning import Learner, State
from betahat.design.values import Misuse, Value, as_number
from betahat.formula.calculus import ELEMENTARY
from betahat.formula.tree import FEATURES, Call, Dot, Node, Operation
lazy from betahat.design.features import features


class Function(NamedTuple):
    """With a learner, it is `learn(inputs, *constants, **options)` and `apply(state, *inputs)`."""

    apply: Callable[..., Value]
    learn: Callable[..., Learner[State]] | None = None
    several_inputs: bool = False
    # Whether the learner is also shown the response and the weights.
    supervised: bool = False


def _elementary(function: Any) -> Function:
    if getattr(function, "nin", 1) == 2:
        return Function(lambda x, y: function(as_number(x), as_number(y)))
    return Function(lambda x: function(as_number(x)))


def _log(x: Value, base: Value = None) -> Value:
    return np.log(as_number(x)) if base is None else np.log(as_number(x)) / np.log(as_number(base))


def _factor(x: Value, contrast: Any = None, base: Any = None) -> Value:
    """The options are read where the factor is coded."""
    return x


def _features(state: State, *inputs: Value) -> Value:
    # Features have a design of their own, which in turn needs this table.
    return features(state, *inputs)


def _handed_down(inputs: int) -> Learner[State]:
    raise Misuse("features are given with the option features=")


FUNCTIONS = {name: _elementary(each.evaluate) for name, each in ELEMENTARY.items()} | {
    "log": Function(_log),
    "I": Function(lambda x: x),
    "C": Function(_factor),
    "factor": Function(_factor),
    "center": Function(recoding.standardise, recoding.learn_center),
    "scale": Function(recoding.standardise, recoding.learn_scale),
    "cut": Function(recoding.cut, recoding.learn_cut),
    "lump": Function(recoding.lump, recoding.learn_lump),
    "clip": Function(recoding.clip),
    "ifelse": Function(recoding.ifelse),
    "is_missing": Function(recoding.is_missing),
    "poly": Function(bases.poly, bases.learn_poly, several_inputs=True),
    "bs": Function(bases.bs, bases.learn_bs),
    "ns": Function(bases.ns, bases.learn_ns),
    "rbf": Function(bases.rbf, bases.learn_rbf),
    "hinge": Function(bases.hinge, bases.learn_hinge),
    "ordered_binary": Function(
        ordering.ordered_binary, ordering.learn_ordered_binary, supervised=True
    ),
    FEATURES: Function(_features, _handed_down, several_inputs=True),
    "fourier": Function(bases.fourier),
}
CONSTANTS: dict[str, Any] = {
    "pi": np.pi,
    "np.pi": np.pi,
    "inf": np.inf,
    "Inf": np.inf,
    "np.inf": np.inf,
}
CONSTANTS |= {"True": True, "TRUE": True, "False": False, "FALSE": False}
CONSTANTS |= {
    "Sum": "sum",
    "contr.sum": "sum",
    "Treatment": "treatment",
    "contr.treatment": "treatment",
}
_R_SPELLINGS = {"Boundary.knots": "boundary", "ref": "base"}
_WHOLE_COLUMN = ("mean", "std", "sd", "var", "median", "sum")


def require_known_functions(nodes: Iterable[Node]) -> None:
    unknown = []
    for node in (part for root in nodes for part in root.walk()):
        if isinstance(node, Call) and node.function not in FUNCTIONS:
            unknown.append(node)
        elif isinstance(node, Dot) or (isinstance(node, Operation) and node.symbol == ":"):
            raise BetahatError(
                f"{node.text!r} has a meaning only among a formula's terms, outside any call."
            )
    if unknown:
        advice = near_matches(unknown[0].function, [name for name in FUNCTIONS if name != FEATURES])
        if unknown[0].function.rpartition(".")[2] in _WHOLE_COLUMN:
            advice = "Use center() or scale(), which remember the training rows' mean."
        names = listing(list(dict.fromkeys(node.spelling for node in unknown)))
        raise BetahatError(
            f"Not allowed in a formula, which has a fixed set of functions: {names}. {advice}"
        )


@cache
def _signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function)


def invoke(function: Callable[..., Any], arguments: list[Value], options: dict[str, Value]) -> Any:
    """Call a function of the table with a user's arguments."""
    signature = _signature(function)
    # A parameter ends in an underscore where its name is taken.
    known = {name.removesuffix("_"): name for name in signature.parameters if name != "inputs"}
    named = {}
    for keyword, value in options.items():
        if (name := known.get(_R_SPELLINGS.get(keyword, keyword))) is None:
            raise Misuse(f"there is no option {keyword!r}. {near_matches(keyword, known)[:-1]}")
        named[name] = value
    try:
        bound = signature.bind(*arguments, **named).arguments
    except TypeError as error:
        raise Misuse(str(error)) from None
    for name, value in bound.items():
        is_flag = isinstance(signature.parameters[name].default, bool)
        if is_flag and not isinstance(value, bool | np.bool_):
            raise Misuse(f"{name} must be True or False")
    return function(*arguments, **named)
