"""Excel and OpenDocument workbooks."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import fastexcel
import polars as pl

from betahat.core.errors import BetahatError, near_matches
from betahat.data.formats import grid, totals
from betahat.data.formats.table import LoadedTable, ReadOptions, mark_typed_numbers

# It logs a warning for every empty column, which Python prints if nothing handles it.
logging.getLogger("fastexcel").addHandler(logging.NullHandler())


class Workbook(LoadedTable):
    continental = True
    has_typed_cells = True

    def __init__(self, path: Path, options: ReadOptions) -> None:
        try:
            book = fastexcel.read_excel(path)
            sheet = _chosen_sheet(book, options.sheet)

            def load(**settings: Any) -> pl.DataFrame:
                cells = book.load_sheet(sheet, header_row=None, schema_sample_rows=None, **settings)
                return pl.DataFrame(cells)

            top = load(dtypes="string", skip_rows=0, n_rows=grid.TOP_ROWS).fill_null("").rows()
            self._header = grid.header_row(top)
            grid.require_header(top[self._header :])
            load_body = partial(load, skip_rows=self._header + 1)
            typed = numbers = flags = load_body()
            if pl.String in typed.dtypes:
                # A number among text is otherwise written out with only nine decimals.
                numbers = load_body(dtypes="float")
                # Text converts to a float, but not to a boolean, which tells the two apart.
                flags = load_body(dtypes="boolean")
        except fastexcel.FastExcelError as error:
            cause = str(error).partition("\n")[0]
            raise BetahatError(f"it is not a workbook that can be opened ({cause})") from None
        places, self.unlisted = grid.column_names(top[self._header], typed)
        self.names = list(places.values())
        columns = [
            _restored(*(each.to_series(i) for each in (typed, numbers, flags))) for i in places
        ]
        cells = grid.without_empty_rows(pl.DataFrame(columns))
        found = totals.Totals() if options.keep_totals else totals.find_loaded_totals(cells)
        found.raise_warnings(path)
        self.frame = found.drop_rows(cells)
        self.size = self.frame.height

    def place(self, row: int) -> str:
        return f"row {row} (counting from 0, about row {row + self._header + 2} of the sheet)"


def _chosen_sheet(book: fastexcel.ExcelReader, sheet: str | int | None) -> str:
    names = book.sheet_names
    if sheet is None:
        return _first_table(book)
    if sheet in names:
        return str(sheet)
    if str(sheet).isdecimal() and 1 <= int(sheet) <= len(names):
        return names[int(sheet) - 1]
    raise BetahatError(
        f"it has no sheet {sheet!r}; sheets count from 1. {near_matches(str(sheet), names)[:-1]}"
    )


def _first_table(book: fastexcel.ExcelReader) -> str:
    """A hidden sheet is never chosen. A sheet of notes, which has one column, is a last resort."""
    names, visible, filled = book.sheet_names, [], []
    for name in names if len(names) > 1 else ():
        sheet = book.load_sheet(name, n_rows=2, dtypes="string")
        if sheet.visible != "visible":
            continue
        if sheet.height and sheet.width > 1:
            return name
        visible.append(name)
        filled += [name] * bool(sheet.height)
    return (filled or visible or names)[0]


def _restored(column: pl.Series, numbers: pl.Series, flags: pl.Series) -> pl.Series:
    """A workbook has no integers and no dates without a time."""
    if column.dtype == pl.String:
        return mark_typed_numbers(column, numbers.zip_with(flags.is_not_null(), numbers.clear(1)))
    if column.dtype not in (pl.Float64, pl.Datetime):
        return column
    is_number = column.dtype == pl.Float64
    column = column if is_number else column.cast(pl.Datetime("us"))
    narrower = column.cast(pl.Int64 if is_number else pl.Date, strict=False)
    return narrower if narrower.cast(column.dtype).equals(column) else column
