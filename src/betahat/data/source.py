"""Rows that can be read again, a batch at a time."""

import copy
import itertools
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial, reduce
from pathlib import Path
from typing import Any

from betahat.core import limits
from betahat.core.errors import BetahatError, listing, near_matches
from betahat.core.threads import ordered_map
from betahat.data.columns import Batch, Column, Labels, joined
from betahat.data.progress import Progress

# How to read a text file's columns: as the "number", "text" or "date" that a fit knows them to be,
# as a "label" or a column to be "kept", where words among numbers are no mistake, or "whole".
type Kinds = Mapping[str, str]
SAMPLE_ROWS = 1 << 14
# What pandas, Dask, Polars and readr call a column that was written without a name.
_INDEX_NAME = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__|__null_dask_index__|\.\.\.1")


def find_index_names(names: Sequence[str]) -> frozenset[str]:
    found = frozenset(filter(_INDEX_NAME.fullmatch, names))
    # This is what `read` calls an unnamed first column, unless other columns are numbered too.
    is_unnamed = names[:1] == ["column_1"] and not any(n.startswith("column_") for n in names[1:])
    return found | {"column_1"} if is_unnamed else found


class ColumnTypeChangedError(BetahatError):
    """A column's later cells contradict the type that its first rows were given.

    The source has recorded the right type, which its next `select` uses.
    """

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


def retry_on_type_change[Result](work: Callable[[], Result]) -> Result:
    """Call `work`, which selects its own columns, again for each column whose type changes."""
    changed_names = set()
    while True:
        try:
            return work()
        except ColumnTypeChangedError as error:
            if error.name in changed_names:
                raise
            changed_names.add(error.name)


class Source(ABC):
    names: list[str]
    # The number of rows, where that is known without reading them.
    size: int | None = None
    # A column of row weights that the file itself declares.
    own_weights: str | None = None
    # Whether it came from `select`, and so keeps what it has read.
    is_selected = False

    @cached_property
    def unlisted(self) -> frozenset[str]:
        """Columns that `.` in a formula does not stand for."""
        return find_index_names(self.names)

    @property
    def paths(self) -> list[Path]:
        """The files that it reads."""
        return []

    @abstractmethod
    def _select(self, names: list[str], kinds: Kinds) -> Source: ...

    @abstractmethod
    def readers(self, rows: int) -> Iterator[Callable[[], Batch]]:
        """A function for each batch of about `rows` rows, to be called on any thread."""

    @abstractmethod
    def sample(self) -> Batch:
        """Some of the rows, cheaply."""

    def expect_passes(self) -> None:  # noqa: B027
        """A hint that the rows will be read more than once."""

    def select(self, names: Sequence[str], kinds: Kinds | None = None) -> Source:
        """The source of only these columns. It may keep what it reads, to be quicker next time."""
        self.require(names)
        chosen = self._select(list(names), kinds or {})
        chosen.is_selected = True
        return chosen

    def require(self, names: Sequence[str]) -> None:
        counts = Counter(self.names)
        for name in names:
            if not counts[name]:
                raise BetahatError(f"There is no column {name!r}. {near_matches(name, self.names)}")
            if counts[name] > 1:
                raise BetahatError(
                    f"{counts[name]} columns are called {name!r}. Rename all but one."
                )

    def stream[Summary](self, function: Callable[[Batch], Summary], rows: int) -> Iterator[Summary]:
        """The function's value on each batch, in order."""

        def run(read: Callable[[], Batch]) -> tuple[int, Summary]:
            batch = read()
            return batch.size, function(batch)

        with Progress(self.size) as progress:
            for size, result in ordered_map(run, self.readers(rows)):
                progress.advance(size)
                yield result

    def reduce[Summary](
        self,
        function: Callable[[Batch], Summary],
        merge: Callable[[Summary, Summary], Summary],
        rows: int,
    ) -> Summary:
        """Map and merge in row order. There is always a batch, if only an empty one."""
        return reduce(merge, self.stream(function, rows))

    def gather(self, function: Callable[[Batch], Batch], purpose: str) -> Batch:
        """What the function keeps of each batch, in memory, if there is room for it."""
        parts, cells = [], 0
        for batch in self.stream(function, 1 << 17):
            parts.append(batch)
            cells += batch.size * (1 + len(batch.columns))
            way_out = "Fit fewer rows with where=, or fewer columns."
            limits.require_memory(8.0 * cells, f"{purpose}, which holds its rows,", way_out)
        return joined(parts)


class MemorySource(Source):
    """Columns in memory. `convert(name, part)` reads a slice of one, as a view where it can."""

    size: int

    def __init__(
        self,
        names: list[str],
        size: int,
        opener: Callable[[str], Callable[[slice], Column]],
        rows: Any = None,
    ) -> None:
        self.names, self.size, self._opener = names, size, opener
        self._rows = range(size) if rows is None else rows
        self._readers: dict[str, Callable[[slice], Column]] = {}
        # The Polars frame, if batches are to carry their part of it.
        self.frame: Any = None
        self._share = 1
        self._coded: dict[tuple[Any, ...], Labels] = {}

    @classmethod
    def of(cls, batch: Batch) -> MemorySource:
        return cls(
            list(batch.columns),
            batch.size,
            lambda name: batch.columns[name].__getitem__,
            batch.rows,
        )

    def _select(self, names: list[str], kinds: Kinds) -> MemorySource:
        selected = MemorySource(names, self.size, self._opener, self._rows)
        selected._readers = {name: self._opener(name) for name in names}
        selected.frame = self.frame
        return selected

    def _read(self, part: slice) -> Batch:
        columns = {}
        for name in self.names:
            key = (name, part.start, part.stop, part.step)
            column = self._coded.get(key)
            if column is None:
                column = (self._readers.get(name) or self._opener(name))(part)
                # Finding the levels of text is slow, and its codes are small.
                if isinstance(column, Labels) and self._readers:
                    self._coded[key] = column
            columns[name] = column
        return Batch(columns, self._rows[part], None if self.frame is None else self.frame[part])

    def readers(self, rows: int) -> Iterator[Callable[[], Batch]]:
        count = -(-self.size // rows)
        # An even number of equal batches keeps threads equally busy.
        count = max(1, count + (count % 2 if count > 1 else 4 * self.size > rows))
        ends = [self.size * i // count for i in range(count + 1)]
        return (
            partial(self._read, slice(a, a + (b - a) // self._share))
            for a, b in itertools.pairwise(ends)
        )

    def eighth(self) -> MemorySource:
        """The source whose batches are the first eighth of each of this one's."""
        part = copy.copy(self)
        part._share = 8
        return part

    def sample(self) -> Batch:
        # A prime step is unlikely to fall in with a pattern in the rows.
        step = next(
            (p for p in _PRIMES if self.size <= p * SAMPLE_ROWS), self.size // SAMPLE_ROWS | 1
        )
        return self._read(slice(0, self.size, None if step == 1 else step))


_PRIMES = (1, 11, 37, 101, 211, 503, 1009, 2003, 5003)


def require_same_length(lengths: Mapping[str, int]) -> int:
    sizes = set(lengths.values())
    if len(sizes) > 1:
        shown = listing([f"{name}: {size}" for name, size in lengths.items()])
        raise BetahatError(f"The columns differ in length ({shown}). Each needs one value per row.")
    return sizes.pop() if sizes else 0
