"""Parquet, with what its writers' metadata says about indexes, categoricals and timestamps."""

import base64
import glob
import re
from pathlib import Path

import polars as pl
lazy import pyarrow.parquet as pq  # type: ignore[import-untyped]

from betahat.core.files import create_temporary_directory
from betahat.data.formats import table
from betahat.data.formats.table import ReadOptions
from betahat.data.formats.typed import LazyTable, exactly
from betahat.data.pandas_metadata import parse_pandas_metadata
lazy from betahat.data.formats.duck import connect_duckdb

# In an Arrow schema, a time zone such as +05:30 after its length. Polars panics on it.
_FRACTIONAL_OFFSET = re.compile(rb"\x06\0\0\0[-+]\d\d:(?!00)\d\d\0")


class Parquet(LazyTable):
    rereads_cheaply = True

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self._path = path
        metadata = pl.read_parquet_metadata(path)
        arrow_schema = base64.b64decode(metadata.get("ARROW:schema", ""))
        readable = self._copy_in_utc() if _FRACTIONAL_OFFSET.search(arrow_schema) else path
        lazy = pl.scan_parquet(readable, glob=False, hive_partitioning=False)
        schema = lazy.collect_schema()
        if not arrow_schema and pl.Datetime("ns") in schema.dtypes():
            # In nanoseconds, Polars clips an INT96 timestamp that is not within 1677 to 2262.
            schema.update(dict.fromkeys(self._find_int96(schema), pl.Datetime("us")))
            lazy = pl.scan_parquet(readable, glob=False, hive_partitioning=False, schema=schema)
        super().__init__(lazy)
        self.size = lazy.select(pl.len()).collect().item()
        self.is_small = self.size * len(self.names) < table.SMALL_BYTES // 8
        self.unlisted, categoricals = parse_pandas_metadata(metadata.get("pandas"))
        if pl.Categorical in schema.dtypes() and "pandas" not in metadata:
            # R's factors have an order even where they are not `ordered`.
            categoricals = frozenset(
                field.name
                for field in pq.read_schema(path)
                if schema.get(field.name) == pl.Categorical
                and (getattr(field.type, "ordered", False) or "r" in metadata)
            )
        self._categoricals = {name: schema[name] for name in categoricals if name in schema}
        self._levels: dict[str, list[str]] = {}

    def _copy_in_utc(self) -> Path:
        """Parquet stores instants in UTC. Only the Arrow schema, dropped here, has the zone."""
        copy = create_temporary_directory(self) / "utc.parquet"
        with connect_duckdb() as connection:
            connection.read_parquet(
                glob.escape(str(self._path)), hive_partitioning=False
            ).write_parquet(str(copy))
        return copy

    def _find_int96(self, schema: pl.Schema) -> list[str]:
        query = "SELECT name FROM parquet_schema($1) WHERE type = 'INT96'"
        with connect_duckdb() as connection:
            found = connection.execute(query, [glob.escape(str(self._path))]).fetchall()
        return [name for (name,) in found if schema.get(name) == pl.Datetime("ns")]

    def _read_levels(self, name: str) -> list[str]:
        """A text categorical's order is that of its dictionary pages. Parquet keeps no other."""
        if self._categoricals[name] in (pl.Categorical, pl.String):
            with pq.ParquetFile(self._path, read_dictionary=[name]) as file:
                groups = (file.read_row_group(i, [name]) for i in range(file.num_row_groups))
                chunks = (chunk for group in groups for chunk in group.column(0).chunks)
                return list(dict.fromkeys(v for c in chunks for v in c.dictionary.to_pylist()))
        distinct = self.lazy.select(exactly([name])).unique().collect().to_series()
        return distinct.drop_nulls().sort().cast(pl.String).to_list()

    def select_columns(self, names: list[str]) -> pl.LazyFrame:
        columns = exactly(names)
        for index, name in enumerate(names):
            dtype = self._categoricals.get(name)
            if dtype is not None and (dtype.is_numeric() or dtype in (pl.Categorical, pl.String)):
                if name not in self._levels:
                    self._levels[name] = self._read_levels(name)
                columns[index] = columns[index].cast(pl.String).cast(pl.Enum(self._levels[name]))
        return self.lazy.select(columns)
