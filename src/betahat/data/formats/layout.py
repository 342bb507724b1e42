"""Where the table is in a delimited text. DuckDB finds the separator."""

import csv
import io
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import polars as pl
lazy import duckdb

from betahat.core.errors import BetahatError
from betahat.core.files import open_temporary_directory
from betahat.data.formats import grid
lazy from betahat.data.formats.duck import connect_duckdb

_SNIFFED_LINES = 200
_MOST_TITLE_LINES = 20
_DECIMAL_COMMA = re.compile(r"([;\t|][-+ ]*[\d.]+),(?=\d)|(\d),(?=\d+ *[;\t|])")
_SNIFF = """SELECT Delimiter, len(Columns) FROM sniff_csv($1, all_varchar = true, comment = '',
    header = false, quote = '"', ignore_errors = true)"""


@dataclass(frozen=True)
class Layout:
    separator: str
    # The header's cells, padded to the width of a row.
    header: list[str]
    # The lines up to the end of the header.
    skipped_lines: int


def _find_uniform_separator(lines: list[str]) -> str | None:
    """A separator that splits every line alike, where any commas are part of the text."""
    text = re.sub(r'"[^"]*"', "", "".join(lines))
    for separator in "\t;|":
        counts = {line.count(separator) for line in text.split("\n") if line}
        # Tabs may pad another separator. A comma in prose has a space after it.
        rival = r"[,;|] *\t|\t *[,;|]" if separator == "\t" else r",[^ ]"
        if len(counts) == 1 and 0 not in counts and not re.search(rival, text):
            return separator
    return None


def _separator(start: str) -> str:
    """DuckDB judges by the first line, so lines are taken off the top until that is the header."""
    lines = list(islice(filter(str.strip, io.StringIO(start)), _SNIFFED_LINES))
    if uniform := _find_uniform_separator(lines):
        return uniform
    # It prefers the separator that gives most columns, which decimal commas would.
    lines = [
        _DECIMAL_COMMA.sub(r"\1\2.", line) if ";" in line or "\t" in line else line
        for line in lines
    ]
    doubtful = []
    with (
        open_temporary_directory() as directory,
        connect_duckdb() as connection,
    ):
        sample = directory / "sample.csv"
        for top in range(min(_MOST_TITLE_LINES, len(lines))):
            if not re.search(r"[,;\t|]", lines[top]):
                continue
            sample.write_text("".join(lines[top:]), encoding="utf-8", newline="")
            with suppress(duckdb.Error):
                separator, width = connection.execute(_SNIFF, [str(sample)]).fetchall()[0]
                if width > 1 and 2 * sum(separator in line for line in lines) > len(lines):
                    return separator
                doubtful += [separator] * (width > 1)
    # Cells of many lines leave most lines without a separator.
    return max(doubtful, key=doubtful.count) if doubtful and '"' in "".join(lines) else ","


def layout_of(start: str, separator: str | None) -> Layout:
    if 20 * start.count("\0", 0, 1000) > len(start[:1000]):
        raise BetahatError(
            "it is not a text file, or it is in an encoding that must be named with encoding="
        )
    start = start[: 1 << 21]
    separator = separator or _separator(start)
    # Unlike Polars, this reader tells how many cells and lines each row has.
    reader = csv.reader(io.StringIO(start), delimiter=separator, skipinitialspace=separator != " ")
    rows, ends = [], []
    with suppress(csv.Error):  # A huge cell. The rows above it are enough to go by.
        for row in islice(reader, grid.TOP_ROWS):
            rows.append(row)
            ends.append(reader.line_num)
    place = grid.header_row(rows)
    header = rows[place]
    if _is_one_column_of_decimals(rows, place, separator):
        return Layout(";", rows[place - 1], ends[place - 1])
    grid.require_header(rows[place:])
    # Some programs end every row but the header with a separator.
    width = max(len(row) for row in rows[place:] if not "".join(row[len(header) :]).strip())
    return Layout(separator, header + [""] * (width - len(header)), ends[place])


def _is_one_column_of_decimals(rows: list[list[str]], header: int, separator: str) -> bool:
    """Whether what passed for a header of two names is really a number such as 1,5."""
    if separator != "," or not header or len(rows[header - 1]) != 1:
        return False
    lines = pl.Series([",".join(row) for row in rows[header:] if row], dtype=pl.String)
    return lines.str.contains(r"^-?[\d.]+(,\d+)?$").all()
