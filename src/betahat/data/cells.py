"""A column's text cells, in memory or in batches, with the aggregates that type inference needs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import polars as pl


@dataclass(frozen=True)
class Cells:
    """Each aggregate is a pass over `get_batches()`, and ignores nulls."""

    get_batches: Callable[[], Iterable[pl.Series]]
    is_in_memory: bool = False

    @classmethod
    def from_series(cls, series: pl.Series) -> Cells:
        # Polars takes a name such as ^a$ for a pattern.
        batches = [series.alias("cell")]
        return cls(lambda: batches, is_in_memory=True)

    def map(self, function: Callable[[pl.Series], pl.Series]) -> Cells:
        if self.is_in_memory:
            return Cells.from_series(function(*self.get_batches()))
        return Cells(lambda: map(function, self.get_batches()))

    def filter(self, predicate: Callable[[pl.Series], pl.Series]) -> Cells:
        return self.map(lambda batch: batch.filter(predicate(batch)))

    def count(self) -> int:
        return sum(batch.count() for batch in self.get_batches())

    def count_matches(self, pattern: str) -> int:
        return sum(int(batch.str.contains(pattern).sum()) for batch in self.get_batches())

    def has_match(self, pattern: str) -> bool:
        return any(batch.str.contains(pattern).any() for batch in self.get_batches())

    def count_distinct(self, limit: int) -> int:
        """The number of distinct values, or `limit` if there are more."""
        distinct: set[object] = set()
        for batch in self.get_batches():
            distinct.update(batch.drop_nulls().unique().head(limit))
            if len(distinct) >= limit:
                return limit
        return len(distinct)

    def head(self, count: int) -> pl.Series:
        first = pl.Series("cell", [], pl.String)
        for batch in self.get_batches():
            if len(first.append(batch.drop_nulls().head(count - len(first)))) == count:
                break
        return first
