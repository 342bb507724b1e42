"""Sums by an integer key whose range may be far larger than the number of keys that occur."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from betahat.core.arrays import Floats, Ints


def compact_keys(keys: Ints, span: int) -> tuple[Ints, Ints]:
    """The distinct keys in order, and each key's place among them."""
    if span > 8 * len(keys) + 1024:
        return np.unique(keys, return_inverse=True)
    present = np.zeros(span, bool)
    present[keys] = True
    if present.all():
        return np.arange(span), keys
    return np.flatnonzero(present), (np.cumsum(present, dtype=np.int32) - 1)[keys]


@dataclass(frozen=True)
class KeyedSums:
    """Pairs of keys and a row of sums for each. A key may be in several pairs until `totals`."""

    parts: list[tuple[Ints, Floats]]
    span: int

    @classmethod
    def of(cls, keys: Ints, span: int, summarise: Callable[[Ints, int], Floats]) -> KeyedSums:
        """`summarise(codes, cells)` makes the table, with a row for each key that occurs."""
        distinct, codes = compact_keys(keys, span)
        return cls([(distinct, summarise(codes.astype(np.int32, copy=False), len(distinct)))], span)

    def __add__(self, other: KeyedSums) -> KeyedSums:
        merged = KeyedSums(self.parts + other.parts, self.span)
        # Compacting only after doubling keeps the work linear, and memory in step with the keys.
        waiting = sum(sums.size for _, sums in merged.parts[1:])
        if waiting > max(merged.parts[0][1].size, 1 << 21):
            return KeyedSums([merged.totals()], self.span)
        return merged

    def totals(self) -> tuple[Ints, Floats]:
        if len(self.parts) == 1:
            return self.parts[0]
        distinct, places = compact_keys(np.concatenate([keys for keys, _ in self.parts]), self.span)
        totals, start = np.zeros((len(distinct), self.parts[0][1].shape[1])), 0
        for keys, sums in self.parts:
            totals[
                slice(None) if len(keys) == len(totals) else places[start : start + len(keys)]
            ] += sums
            start += len(keys)
        return distinct, totals
