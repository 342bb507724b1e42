"""A batch of named columns, and the few forms that a column takes.

A column is a NumPy array (numbers, with NaN for a gap; booleans; dates; or a matrix), a SciPy
sparse matrix, or `Labels`.
"""

import datetime
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
lazy from scipy import sparse

from betahat.core.arrays import Array, Ints, Mask
from betahat.core.errors import BetahatError
from betahat.numerics.block import row_numbers, rows_at
from betahat.numerics.keyed import compact_keys

type Column = Any


@dataclass(frozen=True)
class Labels:
    """Codes into `levels`, with -1 for a gap. A level need not occur."""

    codes: Ints
    levels: Array
    # Whether the levels' order was chosen by the user.
    declared: bool = False
    # Whole numbers too long for a float, kept exactly although some are missing.
    numeric: bool = False

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: Any) -> Labels:
        return replace(self, codes=self.codes[index])

    def mapped(self, by_level: Array, missing: Any) -> Array:
        return np.append(by_level, np.array([missing], by_level.dtype)).take(self.codes)

    def present(self) -> Mask:
        seen = np.zeros(len(self.levels) + 1, bool)
        seen[self.codes] = True
        return seen[:-1]


TRUTH = np.array([False, True])


@dataclass(frozen=True)
class Batch:
    columns: dict[str, Column]
    # Each row's number in the whole input, from 0.
    rows: Ints | range
    # The Polars frame that the columns were read from, if there was one.
    frame: Any = None

    @property
    def size(self) -> int:
        return len(self.rows)

    def take(self, index: Array | slice) -> Batch:
        rows = rows_at(self.rows, index)
        return Batch({name: column[index] for name, column in self.columns.items()}, rows)


def is_sparse(column: Column) -> bool:
    return hasattr(column, "tocsr")


def rows_with(column: Column, flagged: Any) -> Mask | None:
    """The rows in which `flagged` marks any entry of a float column; None if there are none."""
    if is_sparse(column):
        entries = np.flatnonzero(flagged(column.data))
        rows = np.zeros(column.shape[0], bool)
        rows[np.searchsorted(column.indptr, entries, side="right") - 1] = True
        return rows if len(entries) else None
    marks = flagged(column)
    if not marks.any():
        return None
    return marks.any(axis=1) if marks.ndim == 2 else marks


def gaps(column: Column) -> Mask | None:
    """The rows with a missing value; None if there are none."""
    if isinstance(column, Labels):
        return column.codes < 0 if column.codes.min(initial=0) < 0 else None
    return rows_with(column, np.isnan) if column.dtype.kind in "fmM" else None


def as_labels(column: Column) -> Labels:
    """Any one-dimensional column as levels. Floats that are whole become integers."""
    if isinstance(column, Labels):
        return column
    if column.dtype == bool:
        return Labels(column.view(np.int8), TRUTH)
    if (missing := gaps(column)) is not None:
        known = as_labels(column[~missing])
        codes = np.full(len(column), -1, np.int32)
        codes[~missing] = known.codes
        return Labels(codes, known.levels)
    if column.dtype.kind == "f" and np.abs(column).max(initial=0) < 2**62:
        whole = column.astype(np.int64)
        column = whole if (whole == column).all() else column
    if column.dtype.kind in "iu" and len(column):
        least, most = int(column.min()), int(column.max())
        if most - least <= 4 * len(column) and most < 2**63:
            return Labels(
                np.subtract(column, least, dtype=np.int64), least + np.arange(most - least + 1)
            )
    levels, places = np.unique(column, return_inverse=True)
    if levels.dtype == np.float32:
        levels = levels.astype(str).astype(np.float64)
    return Labels(places, levels)


def compacted(codes: Ints, span: int) -> tuple[Ints, Ints]:
    """The codes that occur, and each row's place among them, where -1 stays -1."""
    used, places = compact_keys(codes + 1, span + 1)
    if len(used) and used[0] == 0:
        return used[1:] - 1, places - 1
    return used - 1, places


def text_levels(values: Sequence[Any]) -> Array:
    levels = np.empty(len(values), object)
    levels[:] = values
    return levels


def _is_gap(value: Any) -> bool:
    return value is None or type(value).__name__ in ("NAType", "NaTType") or value != value


def from_objects(name: str, values: Sequence[Any]) -> Column:
    """A column from Python objects, which must all be of one kind."""
    places: dict[Any, int] = {}
    try:
        codes = np.array([places.setdefault(value, len(places)) for value in values], np.int32)
    except TypeError:
        raise BetahatError(f"Column {name!r} holds lists or the like, not single values.") from None
    return from_distinct(name, codes, list(places))


def _from_numbers(codes: Ints, values: list[Any]) -> Column:
    """Floats, unless they would round an integer, which may be an identifier."""
    numbers = np.array(values, np.float64)
    if 2**53 <= np.abs(numbers).max(initial=0) < math.inf:
        integers = [int(value) for value in values]
        exact_sizes = (abs(int(v)) for v in values if not isinstance(v, float | np.floating))
        if integers == values and max(exact_sizes, default=0) > 2**53:
            least, greatest = min(integers), max(integers)
            dtypes = (
                t
                for t in (np.int64, np.uint64)
                if np.iinfo(t).min <= least and greatest <= np.iinfo(t).max
            )
            return Labels(codes, np.array(integers, next(dtypes, object)), numeric=True)
    return np.append(numbers, math.nan).take(codes)


def from_distinct(name: str, codes: Ints, distinct: list[Any]) -> Column:
    """A column from codes into distinct Python objects."""
    if all(isinstance(value, str) for value in distinct) and distinct:
        return Labels(codes, text_levels(distinct))
    known = np.array([not _is_gap(value) for value in distinct], bool)
    values = [value for value, keep in zip(distinct, known, strict=True) if keep]
    codes = np.append(np.where(known, np.cumsum(known) - 1, -1), -1).take(codes)
    labels = Labels(codes, text_levels(values))

    def all_are(*kinds: type) -> bool:
        return all(isinstance(value, kinds) for value in values)

    if values and all_are(bool, np.bool_):
        return Labels(labels.mapped(np.array(values, np.int8), -1), TRUTH)
    if all_are(Real, Decimal, np.bool_):
        return _from_numbers(codes, values)
    if all_are(datetime.date, np.datetime64):
        return labels.mapped(np.array([_naive(value) for value in values], "M8[us]"), "NaT")
    if all_are(str):
        return labels
    texts = [value for value in values if isinstance(value, str)]
    others = [value for value in values if not isinstance(value, str)]
    odd, usual = (texts, others) if 0 < len(texts) <= len(others) else (others, texts or others)
    raise BetahatError(
        f"Column {name!r} mixes values such as {usual[0]!r} and {odd[-1]!r}. Make them all numbers "
        "or all text, and blank any that stand for a missing value."
    )


def _naive(moment: Any) -> Any:
    if getattr(moment, "tzinfo", None) is None:
        return moment
    return moment.astimezone(datetime.UTC).replace(tzinfo=None)


def level_names(levels: Array) -> list[str]:
    """How levels are written. The same value is written the same way whatever its storage."""
    if levels.dtype.kind == "M":
        return [str(text) for text in np.datetime_as_string(levels, unit="auto")]
    if levels.dtype.kind == "f":
        return [repr(value).removesuffix(".0") for value in levels.tolist()]
    return list(map(str, levels.tolist()))


def merge_declared_levels(declarations: Sequence[list[Any]]) -> list[Any] | None:
    """The declaration that has all the others' levels in their order; None if there is none."""
    longest = max(declarations, key=len)
    for levels in declarations:
        remaining = iter(longest)
        if not all(level in remaining for level in levels):
            return None
    return longest


def _is_rounded_as_float(column: Column) -> bool:
    return (
        column.dtype.kind in "iu"
        and max(int(column.max(initial=0)), -int(column.min(initial=0))) > 2**53
    )


def concatenated(parts: list[Column]) -> Column:
    if len(parts) == 1:
        return parts[0]
    if is_sparse(parts[0]):
        return sparse.vstack(parts, format="csr")
    labelled = [part for part in parts if isinstance(part, Labels)]
    # A batch of integers is floats if it has a missing value, which must not round the others.
    if not labelled and (
        len({part.dtype for part in parts}) == 1 or not any(map(_is_rounded_as_float, parts))
    ):
        return np.concatenate(parts)
    labels = [as_labels(part) for part in parts]
    order = None
    if all(part.declared for part in labels):
        order = merge_declared_levels([part.levels.tolist() for part in labels])
    places = {level: index for index, level in enumerate(order or ())}
    codes = []
    for part in labels:
        own = [places.setdefault(level, len(places)) for level in part.levels.tolist()]
        codes.append(part.mapped(np.array(own, np.int32), -1))
    if not labelled or labelled[0].numeric:
        return _from_numbers(np.concatenate(codes), list(places))
    levels = text_levels(list(places)).astype(labelled[0].levels.dtype)
    return Labels(np.concatenate(codes), levels, declared=order is not None)


def joined(batches: list[Batch]) -> Batch:
    columns = {
        name: concatenated([b.columns[name] for b in batches]) for name in batches[0].columns
    }
    return Batch(columns, np.concatenate([row_numbers(batch.rows) for batch in batches]))
