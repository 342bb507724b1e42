"""How people spell numbers, dates and missing values, and converting text in each spelling."""

import datetime
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import polars as pl

from betahat.core.errors import BetahatError
from betahat.data.formats.grid import trimmed
from betahat.data.formats.table import TYPED_NUMBER, ReadOptions

GAPS = ["na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "null", "none", "nil", "\\n"]
GAPS += ["?", ".", "-", "--", "\N{EN DASH}", "\N{EM DASH}"]
_CELL = pl.col("cell")
# A two-digit year that would lie further ahead is as likely to be of the last century.
_MAX_YEARS_AHEAD = 10


def _apply(cells: pl.Series, expression: pl.Expr) -> pl.Series:
    return cells.alias("cell").to_frame().select(expression).to_series()


def without_gaps(cells: pl.Series, options: ReadOptions) -> pl.Series:
    gap = _CELL.str.to_lowercase().is_in(GAPS) | _CELL.is_in(list(options.missing))
    return _apply(_apply(cells, trimmed(_CELL).alias("cell")), pl.when(~gap).then(_CELL))


def _labels(cells: pl.Series) -> pl.Series:
    """Without padding, and with one form of each accent, so that equal labels are one level."""
    text = trimmed(_CELL).str.strip_prefix(TYPED_NUMBER).str.normalize("NFC")
    tidy = pl.when(text != "#N/A").then(text)
    # Most columns need nothing, which their few distinct values show quickly.
    distinct = cells.unique()
    return cells if _apply(distinct, tidy).equals(distinct) else _apply(cells, tidy)


def _numbers(cells: pl.Expr, decimal: str, unit: str) -> pl.Expr:
    text = cells.str.replace("\u2212", "-", literal=True)
    if unit:
        text = text.str.replace(rf"\s*{pl.escape_regex(unit)}\s*", "")
    text = text.str.replace(r"^\((.*)\)$|^([^-]+)-$", "-${1}${2}")  # As accountants write them.
    groups = r"[.\s'\u2019]" if decimal == "," else r"[,\s'\u2019]"
    grouped = text.str.contains(
        rf"^[-+]?[1-9]\d{{0,2}}({groups}\d{{2,3}})*{groups}\d{{3}}([{decimal}]\d*)?$"
    )
    text = pl.when(grouped).then(text.str.replace_all(groups, "")).otherwise(text)
    if decimal == ",":
        text = pl.when(~text.str.contains(".", literal=True)).then(
            text.str.replace(",", ".", literal=True)
        )
    if unit == "%":
        # In the exponent, so that 12.3% is the same float as 0.123.
        text = pl.when(cells.str.ends_with("%")).then(text + "e-2")
    text = pl.when(cells.str.starts_with(TYPED_NUMBER)).then(cells.str.slice(1)).otherwise(text)
    return text.cast(pl.Float64, strict=False)


def reject_short_years(moments: pl.Series, cells: pl.Series) -> pl.Series:
    """Null where %Y matched fewer than four digits, and so read 21 as the year 21."""
    years = moments.dt.year()
    if not (years < 1000).any():
        return moments
    padded_year = pl.lit(years).cast(pl.String).str.zfill(4)
    return _apply(cells, pl.when(_CELL.str.contains(padded_year, literal=True)).then(moments))


@dataclass(frozen=True)
class Spelling:
    kind: Literal["number", "date", "truth", "text"]
    decimal: str = "."
    unit: str = ""
    formats: tuple[str, ...] = ()
    # Whether every number or code so far was an integer, or every date lacked a time.
    whole: bool = False
    # Whether a CSV parser can read the numbers unaided.
    plain: bool = False
    # Whether thousands separators were seen, which settles the decimal mark.
    grouped: bool = False
    # Whether the years have two digits, in a format that the user did not give.
    infers_century: bool = False
    # Whether cells that this spelling reads could still show the column to have another.
    is_provisional: bool = False

    @property
    def is_bare_integers(self) -> bool:
        """These say nothing about the decimal mark."""
        return self.kind == "number" and self.whole and not self.grouped

    @property
    def fraction_pattern(self) -> str:
        """A regular expression for the numbers that are not written as integers."""
        return rf"[{self.decimal}]\d*\D*$|[eEn%{TYPED_NUMBER}]"

    def agrees_with(self, other: Spelling) -> bool:
        """Whether `other` gives the same values to the cells that this spelling was valid for."""
        return (self.kind, self.unit, self.formats) == (other.kind, other.unit, other.formats) and (
            self.decimal == other.decimal or self.is_bare_integers
        )

    def parsed(self, present: pl.Series) -> pl.Series:
        """Null where a cell is not spelt this way."""
        if self.kind == "truth":
            return present.str.to_lowercase().replace_strict(
                {"true": True, "false": False}, default=None, return_dtype=pl.Boolean
            )
        if self.kind == "number":
            return _apply(present, _numbers(_CELL, self.decimal, self.unit))
        moments = pl.repeat(None, len(present), dtype=pl.Datetime("us"), eager=True)
        for form in self.formats:
            if moments.null_count() > present.null_count():
                moments = moments.fill_null(
                    present.str.to_datetime(
                        form, time_unit="us", strict=False
                    ).dt.replace_time_zone(None)
                )
        if self.infers_century:
            max_year = datetime.date.today().year + _MAX_YEARS_AHEAD
            return _apply(moments, pl.when(_CELL.dt.year() <= max_year).then(_CELL))
        return reject_short_years(moments, present)

    def _cast_plain_numbers(self, cells: pl.Series, options: ReadOptions) -> pl.Series | None:
        """The quick route, for cells that are all plain numbers or missing."""
        if self.kind != "number" or self.decimal != "." or self.unit:
            return None
        values = cells.cast(pl.Int64 if self.whole else pl.Float64, strict=False)
        if values.null_count() == cells.null_count():
            return values
        return None if without_gaps(cells.filter(values.is_null()), options).count() else values

    def convert(self, cells: pl.Series, options: ReadOptions) -> pl.Series | int:
        """The cells' values, or the index of the first cell that is not spelt this way."""
        # Polars takes a name such as ^a$ for a pattern.
        cells = cells.alias("cell")
        if self.kind == "text":
            return _labels(cells)
        if (values := self._cast_plain_numbers(cells, options)) is not None:
            return values
        present = without_gaps(cells, options)
        values = self.parsed(present)
        if len(invalid := (values.is_null() & present.is_not_null()).arg_true()):
            return int(invalid[0])
        if not self.whole:
            return values
        if self.kind == "number":
            if (exact := present.cast(pl.Int64, strict=False)).count() == present.count():
                return exact
            if present.str.contains(self.fraction_pattern).any():
                return values
        narrower = values.cast(pl.Date if self.kind == "date" else pl.Int64, strict=False)
        return narrower if narrower.cast(values.dtype).equals(values) else values

    def read(
        self, cells: pl.Series, options: ReadOptions, blame: Callable[[int], str]
    ) -> pl.Series:
        if isinstance(values := self.convert(cells, options), int):
            expected = {"number": "numbers", "date": "dates", "truth": "true and false"}[self.kind]
            raise BetahatError(
                f"Column {cells.name!r} holds {expected}, but {blame(values)} has "
                f"{cells[values].strip().removeprefix(TYPED_NUMBER)[:60]!r}. Correct it, or read "
                "the file with missing= for a word that marks a gap, or with text= for a column "
                "of labels."
            )
        return values.alias(cells.name)


TEXT = Spelling("text")
