"""JSON: one object on each line, or one array of objects."""

import codecs
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from betahat.core.errors import BetahatError
from betahat.core.files import create_temporary_directory
from betahat.core.threads import ordered_map
from betahat.data.formats import records
from betahat.data.formats.table import ReadOptions, Table, mark_typed_numbers, resize_batches
from betahat.data.formats.text import lines_of, open_whole, start_and_whole


class JsonLines(Table):
    has_typed_cells = True

    def __init__(self, path: Path, options: ReadOptions) -> None:
        start, self._text = start_and_whole(path, options, self)
        self.is_small = isinstance(self._text, bytes)
        is_array = start.lstrip().startswith("[")
        if not is_array:
            with suppress(pl.exceptions.PolarsError):
                self._infer_schema()
                return
        # Python's parser is slower, but names the line at fault and takes the NaN that it writes.
        copy = create_temporary_directory(self) / "records"
        with lines_of(self._text) as lines, copy.open("w", encoding="utf-8") as file:
            objects = _parse_objects([lines.read()] if is_array else lines)
            file.writelines(json.dumps(each) + "\n" for each in objects)
        self._text = copy
        self._infer_schema()

    def _split_chunks(self) -> Iterator[bytes]:
        with open_whole(self._text) as file:
            while block := file.read(records.CHUNK_BYTES):
                if (data := (block + file.readline()).removeprefix(codecs.BOM_UTF8)).strip():
                    yield data

    def _infer_schema(self) -> None:
        """From every row, or a decimal or a column that comes late would be lost."""

        def infer(data: bytes) -> pl.Schema:
            return pl.scan_ndjson(data, infer_schema_length=None).collect_schema()

        self._schema = pl.Schema()
        for schema in ordered_map(infer, self._split_chunks()):
            for name, dtype in schema.items():
                self._schema[name] = _merge_dtypes(self._schema.get(name, dtype), dtype)
        if not self._schema:
            raise BetahatError("it has no object with a field")
        self.names = self._schema.names()

    def _parse_chunk(self, names: list[str], data: bytes) -> pl.DataFrame:
        frame = pl.read_ndjson(data, schema={name: self._schema[name] for name in names})
        # Polars writes the numbers of a mixed column as text, where 1.125 could be read as 1125.
        mixed = [
            column.name
            for column in frame
            if column.dtype == pl.String and column.str.contains(r"^-?\d+\.\d+$").any()
        ]
        if not mixed:
            return frame
        numbers = pl.read_ndjson(data, schema=dict.fromkeys(mixed, pl.Float64), ignore_errors=True)
        return frame.with_columns(mark_typed_numbers(frame[own.name], own) for own in numbers)

    def frames(
        self, names: list[str], rows: int, plain: Mapping[str, pl.DataType]
    ) -> Iterator[pl.DataFrame]:
        chunks = ordered_map(partial(self._parse_chunk, names), self._split_chunks())
        return resize_batches(chunks, rows)


def _merge_dtypes(first: pl.DataType, second: pl.DataType) -> pl.DataType:
    if first == second:
        return first
    frames = [pl.Schema({"value": dtype}).to_frame() for dtype in (first, second)]
    return pl.concat(frames, how="vertical_relaxed").to_series().dtype


def _parse_objects(documents: Iterable[str]) -> Iterator[dict[str, Any]]:
    for line, document in enumerate(documents, 1):
        if not document.strip():
            continue
        try:
            value = json.loads(document.rstrip(), parse_constant=_parse_constant)
        except (ValueError, RecursionError) as error:
            raise BetahatError(
                f"line {line + getattr(error, 'lineno', 1) - 1} is not valid JSON; it must hold "
                "one object on each line, or one array of objects"
            ) from None
        for record in value if isinstance(value, list) else [value]:
            if not isinstance(record, dict):
                raise BetahatError(f'line {line} must hold an object, such as {{"x": 1}}')
            yield record


def _parse_constant(word: str) -> str | None:
    """Infinity goes on as text, which is read as a number like any other."""
    return None if word == "NaN" else word
