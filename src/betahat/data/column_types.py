"""Giving each column of some files one type, in every batch.

A column's spelling is a function of all its cells. It is predicted from the first rows, and each
batch is tested against it. A batch that could change it has the whole column inspected, and if the
prediction was wrong, the work starts again.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial

import polars as pl

from betahat.core.errors import BetahatError
from betahat.data.cells import Cells
from betahat.data.formats.table import ReadOptions
from betahat.data.inference import (
    Ambiguous,
    decimal_evidence,
    infer_spelling,
    preserve_distinct_text,
    read_if_consistent,
)
from betahat.data.parts import Part
from betahat.data.source import SAMPLE_ROWS, ColumnTypeChangedError, Kinds
from betahat.data.spellings import TEXT, Spelling, without_gaps
from betahat.data.spool import PendingFrames, Spool

# The spellings inferred from whole columns, by name and expected kind.
type FinalSpellings = dict[tuple[str, str | None], Spelling]

_MOST_SAMPLED_FILES = 20
_BATCH_ROWS = 1 << 17
# Several threads may find the same column in doubt, and one inspection serves them all.
_inspection_lock = threading.RLock()


def _family(kind: pl.DataType) -> str:
    if kind.is_numeric() or kind.is_temporal():
        return "numbers" if kind.is_numeric() else "dates"
    return "text" if kind in (pl.String, pl.Categorical, pl.Enum) else str(kind)


class ColumnTypes:
    def __init__(
        self,
        parts: list[Part],
        names: list[str],
        kinds: Kinds,
        options: ReadOptions,
        final_spellings: FinalSpellings,
    ) -> None:
        self._parts, self._names, self._kinds, self._options = parts, names, kinds, options
        self._final_spellings = final_spellings
        # What each column holds, and the first file that showed it.
        self._families: dict[str, tuple[str, str]] = {}

    @cached_property
    def head(self) -> pl.DataFrame:
        """The first file's first rows, not yet typed."""
        return self._parts[0].head(self._names)

    def plain(self) -> dict[str, pl.DataType]:
        """The columns that the file's parser may read as numbers, which is quickest."""
        return _get_parser_dtypes(self._spellings)

    def typed(self, part: Part, frame: pl.DataFrame, start: int) -> pl.DataFrame:
        """`start` is the number of the frame's first row in its file."""
        columns = [self._without_marked(self._column(part, cells, start)) for cells in frame]
        for column in columns if len(self._parts) > 1 else ():
            self._require_same_family(column, part)
        return pl.DataFrame(columns)

    def _column(self, part: Part, cells: pl.Series, start: int) -> pl.Series:
        name, table, kind = cells.name, part.table, self._kinds.get(cells.name)
        if _needs_inference(part, cells):
            cells = self._read_text(
                part, cells, lambda row: f"{table.place(start + row)} of {part.label}"
            )
        elif name in self._options.text or (table.untyped and kind == "text"):
            return cells if cells.dtype.is_nested() else cells.cast(pl.String)
        # A model takes NaN for a missing value anyway.
        shows_values = table.untyped and kind in ("kept", "whole")
        return cells.fill_nan(None) if shows_values and cells.dtype.is_float() else cells

    def _read_text(self, part: Part, cells: pl.Series, locate: Callable[[int], str]) -> pl.Series:
        name, predicted = cells.name, self._spellings.get(cells.name)
        if predicted is not None and predicted is not self._get_final_spelling(name):
            values = read_if_consistent(predicted, cells, self._options, part.table.continental)
            if values is not None:
                return values.alias(name)
        final = self._inspect_column(name, part)
        if predicted is not None and not predicted.agrees_with(final):
            raise ColumnTypeChangedError(
                name,
                f"Column {name!r} of {part.label} has another type or format than its first rows "
                "show, as when a later code has leading zeros. Read the file with text=, "
                "decimal= or dates=.",
            )
        return final.read(cells, self._options, locate)

    def _without_marked(self, column: pl.Series) -> pl.Series:
        """missing= holds for typed files too, and -999 also marks -999.0."""
        if not self._options.missing or _family(column.dtype) not in ("numbers", "text"):
            return column
        marks = pl.Series(self._options.missing, dtype=pl.String)
        common = pl.Float64 if column.dtype.is_numeric() else pl.String
        marked = column.cast(common).is_in(marks.cast(common, strict=False).drop_nulls().implode())
        return column.clear(len(column)).zip_with(marked.fill_null(False), column)

    def _require_same_family(self, column: pl.Series, part: Part) -> None:
        if column.null_count() == len(column):
            return
        own = _family(column.dtype)
        family, label = self._families.setdefault(column.name, (own, part.label))
        if family != own:
            raise BetahatError(
                f"The files' columns disagree: {column.name!r} holds {family} in {label} "
                f"and {own} in {part.label}."
            )

    def _get_final_spelling(self, name: str) -> Spelling | None:
        return self._final_spellings.get((name, self._kinds.get(name)))

    def _infer(self, name: str, cells: Cells) -> Spelling | None:
        kind = self._kinds.get(name)
        spelling = infer_spelling(name, cells, kind, self._options, self._usual_mark)
        if spelling and kind != "number" and self._parts[0].table.has_typed_cells:
            return preserve_distinct_text(spelling, cells, self._options)
        return spelling

    @cached_property
    def _spellings(self) -> dict[str, Spelling]:
        """The spellings that this object types every batch with."""
        first, *others = self._parts[:_MOST_SAMPLED_FILES]
        if not first.table.untyped:
            return {}
        heads = [self.head]
        for part in others:
            if sum(head.height for head in heads) < SAMPLE_ROWS:
                heads.append(part.head(self._names))
        is_complete = not others and first.table.size == self.head.height
        spellings = {}
        for name in [cells.name for cells in self.head if _needs_inference(first, cells)]:
            cells = Cells.from_series(
                pl.concat(h[name] for h in heads if h[name].dtype == pl.String)
            )
            predicted = self._get_final_spelling(name)
            if predicted is None and not is_complete:
                with suppress(Ambiguous):
                    predicted = self._infer(name, cells)
            spellings[name] = predicted or self._inspect_column(
                name, first, cells if is_complete else None
            )
        return spellings

    def verify_kept_columns(self) -> None:
        """Correct the spellings of the columns that are copied to an output.

        They are tested in a pass of their own, since a streamed output cannot start again.
        """
        unverified = {
            name: spelling
            for name, spelling in self._spellings.items()
            if self._kinds.get(name) == "kept"
            and spelling not in (TEXT, self._get_final_spelling(name))
        }
        corrected: dict[str, Spelling] = {}
        for part in self._parts if unverified else ():
            for frame in part.frames(list(unverified), _BATCH_ROWS, _get_parser_dtypes(unverified)):
                for cells in frame:
                    if cells.name in corrected or not _needs_inference(part, cells):
                        continue
                    spelling, continental = unverified[cells.name], part.table.continental
                    values = read_if_consistent(spelling, cells, self._options, continental)
                    if values is None or (
                        spelling.whole and values.dtype in (pl.Float64, pl.Datetime)
                    ):
                        corrected[cells.name] = self._inspect_column(cells.name, part)
        self._spellings.update(corrected)

    def _spool_column(self, name: str) -> Cells:
        """All the column's text cells, kept on disk because inference makes several passes."""

        def read_frames() -> PendingFrames:
            for part in self._parts:
                for frame in part.frames([name], _BATCH_ROWS, {}):
                    if _needs_inference(part, frame.to_series()):
                        yield frame.height, partial(pl.DataFrame, {"cell": frame.to_series()})

        def get_batches() -> Iterator[pl.Series]:
            return (read().to_series() for _, read in spool.replaying())

        spool = Spool()
        for _, write in spool.recording(read_frames()):
            write()
        return Cells(get_batches)

    def _inspect_column(self, name: str, part: Part, cells: Cells | None = None) -> Spelling:
        """The spelling of the whole column. `cells` is that column, if it is in memory."""
        kind = self._kinds.get(name)
        with _inspection_lock:
            if (spelling := self._get_final_spelling(name)) is None:
                try:
                    spelling = self._infer(name, cells or self._spool_column(name))
                except Ambiguous as error:
                    if kind != "kept":
                        raise BetahatError(f"{part.label}: {error}") from None
                    spelling = TEXT
                spelling = self._final_spellings[name, kind] = spelling or Spelling("number")
        return spelling

    def _usual_mark(self, comma_in_doubt: bool) -> str | None:
        """The decimal mark that the rest of the file shows, where one cell alone cannot."""
        if not self._parts[0].table.continental and not comma_in_doubt:
            return "."
        return next(iter(self._marks)) if len(self._marks) == 1 else None

    @cached_property
    def _marks(self) -> set[str]:
        part = self._parts[0]
        head = part.head(list(dict.fromkeys(part.table.names)))
        columns = [cells.head(2000) for cells in head if cells.dtype == pl.String]
        if not columns:
            return set()
        return decimal_evidence(without_gaps(pl.concat(columns), self._options))


def _needs_inference(part: Part, cells: pl.Series) -> bool:
    return cells.dtype == pl.String and part.table.untyped and cells.name in part.table.names


def _get_parser_dtypes(spellings: dict[str, Spelling]) -> dict[str, pl.DataType]:
    return {
        name: pl.Int64() if spelling.whole else pl.Float64()
        for name, spelling in spellings.items()
        if spelling.plain
    }
