"""Finding the table in a grid of cells, as a person would: under any title."""

import re
from collections.abc import Mapping, Sequence

import polars as pl

from betahat.core.errors import BetahatError, listing

# The header is among this many rows.
TOP_ROWS = 50
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def trimmed(cells: pl.Expr) -> pl.Expr:
    """Without padding, and null if nothing is left."""
    inner = cells.str.strip_chars().str.strip_chars_end("\0 ")
    return pl.when(inner != "").then(inner)


def is_filled(schema: Mapping[str, pl.DataType]) -> pl.Expr:
    """Whether a row has a cell that is not blank."""
    return pl.any_horizontal(
        pl.col(name).str.contains(r"\S").fill_null(False)
        if kind == pl.String
        else pl.col(name).is_not_null()
        for name, kind in schema.items()
    )


def without_empty_rows(cells: pl.DataFrame) -> pl.DataFrame:
    """In a file of one column, an empty row is a missing value."""
    return cells.filter(is_filled(cells.schema)) if cells.width > 1 else cells


def header_row(rows: Sequence[Sequence[str]]) -> int:
    """The first row that is about as full as any. A title has a cell or two."""
    counts = [sum(bool(cell.strip()) for cell in row) for row in rows]
    if not any(counts):
        raise BetahatError("it has no header row")
    fullest = max(counts)

    def has_number(place: int) -> bool:
        return any(map(is_number, rows[place]))

    def is_header(place: int) -> bool:
        count, first = counts[place], "".join(rows[place][:1]).strip()
        if not count or (
            first.startswith("# ") and not any(map(has_number, range(place, len(rows))[:2]))
        ):
            return False
        # A file with row names leaves the header's first cell blank.
        if count + (not first) >= fullest or (count > fullest / 2 and (count > 2 or not first)):
            return True
        # A few names directly above the data are a header with gaps, and no title.
        below = place + 1
        return count > 1 and below < len(rows) and has_number(below) and not has_number(place)

    return next(filter(is_header, range(len(rows))), counts.index(fullest))


def _resembles_column(cell: str, column: Sequence[str]) -> bool:
    """Whether `cell` could be one more value of a column, and so need not be its name."""
    numbers = [value for value in column if is_number(value)]
    if 2 * len(numbers) <= len(column):
        shapes = {re.sub(r"\d+", "0", value) for value in column}
        return re.sub(r"\d+", "0", cell) in shapes or 2 * len(shapes) > len(column)
    if not is_number(cell):
        return False
    if not cell.lstrip("+-").isdecimal():
        return True
    lengths = [len(value) for value in numbers if value.lstrip("+-").isdecimal()]
    return bool(lengths) and min(lengths) - 1 <= len(cell) <= max(lengths) + 1


def require_header(rows: Sequence[Sequence[str]]) -> None:
    """Refuse a table whose first row is data. Years, positions and wavelengths are names."""
    header = [cell.strip() for cell in rows[0]]
    numbers = [cell for cell in header if is_number(cell)]
    if not numbers or len(rows) < 2:
        return
    values = pl.Series(numbers).str.replace(",", ".").cast(pl.Float64, strict=False)
    steps = set(values.diff().drop_nulls().sign())
    if steps in ({1}, {-1}) and (len(numbers) > 5 or values.is_between(1800, 2100).all()):
        return
    if numbers in ([str(i + first) for i in range(len(numbers))] for first in (0, 1)):
        if len(numbers) > 1 or header == ["0"]:
            return
    for index, cell in enumerate(header):
        column = [row[index].strip() for row in rows[1:] if "".join(row[index : index + 1]).strip()]
        if cell and column and not _resembles_column(cell, column):
            return
    raise BetahatError(
        f"it has no header row, since its first row reads as data ({listing(header)}); add a first "
        "line of column names, with a letter in each"
    )


def column_names(
    header: Sequence[str], cells: pl.DataFrame
) -> tuple[dict[int, str], frozenset[str]]:
    """The name of each column that has a header or a value, and the names that were made up."""
    names, made_up = {}, set()
    for place, cell in enumerate(header):
        if name := " ".join(cell.split()) if "\n" in cell else cell.strip():
            names[place] = name
        elif place < cells.width and _has_value(cells.to_series(place)):
            names[place] = f"column_{place + 1}"
            made_up.add(names[place])
    return names, frozenset(made_up)


def _has_value(column: pl.Series) -> bool:
    return column.cast(pl.String).str.contains(r"\S").any()
