"""The range of each input over the training rows, by which a new row is judged to be far outside.

A value is far if it lies beyond the range by more than the range's width.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from betahat.core.arrays import Floats, Ints, Mask
from betahat.data.columns import Batch, Column, Labels, is_sparse, rows_with
from betahat.design.values import as_number
from betahat.numerics.block import find_row_indices


def _to_numbers(column: Column) -> Any:
    """A column as numbers, with dates in days; None for one that is a factor."""
    if isinstance(column, Labels):
        return as_number(column) if column.numeric else None
    return as_number(column) if column.dtype.kind in "mM" else column


def _compute_range(values: Any) -> Floats:
    """A sparse matrix has one range for all its columns."""
    values = np.append(values.data, 0) if is_sparse(values) else values
    return np.array([np.fmin.reduce(values), np.fmax.reduce(values)], np.float64)


@dataclass(frozen=True)
class ColumnRanges:
    """By name, a column's minimum and maximum; two rows of them for a dense matrix."""

    ends: dict[str, Floats] = field(default_factory=dict)

    @classmethod
    def of(cls, names: Sequence[str], batch: Batch, rows: Ints | range) -> ColumnRanges:
        """Over the `rows`, which are numbers of rows in the batch."""
        if not names or not len(rows):
            return cls()
        index = find_row_indices(batch.rows, rows)
        columns = {name: _to_numbers(batch.columns[name]) for name in names}
        return cls({n: _compute_range(c[index]) for n, c in columns.items() if c is not None})

    def __add__(self, other: ColumnRanges) -> ColumnRanges:
        ends = self.ends | other.ends
        for name in self.ends.keys() & other.ends.keys():
            a, b = self.ends[name], other.ends[name]
            ends[name] = np.array([np.fmin(a[0], b[0]), np.fmax(a[1], b[1])])
        return ColumnRanges(ends)


def _widen(ends: Floats) -> Floats:
    """The limits, rounded outwards so that a saved model does not reveal a row's value."""
    with np.errstate(all="ignore"):
        low, high = ends
        magnitude = np.maximum(np.abs(low), np.abs(high))
        width = np.where(high - low > 1e-14 * magnitude, high - low, magnitude)
        step = np.ldexp(0.125, np.frexp(width)[1])
        return np.array([np.floor((low - width) / step), np.ceil((high + width) / step)]) * step


@dataclass
class TrainingRanges:
    """From a pass of the fit or, for rows in memory, from `measure` on first use."""

    ranges: ColumnRanges = field(default_factory=ColumnRanges)
    # The columns that the next pass is to measure.
    pending: tuple[str, ...] = ()
    measure: Callable[[], ColumnRanges] | None = None
    limits: dict[str, Floats] | None = None

    @classmethod
    def from_limits(cls, limits: Mapping[str, Any]) -> TrainingRanges:
        return cls(limits={name: np.asarray(own, np.float64) for name, own in limits.items()})

    def record(self, ranges: ColumnRanges) -> None:
        if self.pending:
            self.ranges, self.pending = ranges, ()

    def get_limits(self, names: Container[str] | None = None) -> dict[str, Floats]:
        if self.limits is None:
            ranges = self.ranges + self.measure() if self.measure else self.ranges
            self.limits = {name: _widen(ends) for name, ends in sorted(ranges.ends.items())}
        return {name: own for name, own in self.limits.items() if names is None or name in names}

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds neither rows nor exact ranges."""
        if self.pending:
            return TrainingRanges, (ColumnRanges(), self.pending)
        return TrainingRanges.from_limits, (self.get_limits(),)

    def find_far_rows(self, batch: Batch, names: Container[str]) -> Mask:
        is_far = np.zeros(batch.size, bool)
        for name, (low, high) in self.get_limits(names).items():
            values = _to_numbers(batch.columns[name])
            if values is None or np.shape(low) not in ((), values.shape[1:]):
                continue
            if is_sparse(values) and np.ndim(low):
                values = values.toarray()
            rows = rows_with(values, lambda cells: (cells < low) | (cells > high))
            if rows is not None:
                is_far |= rows
        return is_far
