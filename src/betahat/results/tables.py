"""Polars frames, in which a figure that does not exist is null."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from betahat.core.arrays import Floats


def series(name: str, values: Any) -> pl.Series:
    if isinstance(values, pl.Series):
        return values.alias(name)
    if isinstance(values, np.ndarray) and values.dtype != object:
        return pl.Series(
            name, values, nan_to_null=values.dtype.kind == "f" and bool(np.isnan(values).any())
        )
    values = list(values)
    if any(isinstance(value, float) for value in values[:1]) or (
        values and all(v is None for v in values)
    ):
        return series(name, np.array(values, float))
    return pl.Series(name, values, None if values else pl.String, strict=False)


def table(columns: Mapping[str, Any]) -> pl.DataFrame:
    return pl.DataFrame([series(name, values) for name, values in columns.items()])


def figures_table(labels: Mapping[str, Any], figures: Mapping[str, Floats]) -> pl.DataFrame:
    """Columns of labels, then columns of floats, which are converted in one call."""
    matrix = np.array(list(figures.values()))
    if np.isnan(matrix).any() or not matrix.size:
        return table({**labels, **figures})
    frame = pl.DataFrame(matrix.T, list(figures), orient="row")
    for place, (name, values) in enumerate(labels.items()):
        frame.insert_column(place, series(name, values))
    return frame


def stacked(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Unlike `pl.concat`, this works in a forked process."""
    if any(frame.schema != frames[0].schema for frame in frames[1:]):
        return pl.concat(frames, how="vertical_relaxed")
    result = frames[0].clone()
    for frame in frames[1:]:
        result.vstack(frame, in_place=True)
    return result


def rows_at(frame: pl.DataFrame, places: Any) -> pl.DataFrame:
    return pl.DataFrame([column.gather(np.asarray(places, np.int64)) for column in frame])


def table_of_rows(rows: list[dict[str, Any]]) -> pl.DataFrame:
    return table({name: [row[name] for row in rows] for name in rows[0]})


def free_name(name: str, taken: Any) -> str:
    """A user's column keeps its name unless one of ours has it."""
    while name in taken:
        name += "_input"
    return name
