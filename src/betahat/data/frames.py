"""Columns of NumPy, pandas, Polars and Arrow, read in place where their layout allows.

Nothing here may use Polars' thread pool, which is dead in a forked process.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
lazy import pandas as pd
lazy import polars as pl
lazy from scipy import sparse

from betahat.core.arrays import Ints
from betahat.core.errors import BetahatError
from betahat.data.columns import (
    TRUTH,
    Batch,
    Column,
    Labels,
    compacted,
    from_distinct,
    from_objects,
    is_sparse,
    level_names,
    text_levels,
)
from betahat.data.pandas_metadata import parse_pandas_metadata
from betahat.data.source import MemorySource, require_same_length

Reader = Callable[[slice], Column]
# Polars has less overhead for each row, and Python for each call.
_FEW_ROWS = 2000


def library_of(thing: object) -> str:
    """The frame library that an object comes from, found without importing any."""
    roots = [kind.__module__.partition(".")[0] for kind in type(thing).__mro__]
    return next((root for root in roots if root in ("pandas", "polars", "pyarrow", "dask")), "")


def _unusable(name: str, kind: object) -> BetahatError:
    return BetahatError(
        f"Column {name!r} has type {kind}, which a model cannot use. Convert it to numbers, text "
        "or dates, or leave it out."
    )


def _fill_masked(values: Any) -> Any:
    """The plain array, with the missing value of its type in each masked entry."""
    kind = values.dtype.kind
    if not np.ma.is_masked(values) or kind in "cV":
        return values.data
    if kind in "fmM":
        return values.filled(np.array("nan" if kind == "f" else "NaT", values.dtype))
    if kind in "iub" and (values.ndim > 1 or (kind != "b" and not (abs(values) > 2**53).any())):
        return values.astype(float).filled(np.nan)
    return np.array((values.astype(str) if kind == "S" else values).tolist(), object)


def _numpy_reader(name: str, values: Any) -> Reader:
    if isinstance(values, np.ma.MaskedArray):
        values = _fill_masked(values)
    if not isinstance(values, np.ndarray):
        listed, values = values, np.asarray(values, object if _is_ragged(values) else None)
        # NumPy turns numbers among text into text, and long integers beside NaN into floats.
        if values.dtype.kind in "US" or (
            values.dtype.kind == "f" and values.ndim == 1 and (np.abs(values) >= 2**53).any()
        ):
            values = np.asarray(listed, object)
    values = np.asarray(values)
    if values.ndim == 2 and values.dtype.kind in "fiub":
        return values.__getitem__
    if values.ndim != 1 or values.dtype.kind in "cV":
        raise _unusable(name, f"{values.dtype} with shape {values.shape}")
    if values.dtype.kind in "fiubmM":
        return values.__getitem__
    values = values.astype(str) if values.dtype.kind == "S" else values
    return lambda part: from_objects(name, values[part].tolist())


def _is_ragged(values: Any) -> bool:
    return len({len(value) if isinstance(value, list | tuple) else -1 for value in values}) > 1


def _declared(codes: Any, categories: list[Any]) -> Labels:
    levels = np.array(categories)
    if levels.dtype.kind not in "fiub":
        levels = text_levels([str(category) for category in categories])
    return Labels(codes, levels, declared=True)


def _pandas_reader(name: str, series: Any) -> Reader:
    kind = series.dtype
    if isinstance(kind, np.dtype) and kind.kind != "O":
        return _numpy_reader(name, series.to_numpy())
    if isinstance(kind, pd.CategoricalDtype):
        return _declared(series.array.codes, kind.categories.tolist()).__getitem__
    if isinstance(kind, pd.PeriodDtype):
        return _pandas_reader(name, series.dt.to_timestamp())
    if isinstance(kind, pd.DatetimeTZDtype):
        return _pandas_reader(name, series.dt.tz_convert(None))
    if isinstance(kind, pd.ArrowDtype):
        return _arrow_reader(name, series.array.__arrow_array__())
    values = series.array

    def read(part: slice) -> Column:
        chosen = values[part]
        if kind.kind == "f" or (kind.kind in "iu" and not (abs(chosen) > 2**53).any()):
            return chosen.to_numpy(np.float64, na_value=np.nan)
        if len(chosen) <= _FEW_ROWS // 4:
            return from_objects(name, np.asarray(chosen, object).tolist())
        try:
            codes, distinct = chosen.factorize()
        except TypeError:
            raise _unusable(name, "list") from None
        return from_distinct(name, codes, distinct.tolist())

    return read


def _codes(series: Any) -> Ints:
    codes = series.cast(pl.Int32).to_numpy()
    return np.nan_to_num(codes, nan=-1).astype(np.int32) if series.null_count() else codes


def _polars_column(name: str, series: Any) -> Column:
    kind = series.dtype
    is_wide = kind in (pl.Int128, pl.UInt128) or kind.is_decimal()
    if is_wide or (kind.is_integer() and series.null_count()):
        if max(series.max() or 0, -(series.min() or 0)) > 2**53:
            return from_objects(name, series.to_list())
    if is_wide or kind == pl.Null:
        series = series.cast(pl.Float64)
    if series.dtype.is_numeric() or kind in (pl.Date, pl.Datetime, pl.Duration):
        return series.to_numpy()
    if kind == pl.Boolean:
        return Labels(_codes(series), TRUTH) if series.null_count() else series.to_numpy()
    if kind == pl.Array and kind.inner.is_numeric():
        return series.to_numpy()
    if kind not in (pl.String, pl.Categorical, pl.Enum):
        raise _unusable(name, kind)
    if kind != pl.Enum and len(series) <= _FEW_ROWS:
        column = from_objects(name, series.to_list())
        return (
            column
            if isinstance(column, Labels)
            else Labels(np.full(len(series), -1), text_levels([]))
        )
    if kind == pl.String:
        series = series.cast(pl.Categorical(pl.Categories.random()))
    codes = _codes(series.to_physical())
    if kind == pl.Enum:
        return Labels(codes, kind.categories.to_numpy(), declared=True)
    # Categories may be shared with other columns.
    categories = series.dtype.categories.to_series()
    if kind == pl.String:
        return Labels(codes, categories.to_numpy())
    used, codes = compacted(codes, len(categories))
    return Labels(codes, categories.gather(used).to_numpy())


def _polars_reader(name: str, series: Any) -> Reader:
    if (kind := series.dtype).is_float() and not series.null_count() and series.n_chunks() == 1:
        return series.to_numpy().__getitem__
    if kind.is_numeric() and not series.null_count() and series.n_chunks() == 1:
        return _polars_column(name, series).__getitem__

    def read(part: slice) -> Column:
        chosen = series.slice(part.start, part.stop - part.start)
        return _polars_column(name, chosen.gather_every(part.step) if part.step else chosen)

    return read


def _arrow_reader(name: str, values: Any, is_declared: bool = False) -> Reader:
    """`is_declared` marks a dictionary whose order is the user's, although it is not `ordered`."""
    kind = values.type
    if getattr(kind, "tz", None):  # The values are in UTC, and Polars refuses some zones.
        values = values.cast(f"timestamp[{kind.unit}]")
    if not hasattr(kind, "index_type"):
        return _polars_reader(name, pl.Series(values))
    whole = values.combine_chunks() if hasattr(values, "chunks") else values
    codes = whole.indices.cast("int32").fill_null(-1).to_numpy()
    levels = whole.dictionary.to_pylist()
    if None in levels or len(set(levels)) < len(levels):
        return _arrow_reader(name, whole.dictionary_decode().dictionary_encode())
    return replace(_declared(codes, levels), declared=is_declared or kind.ordered).__getitem__


def _reader(name: str, values: Any) -> Reader:
    if is_sparse(values):
        return sparse.csr_array(values, dtype=np.float64).__getitem__
    library = library_of(values)
    if library and len(getattr(values, "shape", ())) == 2:
        return _numpy_reader(name, np.asarray(values))
    if library == "pandas":
        return _pandas_reader(name, values if isinstance(values, pd.Series) else pd.Series(values))
    if library in ("polars", "pyarrow"):
        return (_polars_reader if library == "polars" else _arrow_reader)(name, values)
    return _numpy_reader(name, values)


def _length(name: str, values: Any) -> int:
    if isinstance(values, str | bytes | Mapping | set) or getattr(values, "shape", None) == ():
        values = None
    if not hasattr(values, "__len__"):
        raise BetahatError(f"Column {name!r} must be a list or array with one value per row.")
    return int(values.shape[0]) if is_sparse(values) else len(values)


def _align_indexes(columns: dict[str, Any]) -> dict[str, Any]:
    """Put pandas objects in the row order of the first, or refuse them if that is ambiguous."""
    indexed = [name for name, values in columns.items() if hasattr(values, "iloc")]
    aligned = dict(columns)
    for name in indexed[1:]:
        expected, index = columns[indexed[0]].index, columns[name].index
        if index.equals(expected):
            continue
        is_permutation = (
            index.is_unique
            and expected.is_unique
            and index.nlevels == expected.nlevels
            and index.isin(expected).all()
        )
        # A column without an index could be in either order.
        if not is_permutation or len(indexed) < len(columns):
            raise BetahatError(
                f"Columns {indexed[0]!r} and {name!r} have different pandas indexes. Join them "
                "with pandas.concat(axis=1), or pair them by position with .to_numpy()."
            )
        aligned[name] = columns[name].reindex(expected)
    return aligned


def from_mapping(data: Mapping[Any, Any]) -> MemorySource:
    columns = {str(name): values for name, values in data.items()}
    size = require_same_length({name: _length(name, values) for name, values in columns.items()})
    columns = _align_indexes(columns)
    return MemorySource(
        [str(name) for name in data], size, lambda name: _reader(name, columns[name])
    )


def from_pandas(frame: Any, start: int = 0) -> MemorySource:
    labels = frame.columns.tolist()
    by_name = {str(label): label for label in labels}
    names = [str(label) for label in labels]
    return MemorySource(
        names,
        len(frame),
        lambda name: _pandas_reader(name, frame[by_name[name]]),
        range(start, start + len(frame)),
    )


def from_polars(frame: Any, keep_frame: bool = False) -> MemorySource:
    frame = frame.clone()
    source = MemorySource(
        frame.columns, frame.height, lambda name: _polars_reader(name, frame.get_column(name))
    )
    source.frame = frame if keep_frame else None
    return source


def polars_batch(frame: Any, start: int) -> Batch:
    columns = {series.name: _polars_column(series.name, series) for series in frame}
    return Batch(columns, range(start, start + frame.height), frame)


def from_arrow(table: Any) -> MemorySource:
    indexes, categoricals = parse_pandas_metadata((table.schema.metadata or {}).get(b"pandas"))
    source = MemorySource(
        table.column_names,
        table.num_rows,
        lambda name: _arrow_reader(name, table.column(name), name in categoricals),
    )
    source.unlisted |= indexes
    return source


def to_series(name: str, column: Column) -> Any:
    """A column as a Polars series."""
    if is_sparse(column):
        raise BetahatError(f"The sparse matrix {name!r} cannot be a column of a table.")
    if not isinstance(column, Labels):
        return pl.Series(name, column, nan_to_null=True)
    levels = column.levels
    known = (
        pl.Series(name, level_names(levels), pl.String)
        if levels.dtype == object
        else pl.Series(name, levels)
    )
    known.append(pl.Series([None], dtype=known.dtype))
    return known.gather(np.where(column.codes < 0, len(levels), column.codes))
