"""Dealing rows into folds, and a source's subsets."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from betahat.core.arrays import Array, Ints, Mask
from betahat.data.columns import Batch
from betahat.data.source import Kinds, MemorySource, Source
from betahat.numerics.block import row_numbers


def dealt(size: int, count: int, seed: int, strata: Ints | None = None) -> Ints:
    """Random folds of equal size, each with its share of every stratum."""
    random, kind = np.random.default_rng(seed), np.min_scalar_type(-count)
    cycle = (
        np.resize(np.arange(count, dtype=kind), size)
        if size < count * 64
        else np.tile(np.arange(count, dtype=kind), size // count + 1)[:size]
    )
    if strata is None:
        return random.permuted(cycle)
    order = random.permutation(size)
    folds = np.empty(size, kind)
    folds[order[np.argsort(strata[order], kind="stable")]] = cycle
    return folds


def mixed(numbers: Ints, seed: int) -> Ints:
    """A random 64-bit key for each number, by SplitMix64 (Steele, Lea and Flood, 2014)."""
    keys = numbers.astype(np.uint64) * 0x9E3779B97F4A7C15 + np.random.SeedSequence(
        seed
    ).generate_state(1, np.uint64)
    keys = (keys ^ keys >> 30) * 0xBF58476D1CE4E5B9
    keys = (keys ^ keys >> 27) * 0x94D049BB133111EB
    return keys ^ keys >> 31


def scattered(rows: Ints, count: int, seed: int) -> Ints:
    """Folds from the row numbers alone, so that one pass can deal them: each run of `count` rows
    has one in every fold, starting from a random one."""
    runs = rows // count
    starts = (mixed(np.arange(runs[0], runs[-1] + 1), seed) >> 40).astype(np.int64) % count
    places = rows - runs * count + starts[runs - runs[0]]
    return places - count * (places >= count)


def grouped(codes: Ints, count: int, seed: int) -> Ints:
    """Whole groups, the largest first, dealt back and forth so that the folds are about equal."""
    sizes = np.bincount(codes)
    shuffled = np.random.default_rng(seed).permutation(len(sizes))
    turns, places = np.divmod(np.arange(len(sizes)), count)
    folds = np.empty(len(sizes), np.int64)
    folds[shuffled[np.argsort(-sizes[shuffled], kind="stable")]] = np.where(
        turns % 2, count - 1 - places, places
    )
    return folds[codes]


def in_time_order(times: Array, count: int) -> Ints:
    """Stretches of about equal size, numbered in order. Rows with one time stay together."""
    _, codes, sizes = np.unique(times, return_inverse=True, return_counts=True)
    if len(sizes) <= count:
        return codes
    return np.unique((np.cumsum(sizes) - sizes) * count // len(times), return_inverse=True)[1][
        codes
    ]


def _kept(keep: Mask, batch: Batch) -> Batch:
    return batch.take(np.flatnonzero(keep[row_numbers(batch.rows)]))


class Subset(Source):
    """The rows whose numbers are marked."""

    def __init__(self, source: Source, keep: Mask) -> None:
        self.source, self.keep, self.names = source, keep, source.names

    def _select(self, names: list[str], kinds: Kinds) -> Source:
        # A source that is already narrowed keeps what it has spooled.
        chosen = self.source if set(names) == set(self.names) else self.source.select(names, kinds)
        if isinstance(chosen, MemorySource):
            return MemorySource.of(chosen.gather(partial(_kept, self.keep), "A fold"))
        return Subset(chosen, self.keep)

    def expect_passes(self) -> None:
        self.source.expect_passes()

    def readers(self, rows: int) -> Iterator[Callable[[], Batch]]:
        return (
            partial(lambda read: _kept(self.keep, read()), read)
            for read in self.source.readers(rows)
        )

    def reduce[Summary](
        self,
        function: Callable[[Batch], Summary],
        merge: Callable[[Summary, Summary], Summary],
        rows: int,
    ) -> Summary:
        keep = self.keep
        return self.source.reduce(lambda batch: function(_kept(keep, batch)), merge, rows)

    def sample(self) -> Batch:
        return _kept(self.keep, self.source.sample())
