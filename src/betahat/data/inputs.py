"""Whatever a user passes as data, as a `Source`."""

import os
import threading
from collections.abc import Mapping
from functools import cache
from typing import Any

lazy import polars as pl

from betahat.core.errors import BetahatError
from betahat.core.threads import was_forked
from betahat.data import frames
from betahat.data.source import Source
lazy from betahat.data.cluster import DaskSource
lazy from betahat.data.files import lazy_source, scan


@cache
def _require_polars_threads(process: int) -> None:
    """Polars' threads do not survive a fork, and it would wait for them for ever."""
    if not was_forked():
        return
    probe = threading.Thread(target=pl.read_csv, args=[b"a\n1\n"], daemon=True)
    probe.start()
    probe.join(5)
    if probe.is_alive():
        raise BetahatError(
            "Polars cannot read files in a process forked after it was used. Read the data before "
            "forking, or start processes with multiprocessing's 'spawn' method."
        )


def as_source(data: Any) -> Source:
    if isinstance(data, Source):
        return data
    library = frames.library_of(data)
    if library == "pandas" and data.ndim == 2:
        return frames.from_pandas(data)
    if library == "polars" and hasattr(data, "collect"):
        _require_polars_threads(os.getpid())
        return lazy_source(data)
    if library == "polars" and hasattr(data, "columns"):
        return frames.from_polars(data)
    if library == "pyarrow" and hasattr(data, "num_rows"):
        return frames.from_arrow(data)
    if library == "dask" and hasattr(data, "columns"):
        return DaskSource(data)
    if isinstance(data, Mapping):
        return frames.from_mapping(data)
    paths = data if isinstance(data, list | tuple) else [data]
    if paths and all(isinstance(path, str | os.PathLike) for path in paths):
        _require_polars_threads(os.getpid())
        return scan(data)
    if names := getattr(getattr(data, "dtype", None), "names", None):
        return frames.from_mapping({name: data[name] for name in names})
    raise BetahatError(
        f"data cannot be a {type(data).__name__}. Pass a pandas, Polars or Dask frame, an Arrow "
        "table, a path, or a mapping of names to arrays such as {'X': X, 'y': y}."
    )
