"""A factor's levels: finding them, and turning a column into their codes."""

import unicodedata
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from betahat.core.arrays import Array, Ints
from betahat.data.columns import as_labels, level_names, merge_declared_levels, text_levels
from betahat.design.values import Misuse, Value, Wide, as_number
from betahat.numerics.doubled import Doubled

MISSING, UNSEEN = -1, -2


def labels_of(value: Value) -> Any:
    if isinstance(value, Wide) or getattr(value, "ndim", 1) > 1:
        raise Misuse("a factor needs one column, not several")
    return as_labels(as_number(value) if isinstance(value, Doubled) else value)


@dataclass(frozen=True)
class Census:
    """The levels that occur, and how often."""

    levels: Array
    counts: Ints
    declared: bool

    @classmethod
    def of(cls, value: Value) -> Census:
        labels = labels_of(value)
        counts = np.bincount(labels.codes, minlength=len(labels.levels))
        # Declared levels are all kept for now, so that merging cannot disturb their order.
        keep = slice(None) if labels.declared else counts > 0
        return cls(labels.levels[keep], counts[keep], labels.declared)

    def __add__(self, other: Census) -> Census:
        declared = self.declared and other.declared
        if np.array_equal(self.levels, other.levels):
            return Census(self.levels, self.counts + other.counts, declared)
        order = None
        if declared:
            # Partitions that each found their own categories declare no order for the whole.
            order = merge_declared_levels([self.levels.tolist(), other.levels.tolist()])
            declared = order is not None
        # NumPy's common type of int64 and uint64 is float64, which would merge long identifiers.
        dtypes = {self.levels.dtype.name, other.levels.dtype.name}
        dtype = object if dtypes == {"int64", "uint64"} else None
        levels = np.concatenate([self.levels, other.levels], dtype=dtype)
        counts = np.append(self.counts, other.counts)
        if levels.dtype == object or declared:
            first = {level: index for index, level in enumerate(order or ())}
            places = np.array([first.setdefault(level, len(first)) for level in levels.tolist()])
            distinct = text_levels(list(first)).astype(levels.dtype)
        else:
            distinct, places = np.unique(levels, return_inverse=True)
        return Census(distinct, np.bincount(places, counts).astype(np.int64), declared)

    def ordered(self) -> Census:
        """Without unused levels; sorted, by code point for text, unless the order was declared."""
        levels, counts = self.levels[self.counts > 0], self.counts[self.counts > 0]
        if self.declared:
            return Census(levels, counts, True)
        if levels.dtype == object:
            if len({type(level) is str for level in levels.tolist()}) > 1:
                raise Misuse("it is text in some rows and numbers in others")
            order: Any = sorted(range(len(levels)), key=levels.tolist().__getitem__)
        else:
            order = np.argsort(levels)
        return Census(levels[order], counts[order], False)


@dataclass(frozen=True, eq=False)
class Levels:
    values: Array

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def names(self) -> list[str]:
        return level_names(self.values)

    @cached_property
    def places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.names)}

    def find_similar_names(self) -> list[list[str]]:
        """The groups of text levels that differ only in case, spacing, width or a final period."""
        if self.values.dtype != object:
            return []
        # One call on all the names is far quicker than a call on each.
        text = unicodedata.normalize("NFKC", "\0".join(self.names) + "\0").casefold()
        keys = "".join(text.split()).replace("\u200b", "").replace(".\0", "\0").split("\0")[:-1]
        if len(keys) != len(self) or len(set(keys)) == len(keys):
            return []
        groups: dict[str, list[str]] = {}
        for key, name in zip(keys, self.names, strict=True):
            groups.setdefault(key, []).append(name)
        return [names for names in groups.values() if len(names) > 1]

    @cached_property
    def _order(self) -> Ints:
        return np.argsort(self.values)

    @cached_property
    def _recent(self) -> list[Any]:
        """The last levels that were looked up, and their codes. Batches often share levels."""
        return [(None, None)]

    def _codes_of(self, levels: Array) -> Ints:
        known, codes = self._recent[0]
        if known is levels:
            return codes
        kinds = {levels.dtype.kind, self.values.dtype.kind}
        if (kinds <= set("fiub") and kinds != set("iu")) or kinds == {"M"}:
            ranks = np.searchsorted(self.values[self._order], levels)
            places = self._order[np.minimum(ranks, len(self) - 1)]
            codes = np.where(self.values[places] == levels, places, UNSEEN).astype(np.int32)
        else:
            codes = np.array(
                [self.places.get(name, UNSEEN) for name in level_names(levels)], np.int32
            )
        self._recent[0] = (levels, codes)
        return codes

    def encode(self, value: Value) -> Ints:
        """Each row's level, or `MISSING`, or `UNSEEN`."""
        labels = labels_of(value)
        return labels.mapped(self._codes_of(labels.levels), MISSING)

    def to_plain(self) -> dict[str, Any]:
        kind = self.values.dtype
        if kind.kind in "fiub":
            return {"type": kind.name, "values": self.values.tolist()}
        return {"type": kind.name if kind.kind == "M" else "text", "values": self.names}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Levels:
        if plain["type"] == "text":
            return cls(text_levels([str(value) for value in plain["values"]]))
        if np.dtype(plain["type"]).kind not in "fiubM":
            raise ValueError("levels of an unknown type")
        return cls(np.array(plain["values"], plain["type"]).reshape(-1))
