"""Arithmetic, comparisons and three-valued logic on values."""

import operator
from typing import Any

import numpy as np

from betahat.data.columns import Labels, gaps, level_names
from betahat.design.values import (
    Misuse,
    Value,
    as_doubled,
    as_number,
    as_stored_number,
    as_truth,
    either,
    is_constant,
    is_date,
    parse_date,
    truth,
)
from betahat.numerics import doubled
from betahat.numerics.doubled import Doubled

_PLAIN = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "%": np.mod,
    "**": np.power,
}
_ORDERS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le}
_ORDERS |= {">": operator.gt, ">=": operator.ge}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
HIGHEST_EXACT_POWER = 64


def _dated(left: Value, right: Value) -> tuple[Value, Value]:
    """Text beside a date column is a date."""
    if is_date(left) and isinstance(right, str):
        return left, parse_date(right)
    return (parse_date(left), right) if is_date(right) and isinstance(left, str) else (left, right)


def arithmetic(symbol: str, left: Value, right: Value, precise: bool) -> Value:
    """In double-double if asked for, or if an operand already is."""
    left, right = map(as_stored_number, _dated(left, right))
    precise = precise or isinstance(left, Doubled) or isinstance(right, Doubled)
    if precise and symbol != "%" and not (is_constant(left) and is_constant(right)):
        a, b = as_doubled(left), as_doubled(right)
        if symbol in ("+", "-"):
            return doubled.add(a, b if symbol == "+" else b.negated())
        if symbol != "**":
            return doubled.multiply(a, b) if symbol == "*" else doubled.divide(a, b)
        if is_constant(right) and right in range(1, HIGHEST_EXACT_POWER + 1):
            return doubled.power(a, int(right))
    first, second = as_number(left), as_number(right)
    result = _PLAIN[symbol](first, second)
    # A missing value stays missing, even to the power 0.
    return np.where(np.isnan(first + 0 * second), np.nan, result)[()] if symbol == "**" else result


def _is_text(value: Value) -> bool:
    return isinstance(value, str) or (isinstance(value, Labels) and value.levels.dtype == object)


def _compare_labels(symbol: str, left: Labels, right: Value) -> Value:
    names = level_names(left.levels)
    if isinstance(right, Labels):
        first = left.mapped(left.levels, "")
        return truth(
            _ORDERS[symbol](first, right.mapped(right.levels, "")), either(gaps(left), gaps(right))
        )
    if left.declared and symbol not in ("==", "!="):
        if right not in names:
            raise Misuse(f"{right!r} is not one of the declared levels")
        return truth(_ORDERS[symbol](left.codes, names.index(right)), gaps(left))
    return truth(
        left.mapped(np.array([_ORDERS[symbol](n, right) for n in names], bool), False), gaps(left)
    )


def _exact(value: Value) -> Any:
    """A value in the type that compares it as its owner would expect."""
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iuf":
        return value
    return value if isinstance(value, int | float) else as_number(value)


def compare(symbol: str, left: Value, right: Value) -> Value:
    if is_constant(left) and not is_constant(right):
        return compare(_MIRRORED.get(symbol, symbol), right, left)
    left, right = _dated(left, right)
    if is_date(left) != (is_date(right) or isinstance(right, np.datetime64)):
        raise Misuse("a date can only be compared with a date, such as '2024-03-01'")
    if isinstance(left, Labels) and _is_text(right) and (_is_text(left) or isinstance(right, str)):
        return _compare_labels(symbol, left, right)
    if isinstance(left, Labels) and left.numeric and is_constant(right):
        return truth(left.mapped(_ORDERS[symbol](left.levels, right), False), gaps(left))
    if isinstance(right, str) and np.isnan(as_number(left)).all():
        return truth(np.zeros(len(left), bool), np.ones(len(left), bool))
    if not is_date(left):
        left, right = _exact(left), _exact(right)
    return truth(_ORDERS[symbol](left, right), np.isnan(left) | np.isnan(right))


def logic(symbol: str, *operands: Value) -> Value:
    """Kleene's logic: a missing operand matters only where it could change the answer."""
    (holds, fails), *rest = map(as_truth, operands)
    if symbol == "!":
        holds, fails = fails, holds
    for other_holds, other_fails in rest:
        if symbol == "&":
            holds, fails = holds & other_holds, fails | other_fails
        else:
            holds, fails = holds | other_holds, fails & other_fails
    return truth(holds, ~(holds | fails))


def member(left: Value, items: Value) -> Value:
    items = items if isinstance(items, list) else [items]
    if not items or not all(map(is_constant, items)) or is_constant(left):
        raise Misuse("'in' needs a column and a list of values, as in zone in ('a', 'b')")
    if _is_text(left) and all(isinstance(item, str) for item in items):
        wanted = set(items)
        return truth(
            left.mapped(np.array([n in wanted for n in left.levels], bool), False), gaps(left)
        )
    result = compare("==", left, items[0])
    for item in items[1:]:
        result = logic("|", result, compare("==", left, item))
    return result
