"""What an expression evaluates to, and conversions between those forms.

A value is a column, a constant (number, text or list), a `Doubled` column, or `Wide`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.core.arrays import Floats, Mask
from betahat.core.errors import BetahatError
from betahat.data.columns import TRUTH, Labels, gaps, is_sparse, rows_with
from betahat.numerics.doubled import Doubled, two_sum

type Value = Any


class Misuse(BetahatError):
    """A mistake inside an expression. Whoever evaluates it adds which expression."""


@dataclass(frozen=True)
class Wide:
    """Several columns under one name: vectors, `Doubled` vectors or matrices, side by side."""

    parts: list[Any]
    suffixes: list[str]
    # Whether they are exact powers of one input.
    polynomial: bool = False

    @classmethod
    def numbered(cls, rows: Floats) -> Wide:
        """From a matrix with a row for each column, numbered from 1 as R does."""
        return cls([rows.T], [str(i + 1) for i in range(len(rows))])


def is_date(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "M"


def is_constant(value: Value) -> bool:
    return isinstance(value, float | int | str | list | np.generic)


def is_categorical(value: Value) -> bool:
    if isinstance(value, Labels):
        return not value.numeric
    return isinstance(value, np.ndarray) and value.dtype == bool and value.ndim == 1


def parse_date(text: str) -> np.datetime64:
    try:
        return np.datetime64(text)
    except ValueError:
        raise Misuse(f"{text!r} is not a date; write dates as '2024-03-01'") from None


def _days(moments: Any) -> Value:
    """Days since 1970, or the days in a duration, to well under a nanosecond."""
    spans = moments - np.datetime64(0, "D") if moments.dtype.kind == "M" else moments
    day = np.timedelta64(1, "D")
    if spans.dtype == day.dtype:
        return spans / day
    whole, rest = np.divmod(spans, day)
    return two_sum(whole.astype(np.float64), rest / day)


def as_stored_number(value: Value) -> Value:
    """A number column or constant, in whatever type holds it exactly."""
    if isinstance(value, Labels):
        if value.levels.dtype.kind not in "fiub" and not value.numeric:
            if not len(value.levels):
                return np.full(len(value), np.nan)
            example = value.levels[np.argmax(value.present())]
            raise Misuse(f"a number is needed, not text such as {example!r}")
        return value.mapped(value.levels.astype(np.float64), np.nan)
    if isinstance(value, str | list):
        raise Misuse(f"a number is needed, not {value!r}")
    if (
        isinstance(value, Wide)
        or is_sparse(value)
        or (isinstance(value, np.ndarray) and value.ndim > 1)
    ):
        raise Misuse("one column is needed, not several")
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "mM":
        return _days(value)
    return value


def as_number(value: Value) -> Floats:
    """As float64, so that arithmetic never wraps."""
    value = as_stored_number(value)
    return np.asarray(value.high if isinstance(value, Doubled) else value, np.float64)


def as_doubled(value: Value) -> Doubled:
    value = as_stored_number(value)
    return value if isinstance(value, Doubled) else Doubled(np.asarray(value, np.float64), 0.0)


def truth(holds: Mask, unknown: Mask | None) -> Value:
    if unknown is None or not unknown.any():
        return holds
    return Labels(np.where(unknown, -1, holds).astype(np.int8), TRUTH)


def as_truth(value: Value) -> tuple[Mask, Mask]:
    """Where a condition is known to hold, and where it is known not to."""
    numbers = as_number(value)
    holds, fails = numbers == 1, numbers == 0
    if not (holds | fails | np.isnan(numbers)).all():
        raise Misuse("a condition is needed, such as x > 0")
    return holds, fails


def either(first: Mask | None, second: Mask | None) -> Mask | None:
    return second if first is None else first if second is None else first | second


def unusable_rows(value: Value) -> Mask | None:
    """The rows that are missing, undefined or infinite; None if there are none."""
    if isinstance(value, Wide):
        found = None
        for part in value.parts:
            found = either(found, unusable_rows(part))
        return found
    if isinstance(value, Doubled):
        value = value.high
    if isinstance(value, Labels) or value.dtype.kind != "f":
        return gaps(value)
    return rows_with(value, lambda entries: ~np.isfinite(entries))


def taken(value: Value, index: Any) -> Value:
    if isinstance(value, Wide):
        return Wide([taken(part, index) for part in value.parts], value.suffixes, value.polynomial)
    if isinstance(value, Doubled):
        return Doubled(value.high[index], value.low[index] if np.ndim(value.low) else value.low)
    return value[index]
