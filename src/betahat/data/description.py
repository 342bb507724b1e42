"""How a file was understood, column by column, in one pass."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import polars as pl

from betahat.core.errors import BetahatError
from betahat.data.source import retry_on_type_change
from betahat.data.streams import TableSource

_MOST_LEVELS = 100_000


@dataclass
class _Seen:
    kind: str = "unreadable"
    missing: int = 0
    ends: list[Any] = field(default_factory=list)
    levels: dict[str, None] = field(default_factory=dict)
    declared: bool = False

    def add(self, column: pl.Series) -> None:
        kind = column.dtype
        column = column.fill_nan(None) if kind.is_float() else column
        self.missing += column.null_count()
        if kind.is_numeric() or kind.is_temporal():
            self.kind = (
                "number"
                if kind.is_numeric()
                else "datetime"
                if kind == pl.Datetime
                else str(kind.base_type()).lower()
            )
            ends = [end for end in (*self.ends, column.min(), column.max()) if end is not None]
            self.ends = [min(ends), max(ends)] if ends else []
        elif kind in (pl.String, pl.Categorical, pl.Enum, pl.Boolean):
            self.kind, self.declared = "boolean" if kind == pl.Boolean else "text", kind == pl.Enum
            levels = (
                kind.categories
                if isinstance(kind, pl.Enum)
                else column.drop_nulls().unique().cast(pl.String)
            )
            if len(self.levels) <= _MOST_LEVELS:
                self.levels |= dict.fromkeys(levels)
        else:
            self.kind = str(kind)

    def values(self) -> str:
        if not self.levels:
            return " to ".join(
                f"{end:.10g}" if isinstance(end, float) else str(end) for end in self.ends
            )
        count = (
            f"{len(self.levels):,}"
            if len(self.levels) <= _MOST_LEVELS
            else f"over {_MOST_LEVELS:,}"
        )
        levels = list(self.levels) if self.declared else sorted(self.levels)
        shown = max([1, *(n for n in range(1, 9) if len(", ".join(levels[:n])) <= 26)])
        return f"{count} levels: {', '.join(levels[:shown])}{', ...' * (len(levels) > shown)}"


def _survey(source: TableSource, names: list[str]) -> tuple[dict[str, _Seen], int]:
    source.require(names)
    seen, rows = {name: _Seen() for name in names}, 0
    for frame in source.narrowed(names, dict.fromkeys(names, "whole")).frames():
        rows += frame.height
        for column in frame:
            seen[column.name].add(column)
    return seen, rows


def describe_columns(source: TableSource) -> tuple[pl.DataFrame, int, list[str]]:
    """A row for each column, the number of rows, and why any columns cannot be read."""
    names, problems = list(dict.fromkeys(source.names)), []
    try:
        seen, rows = retry_on_type_change(partial(_survey, source, names))
    except BetahatError:
        seen, rows = {name: _Seen() for name in names}, 0
        for name in names:
            try:
                own, rows = retry_on_type_change(partial(_survey, source, [name]))
                seen |= own
            except BetahatError as error:
                problems.append(str(error))
        if len(problems) == len(names):
            raise
    columns = {
        "column": names,
        "type": [own.kind for own in seen.values()],
        "missing": [own.missing for own in seen.values()],
        "values": [own.values() for own in seen.values()],
    }
    return pl.DataFrame(columns), rows, list(dict.fromkeys(problems))
