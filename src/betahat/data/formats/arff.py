"""Weka's ARFF: dense and sparse rows, quoting, dates, row weights and declared levels."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import polars as pl

from betahat.core.errors import BetahatError
from betahat.data.formats import table
from betahat.data.formats.table import ReadOptions, Table
from betahat.data.formats.text import is_compressed, open_text
from betahat.data.spellings import reject_short_years

_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+"|%.*|[{}'"]|[^\s,{}%]+""")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_JAVA_FIELDS = {
    "yyyy": "%Y",
    "yy": "%y",
    "MMMM": "%B",
    "MMM": "%b",
    "MM": "%m",
    "M": "%m",
    "dd": "%d",
    "d": "%d",
}
_JAVA_FIELDS |= {
    "HH": "%H",
    "H": "%H",
    "hh": "%I",
    "h": "%I",
    "mm": "%M",
    "ss": "%S",
    "SSS": "%3f",
    "a": "%p",
}
_JAVA_FIELDS |= {"Z": "%z", "X": "%#z", "XXX": "%:z", "EEE": "%a", "EEEE": "%A"}


def _tokens(line: str, number: int) -> list[str]:
    tokens = []
    for match in _TOKEN.finditer(line):
        if match[0] in ("'", '"'):
            raise BetahatError(f"line {number} has a quote that is never closed")
        if match[0][0] != "%":
            tokens.append(match[0])
    return tokens


def _text(token: str) -> str:
    if token[0] not in "'\"":
        return token
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), token[1:-1])


def _date_format(java: str) -> str:
    def field(match: re.Match[str]) -> str:
        if match[0][0] == "'":
            return match[0][1:-1].replace("%", "%%")
        if match[0] != "%" and match[0] not in _JAVA_FIELDS:
            raise BetahatError(
                f"the date format {java!r} uses {match[0]!r}, which is not supported"
            )
        return _JAVA_FIELDS.get(match[0], "%%")

    return re.sub(r"'[^']*'|([A-Za-z])\1*|%", field, java)


@dataclass(frozen=True)
class _Attribute:
    name: str
    kind: str
    levels: tuple[str, ...] = ()
    date_format: str = ""

    @classmethod
    def declared(cls, tokens: list[str], number: int) -> _Attribute:
        name, kind = (_text(tokens[1]), tokens[2].lower()) if len(tokens) > 2 else ("", "")
        kind = kind if name else ""
        if kind == "{" and tokens[-1] == "}":
            return cls(name, "nominal", tuple(dict.fromkeys(map(_text, tokens[3:-1]))))
        if kind == "date":
            return cls(
                name,
                kind,
                (),
                _date_format(_text(tokens[3]) if tokens[3:] else "yyyy-MM-dd'T'HH:mm:ss"),
            )
        if kind not in ("numeric", "real", "integer", "string"):
            raise BetahatError(
                f"line {number} must declare a name and one of numeric, string, date or {{levels}}"
            )
        return cls(name, "string" if kind == "string" else "numeric")

    def column(self, tokens: list[str | None], lines: list[int]) -> pl.Series:
        """None stands for a value that a sparse row leaves out: zero, or the first level."""
        zero = {"numeric": "0", "string": "", "nominal": next(iter(self.levels), None)}.get(
            self.kind
        )
        texts = pl.Series(
            self.name,
            [zero if t is None else None if t == "?" else _text(t) for t in tokens],
            pl.String,
        )
        if self.kind == "date":
            timed = re.search("%[HI]", self.date_format)
            column = texts.str.strptime(
                pl.Datetime if timed else pl.Date, self.date_format, strict=False
            )
            column = reject_short_years(column, texts).alias(self.name)
            column = column.scatter([i for i, token in enumerate(tokens) if token is None], 0)
        else:
            column = texts.cast(
                {"numeric": pl.Float64, "string": pl.String}.get(self.kind) or pl.Enum(self.levels),
                strict=False,
            )
        if len(wrong := (column.is_null() & texts.is_not_null()).arg_true()):
            wanted = {
                "numeric": "a number",
                "date": "a date in its format",
                "nominal": "one of its declared levels",
            }[self.kind]
            raise BetahatError(
                f"on line {lines[wrong[0]]}, {self.name!r} is {texts[wrong[0]]!r}, "
                f"which is not {wanted}"
            )
        return column


class Arff(Table):
    untyped = False

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self._path, self._options = path, options
        self.is_small = path.stat().st_size < table.SMALL_BYTES and not is_compressed(path)
        self._attributes: list[_Attribute] = []
        weighted, self._start = False, 0
        with open_text(path, options) as file:
            for number, line in enumerate(file, 1):
                if self._start:
                    weighted = weighted or (
                        "{" in line.lstrip()[1:] and "{" in _tokens(line, number)[1:]
                    )
                elif tokens := _tokens(line, number):
                    keyword = tokens[0].lower()
                    if keyword == "@attribute":
                        self._attributes.append(_Attribute.declared(tokens, number))
                    elif keyword == "@data" and self._attributes:
                        self._start = number
                    elif keyword != "@relation":
                        raise BetahatError(
                            f"line {number} should be @relation, @attribute or @data"
                        )
        if not self._start:
            raise BetahatError("it has no @data line")
        self.names = [attribute.name for attribute in self._attributes]
        if weighted:
            self.weights = "row_weight" + "_" * ("row_weight" in self.names)
            self.unlisted = frozenset([self.weights])
            self.names.append(self.weights)

    def _row(self, tokens: list[str], number: int) -> Mapping[int, str]:
        """The row's tokens by column, with its weight after the last."""
        count, weight = len(self._attributes), "1"
        if len(tokens) > 3 and tokens[-3] == "{" and tokens[-1] == "}":
            tokens, weight = tokens[:-3], tokens[-2]
        if tokens[0] != "{":
            if len(tokens) != count:
                raise BetahatError(
                    f"line {number} has {len(tokens)} values, and {count} are declared"
                )
            return dict(enumerate([*tokens, weight]))
        places = tokens[1:-1:2]
        if (
            tokens[-1] != "}"
            or len(tokens) % 2
            or not all(
                p.isascii() and p.isdigit() and len(p) < 10 and int(p) < count for p in places
            )
        ):
            raise BetahatError(
                f"line {number} must be pairs of a column number under {count} and a value, "
                "in braces"
            )
        return dict(zip(map(int, places), tokens[2:-1:2], strict=True)) | {count: weight}

    def frames(
        self, names: list[str], rows: int, plain: Mapping[str, pl.DataType]
    ) -> Iterator[pl.DataFrame]:
        attributes = [*self._attributes, _Attribute(self.weights or "", "numeric")]
        places = {name: place for place, name in enumerate(self.names)}
        rows = min(rows, 1 + (1 << 20) // len(attributes))
        with open_text(self._path, self._options) as file:
            lines = islice(enumerate(file, 1), self._start, None)
            parsed = (
                (number, self._row(tokens, number))
                for number, line in lines
                if (tokens := _tokens(line, number))
            )
            while True:
                chunk = list(islice(parsed, rows))
                numbers = [number for number, _ in chunk]
                yield pl.DataFrame(
                    [
                        attributes[places[n]].column(
                            [row.get(places[n]) for _, row in chunk], numbers
                        )
                        for n in names
                    ]
                )
                if len(chunk) < rows:
                    return
