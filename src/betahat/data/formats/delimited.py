"""CSV and its kin. A file of any size is split into chunks of records, which Polars parses."""

import csv
import os
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import polars as pl

from betahat.core.errors import BetahatError
from betahat.core.threads import ordered_map
from betahat.data.discovery import get_format_suffix
from betahat.data.formats import grid, records, totals
from betahat.data.formats.layout import layout_of
from betahat.data.formats.table import LoadedTable, ReadOptions, resize_batches
from betahat.data.formats.text import open_whole, start_and_whole

_HEAD_ROWS = 1 << 14
_HEAD_CELLS = 1 << 20
_TAIL_BYTES = 1 << 16
# A label like Total that this many of the first rows have, without adding up, is a level.
_MIN_LEVEL_ROWS = 100
_STRING = pl.String()


class _ParsedChunk(NamedTuple):
    cells: pl.DataFrame
    line_count: int
    has_total_label: bool


class Delimited(LoadedTable):
    """`frame` holds the cells as text: all of a small file, and the first rows of a large one."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        start, self._text = start_and_whole(path, options, self)
        self.is_small = isinstance(self._text, bytes)
        is_tab_separated = get_format_suffix(path) == ".tsv" and 2 * start.count(
            "\t"
        ) > start.count("\n")
        self._layout = layout_of(start, options.separator or ("\t" if is_tab_separated else None))
        self._width = len(self._layout.header)
        self._text_dtypes = dict.fromkeys(range(self._width), _STRING)
        self.continental = self._layout.separator != ","
        self._path, self._totals = path, totals.Totals()
        # Whether a label in a later chunk is a reason to search the file for totals.
        self._awaits_label = False
        cells = self._read_head()
        self._places, self.unlisted = grid.column_names(self._layout.header, cells)
        self.names = list(self._places.values())
        if not options.keep_totals:
            self._inspect_ends(cells)
        self.frame = self._totals.drop_rows(cells[:, list(self._places)])
        self.size = self.frame.height if self.is_small else None

    def _split_chunks(self) -> Iterator[records.Chunk]:
        with open_whole(self._text) as file:
            for _ in range(self._layout.skipped_lines):
                file.readline()
            yield from records.split_chunks(file, self._layout.separator, self._width)

    def _parse_fields(self, data: bytes, dtypes: Mapping[int, pl.DataType]) -> pl.DataFrame:
        scan = pl.scan_csv(
            data,
            schema={str(index): dtypes.get(index, _STRING) for index in range(self._width)},
            separator=self._layout.separator,
            has_header=False,
            truncate_ragged_lines=True,
        )
        try:
            return scan.select(pl.nth(list(dtypes))).collect()[1:]
        except pl.exceptions.PolarsError:
            if all(dtype == _STRING for dtype in dtypes.values()):
                data.decode()  # A UnicodeError leads to the advice to pass encoding=.
                raise
        # A cell is not a plain number. As text it can be converted, or named in an error.
        return self._parse_fields(data, dict.fromkeys(dtypes, _STRING))

    def _parse_chunk(self, dtypes: Mapping[int, pl.DataType], chunk: records.Chunk) -> _ParsedChunk:
        """Parse the columns whose indices are in `dtypes`."""
        separator = self._layout.separator
        found = records.validate_records(chunk, separator, self._width)
        if pl.Int64() in dtypes.values() and records.has_leading_zeros(found.data, separator):
            dtypes = {i: _STRING if dtype == pl.Int64 else dtype for i, dtype in dtypes.items()}
        cells = self._parse_fields(found.data, dtypes)
        if cells.height != len(found.is_filled):
            raise BetahatError(f"{len(found.is_filled)} records were parsed as {cells.height} rows")
        # In a file of one column, an empty row is a missing value.
        keeps_all = self._width == 1 or found.is_filled.all()
        has_label = self._awaits_label and totals.may_contain_label(found.data)
        if has_label:
            labels = self._parse_fields(found.data, self._text_dtypes)
            has_label = bool(totals.get_label_mask(labels).any())
        cells = cells if keeps_all else cells.filter(found.is_filled)
        return _ParsedChunk(cells, found.line_count, has_label)

    def _read_cells(
        self, dtypes: Mapping[int, pl.DataType], read_ahead: bool = True, is_search: bool = False
    ) -> Iterator[pl.DataFrame]:
        line_count = self._layout.skipped_lines
        parse = partial(self._parse_chunk, dtypes)
        try:
            for parsed in (ordered_map if read_ahead else map)(parse, self._split_chunks()):
                if parsed.has_total_label and self._awaits_label and not is_search:
                    self._search_totals()
                line_count += parsed.line_count
                yield parsed.cells
        except records.MalformedRecordError as error:
            raise BetahatError(f"line {line_count + error.line_index} {error}") from None

    def _read_head(self) -> pl.DataFrame:
        chunks = self._read_cells(self._text_dtypes, read_ahead=False)
        if self.is_small:
            return pl.concat(chunks)
        return next(resize_batches(chunks, min(_HEAD_ROWS, max(100, _HEAD_CELLS // self._width))))

    def _read_tail(self, schema: pl.Schema) -> pl.DataFrame:
        """The last lines, split leniently, since the first of them may start inside a quote."""
        with open_whole(self._text) as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - max(_TAIL_BYTES, 256 * self._width)))
            lines = file.read().decode(errors="replace").splitlines()[1:]
        separator = self._layout.separator
        filled = [line for line in lines if line.strip(f' "{separator}')][-totals.WINDOW_ROWS :]
        fields = (
            next(csv.reader([line], delimiter=separator)) if '"' in line else line.split(separator)
            for line in filled
        )
        rows = [(row + [""] * self._width)[: self._width] for row in fields]
        return pl.DataFrame(rows, schema, orient="row")

    def _inspect_ends(self, head: pl.DataFrame) -> None:
        """A large file gets a pass in search of totals only once there is a sign of one."""
        if self.is_small:
            self._totals = totals.find_loaded_totals(head)
            self._totals.raise_warnings(self._path)
            return
        label_count = totals.get_label_mask(head).sum()
        is_level = label_count >= _MIN_LEVEL_ROWS and not totals.find_totals([head]).probable
        self._awaits_label = not is_level
        if (label_count and not is_level) or totals.has_summary_candidate(
            head, self._read_tail(head.schema), head.height
        ):
            self._search_totals()

    def _search_totals(self) -> None:
        chunks = self._read_cells(self._text_dtypes, is_search=True)
        self._totals, self._awaits_label = totals.find_totals(chunks), False
        self._totals.raise_warnings(self._path)

    def _drop_totals(self, chunks: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        start = 0
        for cells in chunks:
            yield self._totals.drop_rows(cells, start)
            start += cells.height

    def head(self, names: list[str], rows: int) -> pl.DataFrame:
        return next(super().frames(names, rows, {}))

    def frames(
        self, names: list[str], rows: int, plain: Mapping[str, pl.DataType]
    ) -> Iterator[pl.DataFrame]:
        if self.is_small:
            yield from super().frames(names, rows, plain)
            return
        indices = {name: index for index, name in self._places.items()}
        dtypes = {indices[name]: plain.get(name, _STRING) for name in names}
        for cells in resize_batches(self._drop_totals(self._read_cells(dtypes)), rows):
            yield pl.DataFrame([column.alias(n) for n, column in zip(names, cells, strict=True)])

    def place(self, row: int) -> str:
        return f"row {row} (counting from 0, about line {row + self._layout.skipped_lines + 1})"
