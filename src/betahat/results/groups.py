"""Which group each row is in."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from betahat.core.arrays import Ints
from betahat.data.columns import Batch, Labels
from betahat.data.frames import to_series
from betahat.design.evaluation import Evaluator
from betahat.design.levels import MISSING, UNSEEN, Levels
from betahat.formula.tree import Node
from betahat.results.tables import free_name


@dataclass(frozen=True, eq=False)
class Groups:
    nodes: tuple[Node, ...]
    levels: list[Levels]
    # Each group's levels as one number, in order.
    keys: Ints

    def __len__(self) -> int:
        return len(self.keys)

    def series(self, taken: Any = ()) -> list[pl.Series]:
        codes = np.unravel_index(self.keys, [len(levels) for levels in self.levels])
        columns = zip(self.nodes, codes, self.levels, strict=True)
        return [
            to_series(free_name(node.label, taken), Labels(own, levels.values))
            for node, own, levels in columns
        ]

    @cached_property
    def labels(self) -> list[Any]:
        """Each group's value, or its tuple of values."""
        columns = [series.to_list() for series in self.series()]
        return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))

    def of_rows(self, batch: Batch) -> Ints:
        """Each row's group, or `MISSING`, or `UNSEEN`."""
        evaluate = Evaluator(batch.columns, {})
        codes = np.array(
            [
                levels.encode(evaluate(node))
                for node, levels in zip(self.nodes, self.levels, strict=True)
            ]
        )
        joint = np.ravel_multi_index(
            tuple(np.maximum(codes, 0)), [len(levels) for levels in self.levels]
        )
        places = (
            joint
            if len(codes) == 1 and len(self) == len(self.levels[0])
            else np.minimum(np.searchsorted(self.keys, joint), len(self) - 1)
        )
        known = (self.keys[places] == joint) & (codes >= 0).all(axis=0)
        return np.where(known, places, np.where((codes == MISSING).any(axis=0), MISSING, UNSEEN))


def runs(groups: Ints) -> Iterator[tuple[int, Ints]]:
    """Each group that occurs, and its rows' places in order."""
    order = np.argsort(groups, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1) if len(order) else ():
        yield int(groups[places[0]]), places
