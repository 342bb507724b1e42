"""What learners ask of the rows.

A learner is a generator. It yields a `Request` for each pass that it needs, is sent the merged
summary, and returns its state as plain data. All the learners that are waiting share each pass.
"""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import numpy as np

from betahat.core.arrays import Floats, Mask
from betahat.design.values import Misuse, Value, as_number
from betahat.numerics.block import add_each
from betahat.numerics.constancy import is_rounding_noise, is_single_precision

type State = dict[str, Any]


class Request(NamedTuple):
    # Called with the learner's inputs on each batch's usable rows.
    summarise: Callable[..., Any]
    merge: Callable[[Any, Any], Any]


type Learner[Result] = Generator[Request, Any, Result]


class Extent(NamedTuple):
    """The number of rows, and the least, greatest and mean value of each input."""

    rows: int
    least: Floats
    greatest: Floats
    mean: Floats
    # Whether each input is stored as float32.
    is_single: Mask

    @property
    def is_constant(self) -> Mask:
        """Whether each input varies by no more than rounding."""
        return is_rounding_noise(self.greatest / 2 - self.least / 2, self.mean, self.is_single)

    @property
    def ranges(self) -> list[list[float]]:
        return np.column_stack([self.least, self.greatest]).tolist()


def _extent(*inputs: Value) -> Extent:
    columns = [as_number(each) for each in inputs]
    figures = np.array([(x.min(), x.max(), x.mean()) for x in columns])
    least, greatest, mean = figures.T
    is_single = np.array([is_single_precision(each) for each in inputs])
    return Extent(len(columns[0]), least, greatest, mean, is_single)


def _merge_extents(a: Extent, b: Extent) -> Extent:
    mean = a.mean + (b.mean - a.mean) * (b.rows / (a.rows + b.rows))
    return Extent(
        a.rows + b.rows,
        np.minimum(a.least, b.least),
        np.maximum(a.greatest, b.greatest),
        mean,
        a.is_single | b.is_single,
    )


def extent() -> Learner[Extent]:
    return (yield Request(_extent, _merge_extents))


def require_variation(seen: Extent) -> None:
    if seen.is_constant.any():
        is_exact = (seen.least == seen.greatest).any()
        raise Misuse("its input has only one value" + ", but for rounding" * (not is_exact))


def deviation(seen: Extent) -> Learner[float]:
    """The first input's standard deviation, with divisor n - 1. A constant input is refused."""
    require_variation(seen)
    mean, unit = seen.mean[0], seen.greatest[0] - seen.least[0]

    def summarise(x: Value) -> tuple[float, float]:
        scaled = (as_number(x) - mean) / unit
        return scaled.sum(), scaled @ scaled

    total, squares = yield Request(summarise, add_each)
    return float(unit * np.sqrt(max(squares - total**2 / seen.rows, 0) / max(seen.rows - 1, 1)))


_BINS = 2048
_SORTABLE = 1 << 16


class _Search(NamedTuple):
    """The value of some rank lies from `least` to `greatest`, among `rows` rows, after `below`."""

    least: float
    greatest: float
    below: int
    rows: int


def _inspect(x: Floats, search: _Search) -> Any:
    inside = x[(x >= search.least) & (x <= search.greatest)]
    if search.rows <= _SORTABLE:
        return [inside]
    # Any monotone binning will do, since each bin records the values that really fell in it.
    bins = (
        (inside / 2 - search.least / 2) / (search.greatest / 2 - search.least / 2) * _BINS
    ).astype(np.intp)
    least, greatest = np.full(_BINS + 1, np.inf), np.full(_BINS + 1, -np.inf)
    np.minimum.at(least, bins, inside)
    np.maximum.at(greatest, bins, inside)
    return np.bincount(bins, minlength=_BINS + 1), least, greatest


def _merge_inspections(left: list[Any], right: list[Any]) -> list[Any]:
    return [
        a + b
        if isinstance(a, list)
        else (a[0] + b[0], np.minimum(a[1], b[1]), np.maximum(a[2], b[2]))
        for a, b in zip(left, right, strict=True)
    ]


def _narrowed(rank: int, search: _Search, found: Any) -> _Search:
    if isinstance(found, list):
        value = np.partition(np.concatenate(found), rank - search.below)[rank - search.below]
        return _Search(value, value, rank, 1)
    counts, least, greatest = found
    ends = search.below + np.cumsum(counts)
    i = np.searchsorted(ends, rank, side="right")
    return _Search(least[i], greatest[i], ends[i] - counts[i], counts[i])


def quantiles(
    seen: Extent, shares: Floats, within: tuple[float, float] | None = None
) -> Learner[list[float]]:
    """Exact quantiles of the first input (Hyndman and Fan's type 7, as in R), in bounded memory.

    Each pass narrows the search to one bin of a histogram, until the rest can be sorted.
    """
    start = _Search(seen.least[0], seen.greatest[0], 0, seen.rows)
    if within is not None and (within[0] > start.least or within[1] < start.greatest):
        low, high = within
        (rows,) = yield Request(
            lambda x: (np.sum((as_number(x) >= low) & (as_number(x) <= high)),), add_each
        )
        start = _Search(low, high, 0, rows) if rows else _Search(low, low, 0, 1)
    places = (start.rows - 1) * np.asarray(shares, float)
    lower, upper = np.floor(places).astype(int), np.ceil(places).astype(int)
    searches = dict.fromkeys({*lower.tolist(), *upper.tolist()}, start)
    while waiting := sorted({s for s in searches.values() if s.least < s.greatest}):

        def summarise(x: Value) -> list[Any]:
            numbers = as_number(x)
            return [_inspect(numbers, search) for search in waiting]

        found = dict(zip(waiting, (yield Request(summarise, _merge_inspections)), strict=True))
        searches = {r: _narrowed(r, s, found[s]) if s in found else s for r, s in searches.items()}
    below, above = (np.array([searches[rank].least for rank in ranks]) for ranks in (lower, upper))
    return (below + (places - lower) * (above - below)).tolist()
