"""A block of rows, and the passes that visit every block."""

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from betahat.core.arrays import Array, Floats, Ints, Mask
from betahat.numerics import tuning
from betahat.numerics.doubled import Doubled
from betahat.numerics.layout import Layout


@dataclass(frozen=True)
class Block:
    """Some rows of a design, as `layout.py` describes. Columns are views of the user's data."""

    rows: Ints | range
    # Values 1 onwards: vectors, or matrices that hold several, of any numeric type.
    columns: list[Array]
    # The second half of each value that was computed in double-double.
    lows: dict[int, Floats] = field(default_factory=dict)
    codes: list[Ints] = field(default_factory=list)
    weights: Floats | None = None
    sparse: Any = None
    # Whatever else a model needs for each row: an offset, trials, cluster codes.
    extras: dict[str, Array] = field(default_factory=dict)
    # Whether it is part of a large block, for which the kernels are loaded anyway.
    large: bool = False

    @property
    def size(self) -> int:
        return len(self.rows)

    @property
    def width(self) -> int:
        return 1 + sum(column.shape[1] if column.ndim == 2 else 1 for column in self.columns)

    @property
    def is_large(self) -> bool:
        return self.large or self.size * (self.width + len(self.codes)) >= tuning.COMPILED_CELLS

    def values(self, shift: Floats | None = None) -> Floats:
        """A row of float64 for each value: as stored, or else shifted and with its low half."""
        result = np.empty((self.width, self.size))
        result[0], first = 1.0, 1
        for column in self.columns:
            count = column.shape[1] if column.ndim == 2 else 1
            result[first : first + count] = column.T
            first += count
        if shift is not None:
            result -= shift[:, None]
            for value, low in self.lows.items():
                result[value] += low
        return result

    def low_values(self) -> Floats:
        result = np.zeros((self.width, self.size))
        for value, low in self.lows.items():
            result[value] = low
        return result

    def weighted(self, by_row: Floats) -> Floats:
        return by_row if self.weights is None else by_row * self.weights

    def take(self, index: Array | slice) -> Block:
        return Block(
            rows_at(self.rows, index),
            [_rows_of(column, index) for column in self.columns],
            {value: low[index] for value, low in self.lows.items()},
            [codes[index] for codes in self.codes],
            None if self.weights is None else self.weights[index],
            None if self.sparse is None else self.sparse[index],
            {name: extra[index] for name, extra in self.extras.items()},
        )

    def pieces(self, width: int) -> Iterator[Block]:
        """The block in parts small enough to be made dense at this width."""
        step = max(64, (1 << 18) // max(width, 1))
        if self.size <= step:
            yield self
        else:
            yield from (self.take(slice(i, i + step)) for i in range(0, self.size, step))

    def with_responses(self, old: int, new: list[Floats], **changes: Any) -> Block:
        """The block with its last `old` values swapped for these."""
        width = self.width - old
        lows = {value: low for value, low in self.lows.items() if value < width}
        columns = list(self.columns)
        while old:
            last = columns.pop()
            old -= last.shape[1] if last.ndim == 2 else 1
        return replace(self, columns=columns + new, lows=lows, **changes)

    def responses(self, count: int) -> list[Floats]:
        """The last `count` values, as float64."""
        found: list[Floats] = []
        for column in reversed(self.columns):
            if len(found) < count:
                found[:0] = np.atleast_2d(np.asarray(column, np.float64).T)
        return found


def _rows_of(column: Array, index: Array | slice) -> Array:
    # `take` is twice as quick as indexing, but copies an array that is not contiguous.
    quick = not isinstance(index, slice) and index.dtype != bool and column.flags.c_contiguous
    return column.take(index, axis=0) if quick else column[index]  # type: ignore[arg-type]


def row_numbers(rows: Ints | range) -> Ints:
    return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows


def rows_at(rows: Ints | range, index: Array | slice) -> Ints | range:
    if not isinstance(rows, range):
        return rows[index]
    if isinstance(index, slice):
        return rows[index]
    return rows.start + rows.step * (np.flatnonzero(index) if index.dtype == bool else index)


def find_row_indices(rows: Ints | range, numbers: Ints | range) -> Ints | slice:
    """The indices in `rows` of some of its row `numbers`: the inverse of `rows_at`."""
    if len(numbers) == len(rows):
        return slice(None)
    if isinstance(rows, range):
        return (row_numbers(numbers) - rows.start) // rows.step
    return np.searchsorted(rows, row_numbers(numbers))


def joint_key(block: Block, keys: dict[str, int]) -> tuple[Ints, int]:
    """One number for each combination of these keys, the first changing slowest, and its span."""
    joint, span = np.zeros(block.size, np.int64), 1
    for name, count in keys.items():
        joint, span = joint * count + block.extras[name], span * count
    return joint, span


def design_columns(block: Block, layout: Layout, values: Floats, sparse: bool = True) -> Floats:
    """The dense design of a few rows, transposed, from the block's `values`."""
    if not layout.starts[-1]:
        return values[layout.pick]
    full = np.zeros((layout.full, block.size))
    full[layout.starts[-1] :] = values
    if layout.sparse and sparse:
        full[layout.starts[-2] : layout.starts[-1]] = block.sparse.toarray().T
    rows = np.arange(block.size)
    for grouping, start, codes in zip(layout.groupings, layout.starts, block.codes, strict=False):
        for place, value in enumerate(grouping.values):
            full[start + place + codes * len(grouping.values), rows] = values[value]
    return layout.contract(full)


def exact_design_columns(block: Block, layout: Layout) -> Doubled:
    high = design_columns(block, layout, block.values())
    if not block.lows:
        return Doubled(high, np.zeros((len(high), 1)))
    return Doubled(high, design_columns(block, layout, block.low_values(), sparse=False))


class Passes(Protocol):
    """Rows that can be visited again and again, whoever holds them."""

    def reduce[Summary](
        self,
        summarise: Callable[[Block], Summary],
        merge: Callable[[Summary, Summary], Summary] = operator.add,
        finite: Callable[[Summary], bool] | None = None,
    ) -> Summary:
        """Summarise each block that has rows, and merge in row order.

        A summary that any missing value would spoil passes `finite`, and saves a scan for them.
        """

    def sample(self) -> Block:
        """Some rows, cheaply."""

    def whole(self) -> Block | None:
        """All the rows, if they are few."""


@dataclass(frozen=True)
class Mapped:
    """Passes over blocks that are changed on the way."""

    passes: Passes
    change: Callable[[Block], Block]

    def reduce[Summary](
        self,
        summarise: Callable[[Block], Summary],
        merge: Callable[[Summary, Summary], Summary] = operator.add,
        finite: Callable[[Summary], bool] | None = None,
    ) -> Summary:
        # Only this is captured, since the function may be sent to a cluster.
        change = self.change
        return self.passes.reduce(lambda block: summarise(change(block)), merge, finite)

    def sample(self) -> Block:
        return self.change(self.passes.sample())

    def whole(self) -> Block | None:
        block = self.passes.whole()
        return None if block is None else self.change(block)


@dataclass(frozen=True)
class BlockList:
    """Passes over blocks that are already in memory."""

    blocks: list[Block]

    def reduce[Summary](
        self,
        summarise: Callable[[Block], Summary],
        merge: Callable[[Summary, Summary], Summary] = operator.add,
        finite: Callable[[Summary], bool] | None = None,
    ) -> Summary:
        return functools.reduce(merge, map(summarise, self.blocks))

    def sample(self) -> Block:
        return self.blocks[0]

    def whole(self) -> Block | None:
        return self.blocks[0] if len(self.blocks) == 1 and not self.blocks[0].is_large else None

    def select_rows(self, mask: Mask) -> BlockList:
        masks = np.split(mask, np.cumsum([block.size for block in self.blocks[:-1]], dtype=int))
        pairs = zip(self.blocks, masks, strict=True)
        return BlockList([block.take(own) for block, own in pairs if own.any()])


def add_each(left: tuple[Any, ...], right: tuple[Any, ...]) -> tuple[Any, ...]:
    """The merge for a tuple of sums."""
    return tuple(a + b for a, b in zip(left, right, strict=True))
