"""Numbers, arrays and containers as strict JSON values, and back."""

import base64
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

# Printing and parsing floats is slow, so a longer array is kept as its bytes.
_MOST_SPELT = 256
_TYPES = {"f": "float64", "i": "int64", "u": "int64", "b": "bool"}


class FrozenDict(dict[Any, Any]):
    """A dict that cannot be changed, and still prints, pickles and turns into JSON as one."""

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError("A fit cannot be changed. Copy this with dict() first.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


def figure(value: Any) -> Any:
    """A plain Python value, with None for a figure that does not exist."""
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and math.isnan(value) else value


def encode(value: Any) -> Any:
    """JSON has no NaN, infinity or array, so those become objects marked by a key with a `$`."""
    if isinstance(value, np.ndarray):
        if value.size > _MOST_SPELT and value.dtype.kind == "f":
            packed = base64.b64encode(value.astype("<f8").tobytes()).decode()
            return {"$array": "float64", "shape": list(value.shape), "base64": packed}
        flat = value.ravel().tolist()
        if value.dtype.kind == "f" and not np.isfinite(value).all():
            flat = [x if math.isfinite(x) else repr(x) for x in flat]
        return {"$array": _TYPES[value.dtype.kind], "shape": list(value.shape), "values": flat}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    if isinstance(value, Mapping):
        if any(not isinstance(key, str) or key.startswith("$") for key in value):
            return {"$pairs": [[encode(key), encode(item)] for key, item in value.items()]}
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    return value


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "$array" in value:
        if value["$array"] not in _TYPES.values():
            raise ValueError("an array of an unknown type")
        if "base64" in value:
            return (
                np.frombuffer(base64.b64decode(value["base64"]), "<f8")
                .astype(float)
                .reshape(value["shape"])
            )
        return np.array(value["values"], value["$array"]).reshape(value["shape"])
    if "$float" in value:
        return float(value["$float"])
    if "$pairs" in value:
        return {decode(key): decode(item) for key, item in value["$pairs"]}
    return {key: decode(item) for key, item in value.items()}


def fields_of(record: Any) -> dict[str, Any]:
    """A dataclass's fields. Their names are part of the model file's format."""
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
