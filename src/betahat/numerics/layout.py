"""Which design columns a block stands for, without building them.

A block holds *values* (value 0 is the constant 1), and for each *grouping* a cell code per row.
The *full* columns are: for each grouping, each cell's indicator times each of the grouping's
values; then the sparse columns; then the values themselves. A *design* column is one full column,
less another for a sum contrast. The responses are the last values and the last design columns.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from betahat.core.arrays import Floats, Ints
from betahat.numerics.doubled import ROUNDOFF


class Grouping(NamedTuple):
    cells: int
    values: tuple[int, ...]


class Indicators(NamedTuple):
    """A term whose columns are plain indicators of a grouping's cells."""

    grouping: int
    columns: slice


def _no_indices() -> Ints:
    return np.zeros(0, np.int64)


@dataclass(frozen=True)
class Layout:
    width: int
    pick: Ints
    responses: int = 0
    groupings: tuple[Grouping, ...] = ()
    sparse: int = 0
    indicators: tuple[Indicators, ...] = ()
    # Design column `signed_columns[i]` also has `signs[i]` times full column `signed_full[i]`.
    signed_columns: Ints = field(default_factory=_no_indices)
    signed_full: Ints = field(default_factory=_no_indices)
    signs: Floats = field(default_factory=_no_indices)
    # With its value set to 1, a column of `anchored` is the sum of its `anchors`, which are
    # earlier columns. Shifting such a value leaves the model as it was.
    anchored: Ints = field(default_factory=_no_indices)
    anchors: Ints = field(default_factory=_no_indices)
    # Values that are exact functions of one stored column share a positive family. Those that were
    # computed in double-double are `extended`. Values stored as float32 are `single`.
    families: dict[int, int] = field(default_factory=dict)
    extended: frozenset[int] = frozenset()
    single: frozenset[int] = frozenset()
    # The predictors in the order in which they keep their estimates, if not their own.
    precedence: Ints | None = None

    @property
    def predictors(self) -> int:
        return len(self.pick) - self.responses

    @cached_property
    def starts(self) -> list[int]:
        """The first full column of each grouping, then of the sparse columns, then of the
        values."""
        sizes = [grouping.cells * len(grouping.values) for grouping in self.groupings]
        return [0, *accumulate([*sizes, self.sparse])]

    @property
    def full(self) -> int:
        return self.starts[-1] + self.width

    @cached_property
    def value_of(self) -> Ints:
        """Each design column's value; -1 for a sparse column."""
        parts = [np.tile(grouping.values, grouping.cells) for grouping in self.groupings]
        parts += [np.full(self.sparse, -1), np.arange(self.width)]
        return np.concatenate(parts)[self.pick]

    @cached_property
    def shiftable(self) -> Floats:
        """1 for each value all of whose columns are anchored, else 0."""
        loose = self.value_of >= 0
        loose[self.anchored] = False
        allowed = np.ones(self.width)
        allowed[self.value_of[loose]] = allowed[0] = 0
        return allowed

    def per_column(self, by_value: Floats) -> Floats:
        """A figure for each value, as a figure for each design column; 0 for a sparse column."""
        return np.append(by_value, 0)[self.value_of]

    def stored_roundoff(self) -> Floats:
        return np.where(np.isin(self.value_of, list(self.single)), 2.0**-24, ROUNDOFF)

    def contract(self, by_full: Floats) -> Floats:
        """Rows for the full columns as rows for the design columns."""
        result = by_full[self.pick]
        if len(self.signs):
            np.add.at(result, self.signed_columns, (by_full[self.signed_full].T * self.signs).T)
        return result

    def expand(self, by_column: Floats) -> Floats:
        """Rows of coefficients on the leading design columns as rows on the full columns."""
        result = np.zeros((self.full, *by_column.shape[1:]))
        result[self.pick[: len(by_column)]] = by_column
        if len(self.signs):
            np.add.at(result, self.signed_full, (by_column[self.signed_columns].T * self.signs).T)
        return result

    def with_replaced(self, columns: Ints) -> Layout:
        """The layout in which these design columns are new values, added at the end."""
        pick = self.pick.copy()
        pick[columns] = self.full + np.arange(len(columns))
        stay = ~np.isin(self.signed_columns, columns)
        return replace(
            self,
            width=self.width + len(columns),
            pick=pick,
            signed_columns=self.signed_columns[stay],
            signed_full=self.signed_full[stay],
            signs=self.signs[stay],
        )

    def with_responses(self, count: int) -> Layout:
        """The same predictors with another number of responses, which are not shifted."""
        width, stay = self.width - self.responses, self.anchored < self.predictors
        added = self.starts[-1] + width + np.arange(count)
        return replace(
            self,
            width=width + count,
            pick=np.append(self.pick[: self.predictors], added),
            responses=count,
            anchored=self.anchored[stay],
            anchors=self.anchors[stay],
        )


def plain_layout(predictors: int, responses: int, intercept: bool = False) -> Layout:
    """Dense columns as they come, after an intercept if there is one."""
    width = 1 + predictors + responses
    anchored = np.arange(1, width if intercept else 1)
    pick = np.arange(0 if intercept else 1, width)
    return Layout(width, pick, responses, anchored=anchored, anchors=np.zeros_like(anchored))
