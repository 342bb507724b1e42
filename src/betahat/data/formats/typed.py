"""A Polars lazy frame as a table."""

from collections.abc import Iterator, Mapping

import polars as pl

from betahat.data.formats.table import Table, batches_of


def exactly(names: list[str]) -> list[pl.Expr]:
    """Columns by name, where Polars would take a name like ^a$ or * for a pattern."""
    return [
        pl.col(name)
        if name != "*" and not name.startswith("^")
        else pl.col(f"^{pl.escape_regex(name)}$")
        for name in names
    ]


class LazyTable(Table):
    untyped = False

    def __init__(self, lazy: pl.LazyFrame, is_small: bool = False) -> None:
        self.lazy, self.is_small, self.names = lazy, is_small, lazy.collect_schema().names()

    def select_columns(self, names: list[str]) -> pl.LazyFrame:
        return self.lazy.select(exactly(names))

    def head(self, names: list[str], rows: int) -> pl.DataFrame:
        return self.select_columns(names).head(rows).collect()

    def frames(
        self, names: list[str], rows: int, plain: Mapping[str, pl.DataType]
    ) -> Iterator[pl.DataFrame]:
        chosen = self.select_columns(names)
        return iter([chosen.collect()]) if self.is_small else batches_of(chosen, rows)
