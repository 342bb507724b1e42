"""Paths and globs as data."""

import os
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote

import polars as pl

from betahat.core.errors import BetahatError, require_choice
from betahat.core.files import create_temporary_directory
from betahat.core.options import checks_options
from betahat.data.cells import Cells
from betahat.data.discovery import (
    JSON_SUFFIXES,
    PARQUET_SUFFIXES,
    WORKBOOK_SUFFIXES,
    find_files,
    get_format_suffix,
)
from betahat.data.formats.table import ReadOptions, Table
from betahat.data.formats.typed import LazyTable
from betahat.data.inference import infer_spelling
from betahat.data.parts import FileVersion, Part, reading
from betahat.data.spellings import TEXT
from betahat.data.streams import TableSource
lazy from betahat.data.formats.arff import Arff
lazy from betahat.data.formats.delimited import Delimited
lazy from betahat.data.formats.json_lines import JsonLines
lazy from betahat.data.formats.parquet import Parquet
lazy from betahat.data.formats.workbook import Workbook

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
_SUFFIX_BY_START = {
    b"PAR1": ".parquet",
    b"PK\x03\x04": ".xlsx",
    b"\x1f\x8b": ".gz",
    b"\x28\xb5\x2f\xfd": ".zst",
    b"{": ".jsonl",
    b"[{": ".json",
    b"[\n": ".json",
    b"@": ".arff",
    b"% ": ".arff",
    b"%\n": ".arff",
}


def _reader(path: Path) -> Callable[[Path, ReadOptions], Table]:
    """Each is imported only when it is needed, to keep the command quick to start."""
    if get_format_suffix(path) in PARQUET_SUFFIXES:
        return Parquet
    if get_format_suffix(path) in JSON_SUFFIXES:
        return JsonLines
    if get_format_suffix(path) in WORKBOOK_SUFFIXES:
        return Workbook
    if get_format_suffix(path) == ".arff":
        return Arff
    return Delimited


def _folder_columns(paths: list[Path], options: ReadOptions) -> list[dict[str, pl.Series]]:
    """The columns that folders named key=value stand for."""
    found = [
        dict(unquote(p).split("=", 1) for p in path.parent.parts if "=" in p[1:]) for path in paths
    ]
    result: list[dict[str, pl.Series]] = [{} for _ in paths]
    for name in dict.fromkeys(name for own in found for name in own):
        cells = pl.Series(name, [own.get(name) for own in found], pl.String).replace(
            "__HIVE_DEFAULT_PARTITION__", None
        )
        spelling = (
            infer_spelling(name, Cells.from_series(cells), "label", options, lambda _: ".") or TEXT
        )
        column = spelling.read(cells, options, lambda place: str(paths[place]))
        for place, own in enumerate(found):
            if name in own:
                result[place][name] = column.slice(place, 1)
    return result


class _Piped:
    """A copy of a stream that cannot be read twice."""

    def __init__(self, path: Path) -> None:
        copy = create_temporary_directory(self) / "input"
        with (
            copy.open("wb") as file,
            nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as stream,
        ):
            shutil.copyfileobj(stream, file)
        with copy.open("rb") as file:
            start = file.read(4)
        suffix = next((s for mark, s in _SUFFIX_BY_START.items() if start.startswith(mark)), "")
        self.path = copy.rename(copy.with_suffix(suffix))


def _part(path: Path, options: ReadOptions, constants: dict[str, pl.Series]) -> Part:
    label = "standard input" if str(path) == "-" else repr(str(path))
    with reading(label):
        piped = _Piped(path) if str(path) == "-" or not path.is_file() else None
        readable = piped.path if piped else path.absolute()
        version = None if piped else FileVersion.from_path(readable)
    with reading(label, version):
        suffix = get_format_suffix(readable)
        if options.sheet is not None and suffix not in WORKBOOK_SUFFIXES:
            raise BetahatError("sheet= applies only to workbooks")
        if options.keep_totals and suffix in (*PARQUET_SUFFIXES, *JSON_SUFFIXES, ".arff"):
            raise BetahatError("keep_totals= applies only to delimited text and workbooks")
        return Part(_reader(readable)(readable, options), label, version, constants, piped)


def _names(given: str | Sequence[str] | None) -> tuple[str, ...]:
    return (
        ()
        if given is None
        else (str(given),)
        if isinstance(given, str | int | float)
        else tuple(map(str, given))
    )


@checks_options
def scan(
    path: Paths,
    *,
    sheet: str | int | None = None,
    decimal: Literal[".", ","] | None = None,
    dates: str | None = None,
    text: str | Sequence[str] | None = None,
    missing: str | Sequence[str] | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    keep_totals: bool = False,
) -> TableSource:
    """Files as data for any model, without loading them, read with these options.

    Args:
        path: A file, folder or glob, or a list of them.
        sheet: A workbook's sheet, by name or by number from 1.
        decimal: The decimal mark, where the file leaves it open.
        dates: "dmy" or "mdy" where the file leaves the order open, or a format such as "%Y%m%d".
        text: Columns to keep as text, whatever they look like.
        missing: More words that mark a missing value, in any column.
        encoding: The text's encoding, if it is not UTF-8, UTF-16 or Windows-1252.
        separator: The character between cells, if it is not found from the file.
        keep_totals: Whether to keep the rows of a text file or sheet that total or average others.
    """
    require_choice("decimal", decimal, (".", ",", None))
    if dates is not None and "%" not in str(dates):
        require_choice("dates", dates, ("dmy", "mdy"))
    try:
        "".encode(encoding or "ascii")
    except LookupError:
        raise BetahatError(
            f"encoding={encoding!r} is not known. Try 'utf-8', 'cp1252' or 'shift_jis'."
        ) from None
    separator = "\t" if separator == "\\t" else separator
    if separator is not None and not re.fullmatch(r"[\t !#-~]", str(separator)):
        raise BetahatError(f"separator={separator!r} must be one character, such as ';'.")
    options = ReadOptions(
        sheet, decimal, dates, _names(text), _names(missing), encoding, separator, keep_totals
    )
    patterns: list[Any] = list(path) if isinstance(path, list | tuple) else [path]
    if not patterns or not all(isinstance(each, str | os.PathLike) for each in patterns):
        raise BetahatError("path must be a file, a folder or a glob, or a list of them.")
    try:
        paths = [match for pattern in patterns for match in find_files(os.fspath(pattern))]
    except OSError as error:
        raise BetahatError(
            f"Cannot read {str(error.filename)[:300]!r}: {error.strerror}."
        ) from None
    constants = _folder_columns(paths, options)
    source = TableSource(
        [_part(file, options, own) for file, own in zip(paths, constants, strict=True)], options
    )
    source.require(options.text)
    return source


def read(path: Paths, **options: Any) -> pl.DataFrame:
    """A file, folder or glob as one Polars frame. It takes the options of `scan`."""
    source = scan(path, **options)
    source.require(source.names)
    return source.narrowed(source.names, dict.fromkeys(source.names, "whole")).collect()


def lazy_source(frame: pl.LazyFrame) -> TableSource:
    with reading("the lazy frame"):
        return TableSource([Part(LazyTable(frame), "the lazy frame")], ReadOptions())
