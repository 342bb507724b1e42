"""What every kind of file offers, and the options for reading one."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import polars as pl

# A file up to this size is read whole, so every row has a say in its columns' types.
SMALL_BYTES = 1 << 23
# In a column of text, the prefix of a cell that the file stores as a number, so that no decimal
# convention applies to it. Unicode reserves this noncharacter for internal use.
TYPED_NUMBER = "\ufdd0"


@dataclass(frozen=True)
class ReadOptions:
    sheet: str | int | None = None
    decimal: Literal[".", ","] | None = None
    dates: str | None = None
    text: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    encoding: str | None = None
    separator: str | None = None
    keep_totals: bool = False


class Table(ABC):
    names: list[str]
    # Columns that `.` leaves out: one with no header, or the rows' weights.
    unlisted: frozenset[str] = frozenset()
    weights: str | None = None
    size: int | None = None
    # Whether its text columns may really hold numbers or dates.
    untyped = True
    # Whether the file distinguishes text cells from numeric cells.
    has_typed_cells = False
    # Whether a decimal comma is at all likely.
    continental = False
    is_small = True
    rereads_cheaply = False

    @abstractmethod
    def frames(
        self, names: list[str], rows: int, plain: Mapping[str, pl.DataType]
    ) -> Iterator[pl.DataFrame]:
        """At least one frame. It may parse the `plain` columns as numbers, which is quicker."""

    def head(self, names: list[str], rows: int) -> pl.DataFrame:
        return next(self.frames(names, rows, {}))

    def place(self, row: int) -> str:
        return f"row {row} (counting from 0)"


class LoadedTable(Table):
    """A file that was read whole."""

    frame: pl.DataFrame

    def frames(
        self, names: list[str], rows: int, plain: Mapping[str, pl.DataType]
    ) -> Iterator[pl.DataFrame]:
        places = {name: i for i, name in enumerate(self.names)}
        yield pl.DataFrame([self.frame.to_series(places[name]).alias(name) for name in names])


def mark_typed_numbers(text: pl.Series, numbers: pl.Series) -> pl.Series:
    """`numbers` has the value of each cell of `text` that is stored as a number, or else null."""
    is_fraction = (numbers != numbers.round()).fill_null(False)
    marked = TYPED_NUMBER + numbers.alias("number").cast(pl.String)
    return marked.zip_with(is_fraction, text).alias(text.name)


def resize_batches(frames: Iterable[pl.DataFrame], row_count: int) -> Iterator[pl.DataFrame]:
    """The same rows in batches of `row_count`, or fewer at the end and where the dtypes change."""
    pending, has_yielded = pl.DataFrame(), False
    for frame in frames:
        if pending.height and pending.dtypes != frame.dtypes:
            yield pending
            pending, has_yielded = pending.clear(), True
        pending = pending.vstack(frame) if pending.height else frame
        while pending.height >= row_count:
            yield pending[:row_count]
            pending, has_yielded = pending[row_count:], True
    if pending.height or not has_yielded:
        yield pending


def batches_of(lazy: pl.LazyFrame, rows: int) -> Iterator[pl.DataFrame]:
    empty = True
    for frame in lazy.collect_batches(chunk_size=rows):
        empty = False
        yield frame
    if empty:
        yield lazy.clear().collect()
