"""What the command writes: to the terminal, and to CSV, Parquet and JSON files."""

import io
import json
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import polars as pl

from betahat.core.errors import BetahatError
from betahat.core.files import open_temporary_directory, replacing
from betahat.results.printing import Table, printable

_FORMULA_START = r"^\s*[=+\-@]|^[\t\r]"
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_SUFFIXES = (".csv", ".tsv", ".parquet", ".json", ".jsonl", ".ndjson")


def _jsonable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {
            ", ".join(map(str, k)) if isinstance(k, tuple) else str(k): _jsonable(v)
            for k, v in value.items()
        }
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(value: Any) -> None:
    print(json.dumps(_jsonable(value), indent=2, default=str))


def tell(message: str) -> None:
    print("\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def _inert(text: pl.Series) -> pl.Series:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    risky = (text.str.contains(_FORMULA_START) & ~text.str.contains(_NUMBER)).fill_null(False)
    return ("'" + text).alias(text.name).zip_with(risky, text) if risky.any() else text


def _write_text(frames: Iterable[pl.DataFrame], file: BinaryIO, separator: str) -> None:
    terminal = file.isatty()
    for number, frame in enumerate(frames):
        textual = (pl.String, pl.Categorical, pl.Enum)
        frame = pl.DataFrame(
            [_inert(c.cast(pl.String)) if c.dtype in textual else c for c in frame]
        )
        frame.columns = _inert(pl.Series(frame.columns)).to_list()
        if terminal:
            text = frame.write_csv(include_header=not number, separator=separator)
            file.write("\n".join(map(printable, text.split("\n"))).encode())
        else:
            # Given the file, Polars raises an OSError with no errno, even for a closed pipe.
            frame.write_csv(buffer := io.BytesIO(), include_header=not number, separator=separator)
            file.write(buffer.getbuffer())


def _write_json(frames: Iterable[pl.DataFrame], file: BinaryIO) -> None:
    rows = (frame.write_json()[1:-1].encode() for frame in frames if frame.height)
    first = next(rows, b"")
    file.write(b"[" + first)
    file.writelines(b"," + more for more in rows)
    file.write(b"]\n")


def _write_parquet(frames: Iterator[pl.DataFrame], file: BinaryIO) -> None:
    """Batches wait on disk, since a later one may widen a column's type."""
    with open_temporary_directory() as directory:
        parts = []
        for number, frame in enumerate(frames):
            frame.write_ipc(path := directory / f"{number}.arrow", compression="lz4")
            parts.append(pl.scan_ipc(path, glob=False))
        try:
            pl.concat(parts, how="vertical_relaxed", parallel=False).sink_parquet(file)
        except pl.exceptions.ComputeError as error:  # Its Parquet writer wraps I/O errors.
            raise OSError(str(error)) from None


@contextmanager
def _opened(out: Path | None) -> Iterator[BinaryIO]:
    if out is None:
        sys.stdout.flush()
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    else:
        with replacing(out) as file:
            yield file


def require_table_suffix(out: Path | None) -> None:
    if out is not None and out.suffix.lower() not in _SUFFIXES:
        raise BetahatError(f"--out {str(out)!r} must end in one of {', '.join(_SUFFIXES)}.")


def write_frames(frames: Iterable[pl.DataFrame], out: Path | None, as_json: bool = False) -> None:
    """To a file, in the format that its name says; or else to standard output, as CSV or JSON."""
    suffix = out.suffix.lower() if out else ".json" if as_json else ".csv"
    remaining = iter(frames)
    # Most mistakes show in the first batch, before anything is written.
    frames = chain([next(remaining)], remaining)
    with _opened(out) as file:
        if suffix == ".parquet":
            _write_parquet(frames, file)
        elif suffix == ".json":
            _write_json(frames, file)
        elif suffix in (".jsonl", ".ndjson"):
            file.writelines(frame.write_ndjson().encode() for frame in frames)
        else:
            _write_text(frames, file, "\t" if suffix == ".tsv" else ",")


def show_table(frame: pl.DataFrame, out: Path | None, as_json: bool) -> None:
    if out is not None:
        write_frames([frame], out)
    if as_json:
        print_json(frame.to_dicts())
    elif out is None:
        print(Table.of(frame).text())
