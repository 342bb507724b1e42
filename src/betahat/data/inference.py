"""Inferring a column's spelling from its cells, and testing it on cells that were not sampled."""

from collections.abc import Callable
from dataclasses import replace
from datetime import date

import polars as pl

from betahat.core.errors import BetahatError
from betahat.data.cells import Cells
from betahat.data.formats.table import TYPED_NUMBER, ReadOptions
from betahat.data.spellings import TEXT, Spelling, without_gaps

# Given whether a comma is in doubt, the decimal mark that the rest of the file shows.
type UsualMark = Callable[[bool], str | None]
# A spelling and, if another fits as well, a message that says so.
type _Inferred = tuple[Spelling, str | None]

_MAYBE_THOUSANDS = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"
_LEADING_ZERO = r"^\s*0\d+\s*$"
_UNIT = r"([$€£¥]|%$)"
_TWO_DIGIT_YEAR = r"^\d\d?[-/. ](\d\d?|[A-Za-z]{3})[-/. ]\d\d\b"
_TIMES = ["", " %H:%M:%S%.f", "T%H:%M:%S%.f", " %H:%M", "T%H:%M", " %I:%M:%S %p", " %I:%M %p"]
_ZONED = [f"{separator}%H:%M:%S%.f{gap}%#z" for separator in "T " for gap in ("", " ")]
_WORDY = ["%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%b %d %Y", "%d %B %Y", "%B %d, %Y", "%B %d %Y"]
# A pattern that the cell must start with, and the ways to read such a date.
_DATES: list[tuple[str, dict[str, list[str]]]] = [
    (r"^\d{4}[-/.]\d\d?[-/.]\d", {"": ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d"]}),
    (r"^\d\d?\.\d\d?\.\d{4}", {"": ["%d.%m.%Y"]}),
    (
        r"^\d\d?[-/]\d\d?[-/]\d{4}",
        {"dmy": ["%d/%m/%Y", "%d-%m-%Y"], "mdy": ["%m/%d/%Y", "%m-%d-%Y"]},
    ),
    (r"^\d\d?/\d\d?/\d\d\b", {"dmy": ["%d/%m/%y"], "mdy": ["%m/%d/%y"]}),
    (r"^\d\d\.\d\d\.\d\d\b", {"": ["%d.%m.%y"]}),
    (r"^(\d\d?[- ][A-Za-z]{3,9}[- ]|[A-Za-z]{3,9} \d\d?,? )\d{4}", {"": _WORDY}),
    (r"^\d\d?-[A-Za-z]{3}-\d\d\b", {"": ["%d-%b-%y"]}),
]
_ANY_DATE = "|".join(pattern for pattern, _ in _DATES)
# This many leading cells without a digit make a column text.
_LEADING_CELLS = 200
# Text that more rows could show to be numbers or dates with some invalid cells.
_PROVISIONAL_TEXT = Spelling("text", is_provisional=True)
_PROVISIONAL_CODES = Spelling("text", whole=True, is_provisional=True)


class Ambiguous(BetahatError):
    """More rows may settle it."""


def decimal_evidence(present: pl.Series) -> set[str]:
    """The decimal marks that some cell can only be read with."""
    point, comma = (Spelling("number", mark).parsed(present) for mark in ".,")
    return {
        mark
        for mark, own, other in ((".", point, comma), (",", comma, point))
        if (own.is_not_null() & other.is_null()).any()
    }


def _compare_readings(present: Cells, first: Spelling, second: Spelling) -> tuple[int, str | None]:
    """How many more cells `second` reads than `first`, and a cell that they read differently."""
    surplus, example = 0, None
    for batch in present.get_batches():
        first_values, second_values = first.parsed(batch), second.parsed(batch)
        surplus += second_values.count() - first_values.count()
        example = example or next(iter(batch.filter(first_values != second_values)), None)
    return surplus, example


def _infer_number(present: Cells, options: ReadOptions, usual: UsualMark) -> _Inferred:
    units = present.map(lambda batch: batch.str.extract(_UNIT))
    unit = ""
    if 2 * units.count() > present.count():
        unit = max("$%£¥€", key=lambda symbol: units.count_matches(f"[{symbol}]"))
    decimal: str | None = options.decimal
    doubt = None
    if decimal is None:
        surplus, example = _compare_readings(present, *(Spelling("number", m, unit) for m in ".,"))
        decimal = "," if surplus > 0 else "." if surplus or not example else usual("," in example)
        if decimal is None:
            decimal = "."
            doubt = (
                f"{example!r} may have a decimal mark or a thousands separator. Read the file "
                "with decimal='.' or decimal=','."
            )
    whole = not present.has_match(Spelling("number", decimal).fraction_pattern)
    grouped = whole and present.has_match(r"\d[.,]\d{3}")
    return Spelling("number", decimal, unit, whole=whole, grouped=grouped), doubt


def _apply_given_format(cells: Cells, options: ReadOptions) -> Spelling | None:
    if not (form := options.dates) or "%" not in form:
        return None
    spelling = Spelling("date", formats=(form,), whole="%H" not in form and "%I" not in form)
    first = cells.map(lambda batch: without_gaps(batch, options)).head(50)
    try:
        moments = spelling.parsed(first)
        # Bare digits must have every digit of the format, or a price of 123411 would be a date.
        exact = ~first.str.contains(r"^\d+$")
        if not exact.all():
            exact |= moments.dt.to_string(form) == first
    except pl.exceptions.PolarsError:
        raise BetahatError(f"dates={form!r} is not a date format, such as '%Y%m%d'.") from None
    return spelling if 2 * moments.filter(exact).count() > len(first) else None


def _find_year_first_reading(present: Cells) -> str | None:
    """A message, if every cell has three two-digit parts and is plausible with the year first."""
    example = present.head(1)[0]
    if present.count_matches(r"^\d\d[/.]\d\d[/.]\d\d\b") < present.count():
        return None
    form = example[2].join(["%y", "%m", "%d"])
    year_first = Spelling("date", formats=(form,), infers_century=True)
    if present.map(lambda batch: year_first.parsed(batch.str.head(8))).count() < present.count():
        return None
    # A day of the month that is taken for a year often lies in the future.
    year = date.today().year % 100

    def has_future_year(start: int, min_year: int) -> bool:
        years = "|".join(f"{each:02}" for each in range(min_year, 70))
        return present.has_match(rf"^.{{{start}}}({years})")

    if has_future_year(0, year + 2) and not has_future_year(6, year + 1):
        return None
    form += next((time for time in (*_TIMES, *_ZONED) if _is_readable(example, form + time)), "")
    orders = "dates='dmy' or dates='mdy'" if example[2] == "/" else "dates='dmy'"
    return (
        f"the date {example!r} may have the year first or last. Read the file with "
        f"dates={form!r} if it is first, or else with {orders}."
    )


def _is_readable(cell: str, form: str) -> bool:
    return pl.Series([cell]).str.to_datetime(form, strict=False).count() == 1


def _infer_date(present: Cells, options: ReadOptions) -> _Inferred | None:
    first = present.head(50)
    if 2 * first.str.contains(_ANY_DATE).sum() <= len(first):
        return None
    orders = max(_DATES, key=lambda entry: first.str.contains(entry[0]).sum())[1]
    timed = present.map(lambda batch: batch.str.replace(r"[ T]00:00(:00)?$", "")).has_match(":")
    readings = [
        Spelling(
            "date",
            formats=tuple(form + time for form in forms for time in (*_TIMES, *_ZONED)),
            whole=not timed,
            infers_century="%y" in forms[0],
        )
        for order, forms in orders.items()
        if not order or options.dates not in orders or order == options.dates
    ]
    if options.dates not in ("dmy", "mdy") and (doubt := _find_year_first_reading(present)):
        return readings[0], doubt
    if len(readings) == 1:
        return readings[0], None
    surplus, example = _compare_readings(present, *readings)
    if surplus:
        return readings[surplus > 0], None
    if example:
        return readings[0], (
            f"the date {example!r} may have the day or the month first. Read the file with "
            "dates='dmy' or dates='mdy'."
        )
    return replace(readings[0], is_provisional=True), None


def _infer_plain_number(cells: Cells, options: ReadOptions, usual: UsualMark) -> Spelling | None:
    """The spelling of numbers that a CSV parser reads unaided, if all the cells are such."""
    whole, has_value = True, False
    for batch in cells.get_batches():
        numbers = batch.cast(pl.Float64, strict=False)
        if options.decimal == "," or numbers.count() < batch.count():
            return None
        value_count = numbers.fill_nan(None).count()
        has_value |= value_count > 0
        whole = whole and batch.cast(pl.Int64, strict=False).count() == value_count
    if not options.decimal and cells.has_match(_MAYBE_THOUSANDS) and usual(False) != ".":
        return None
    return Spelling("number", whole=whole, plain=True) if has_value else None


def _are_long_identifiers(present: Cells, is_label: bool) -> bool:
    """Whether the cells are integers beyond int64, which would run together as floats."""
    if present.map(lambda batch: batch.cast(pl.Int64, strict=False)).count() == present.count():
        return False
    return is_label or 2 * present.count_matches(r"\d{16}") > present.count()


def _are_mistakes(words: Cells, values: Cells) -> bool:
    """A few words among many numbers are, and so is one word that is used often for a gap."""
    word_count, value_count = words.count(), values.count()
    rare = value_count > 2 * word_count and word_count <= max(2, value_count // 10)
    return rare or (words.count_distinct(4) <= 3 and values.count_distinct(21) > 20)


def infer_spelling(
    name: str, cells: Cells, expected: str | None, options: ReadOptions, usual: UsualMark
) -> Spelling | None:
    """None if there is no value to judge by. `expected` is what a model needs the column to be."""
    if expected == "text" or name in options.text:
        return TEXT
    if expected != "number" and (dates := _apply_given_format(cells, options)):
        return dates
    is_label = expected in ("label", "kept")
    may_be_codes = expected != "number" and cells.has_match(rf"{_LEADING_ZERO}|^\s*-?\d{{19,}}\s*$")
    if not may_be_codes and (plain := _infer_plain_number(cells, options, usual)):
        return plain
    present = cells.map(lambda batch: without_gaps(batch, options).drop_nulls())
    if not len(first := present.head(_LEADING_CELLS)):
        return None
    if present.count_matches("(?i)^(true|false)$") == present.count():
        return Spelling("truth")
    if may_be_codes and present.count_matches(r"^-?\d+$") == present.count():
        # Codes such as 007 keep their zeros.
        is_padded = present.has_match(_LEADING_ZERO) and (is_label or not present.has_match("^-"))
        if is_padded or _are_long_identifiers(present, is_label):
            return _PROVISIONAL_CODES
    if not first.str.contains(r"\d").any() and expected != "number":
        return TEXT if len(first) == _LEADING_CELLS else _PROVISIONAL_TEXT
    spelling, doubt = _infer_date(present, options) or _infer_number(present, options, usual)
    words = present.filter(lambda batch: spelling.parsed(batch).is_null())
    if words.count():
        if is_label:
            return TEXT
        short_years = words.filter(lambda batch: batch.str.contains(_TWO_DIGIT_YEAR)).head(1)
        if spelling.kind == "date" and len(short_years):
            doubt = (
                f"{short_years[0]!r} is not a date with a certain century. Write every year with "
                "four digits, or read the column with text=."
            )
        elif expected not in ("number", "date"):
            if not _are_mistakes(words, present.map(spelling.parsed)):
                return _PROVISIONAL_TEXT
    if doubt:
        raise Ambiguous(f"In column {name!r}, {doubt}")
    return spelling


def preserve_distinct_text(spelling: Spelling, cells: Cells, options: ReadOptions) -> Spelling:
    """Text, if `spelling` would give one number to two cells stored as text, like 1.1 and 1.10."""
    if spelling.kind != "number":
        return spelling
    # A cell stored as an integer has no prefix, so beside numeric cells it is presumed to be one.
    has_numeric_cells = spelling.grouped or cells.has_match(TYPED_NUMBER)
    numeric_pattern = rf"^{TYPED_NUMBER}" + r"|^-?(0|[1-9]\d*)$" * has_numeric_cells
    readings = []
    for batch in cells.get_batches():
        text = without_gaps(batch.unique(), options).drop_nulls()
        text = text.filter(~text.str.contains(numeric_pattern))
        # As floats, distinct long integers would seem to collide.
        integers = text.cast(pl.Int64, strict=False) if spelling.whole else text.clear(len(text))
        values = spelling.parsed(text)
        remainders = (integers.cast(pl.Int64) % 4096 * (values.abs() > 2.0**53)).fill_null(0)
        readings.append(pl.DataFrame({"text": text.hash(), "value": values, "low": remainders}))
    distinct = pl.concat(readings).drop_nulls().unique("text")
    if distinct.select("value", "low").is_duplicated().any():
        return TEXT
    return replace(spelling, is_provisional=True)


def _may_be_values(cells: pl.Series, options: ReadOptions) -> bool:
    """Whether any of the cells reads as a number or a date."""
    present = without_gaps(cells.filter(cells.str.contains(rf"^\W*\d|{_ANY_DATE}")), options)
    digits = present.str.replace(_UNIT, "").str.strip_chars()
    return len(present) > 0 and (
        present.str.contains(_ANY_DATE).any()
        or any(Spelling("number", mark).parsed(digits).count() for mark in ".,")
    )


def read_if_consistent(
    spelling: Spelling, cells: pl.Series, options: ReadOptions, continental: bool
) -> pl.Series | None:
    """Read a batch with the `spelling` of a sample; None if the batch could change it."""
    cells = cells.alias("cell")
    if spelling.is_provisional:
        if spelling.kind != "text":
            return None
        distinct = cells.unique()
        if spelling.whole:
            if not without_gaps(distinct, options).str.contains(r"^\d+$").all():
                return None
        elif _may_be_values(distinct, options):
            return None
    values = spelling.convert(cells, options)
    if isinstance(values, int):
        return None
    if spelling.kind != "number" or not spelling.whole:
        return values
    # Integers may turn out to be codes, and a first decimal mark may be a thousands separator.
    marks = "" if spelling.grouped else "|[.,]" if continental else "|,"
    overflows = values.dtype.is_float() and (values.abs() >= 2.0**63).any()
    return None if overflows or cells.str.contains(_LEADING_ZERO + marks).any() else values
