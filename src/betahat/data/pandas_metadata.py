"""What pandas records about a frame that it converts to Arrow or Parquet."""

import json


def parse_pandas_metadata(metadata: str | bytes | None) -> tuple[frozenset[str], frozenset[str]]:
    """Return the names of the index columns and of the categorical columns."""
    try:
        parsed = json.loads(metadata or "{}")
        # A RangeIndex is described by a mapping, and has no column.
        indexes = [name for name in parsed.get("index_columns", ()) if isinstance(name, str)]
        categoricals = [
            str(column.get("field_name", column["name"]))
            for column in parsed.get("columns", ())
            if column["pandas_type"] == "categorical"
        ]
    except ValueError, LookupError, TypeError, AttributeError:  # Another program's use of the key.
        return frozenset(), frozenset()
    return frozenset(indexes), frozenset(categoricals)
