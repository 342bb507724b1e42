"""An in-memory DuckDB connection that downloads and loads no extension."""

from collections.abc import Iterator
from contextlib import contextmanager

import duckdb

from betahat.core.errors import BetahatError


@contextmanager
def connect_duckdb() -> Iterator[duckdb.DuckDBPyConnection]:
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    try:
        with duckdb.connect(config={**offline, "threads": 1}) as connection:
            yield connection
    except duckdb.Error as error:
        raise BetahatError(str(error)) from None
