"""What a sandwich's small-sample factor leaves out: singletons, and levels nested in the clusters.

The conventions are those of reghdfe (Correia, 2015) and fixest. A *fixed effect* here is any
grouping whose cells' indicators the design spans, whatever its coding and whether it is absorbed.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from betahat.core.arrays import Floats, Ints, Mask
from betahat.numerics.block import Block, Passes, add_each, joint_key
from betahat.numerics.keyed import KeyedSums
from betahat.numerics.layout import Layout
from betahat.numerics.solution import Solution

_NO_CLUSTER = -1
# Removing singletons can make new ones. Real panels need a few rounds, and a chain needs many.
_MAX_ROUNDS = 100


@dataclass(frozen=True)
class CellCounts:
    """The observations in each cell of a grouping, and for each cluster key the cluster of each
    cell: None once some cell is in two."""

    counts: Floats
    clusters: list[Ints | None]

    def __add__(self, other: CellCounts) -> CellCounts:
        is_shared = (self.counts > 0) & (other.counts > 0)
        clusters = [
            None if a is None or b is None or (a != b)[is_shared].any() else np.maximum(a, b)
            for a, b in zip(self.clusters, other.clusters, strict=True)
        ]
        return CellCounts(self.counts + other.counts, clusters)

    @property
    def is_nested(self) -> bool:
        return any(clusters is not None for clusters in self.clusters)


@dataclass(frozen=True)
class FixedEffects:
    layout: Layout
    cluster_keys: tuple[str, ...]
    # By grouping, the cells that are singletons, or became so when others were removed.
    singletons: dict[int, Mask]

    @classmethod
    def of(cls, layout: Layout, clusters: dict[str, int]) -> FixedEffects:
        groupings = enumerate(layout.groupings)
        cells = {i: np.zeros(own.cells, bool) for i, own in groupings if 0 in own.values}
        return cls(layout, tuple(clusters), cells)

    def get_kept_mask(self, block: Block) -> Mask | slice:
        masks = [cells[block.codes[i]] for i, cells in self.singletons.items() if cells.any()]
        return ~np.logical_or.reduce(masks) if masks else slice(None)

    def count_cells(self, block: Block) -> tuple[CellCounts, ...]:
        kept, result = self.get_kept_mask(block), []
        copies = block.extras["frequency"][kept] if "frequency" in block.extras else None
        for index, cells in self.singletons.items():
            codes, tables = block.codes[index][kept], list[Ints | None]()
            for key in self.cluster_keys:
                clusters, table = block.extras[key][kept], np.full(len(cells), _NO_CLUSTER)
                table[codes] = clusters
                tables.append(table if np.array_equal(table[codes], clusters) else None)
            result.append(CellCounts(np.bincount(codes, copies, len(cells)), tables))
        return tuple(result)

    def remove_singletons(
        self, passes: Passes, counts: tuple[CellCounts, ...]
    ) -> tuple[FixedEffects, tuple[CellCounts, ...]]:
        effects = self
        for _ in range(_MAX_ROUNDS):
            if not any((own.counts == 1).any() for own in counts):
                break
            pairs = zip(effects.singletons.items(), counts, strict=True)
            marked = {index: cells | (own.counts == 1) for (index, cells), own in pairs}
            effects = replace(effects, singletons=marked)
            counts = passes.reduce(effects.count_cells, add_each)
        return effects, counts

    def count_clusters(self, passes: Passes, subsets: list[dict[str, int]]) -> list[int]:
        """For each set of keys, the clusters that have a row which is not a singleton."""

        def summarise(block: Block) -> tuple[KeyedSums, ...]:
            kept = self.get_kept_mask(block)
            joint = (joint_key(block, subset) for subset in subsets)
            return tuple(
                KeyedSums.of(keys[kept], span, lambda _, cells: np.zeros((cells, 0)))
                for keys, span in joint
            )

        return [len(keyed.totals()[0]) for keyed in passes.reduce(summarise, add_each)]

    def count_parameters(
        self, solution: Solution, counts: tuple[CellCounts, ...], singleton_count: int
    ) -> int:
        """The rank, less the singletons and the levels that are nested in the clusters."""
        rank = solution.rank - singleton_count
        levels = [(np.count_nonzero(own.counts) - 1, own.is_nested) for own in counts]
        if not (nested := [count for count, is_nested in levels if is_nested]):
            return rank
        is_slope = self.layout.value_of[: self.layout.predictors] != 0
        others = sum(count for count, is_nested in levels if not is_nested)
        # Each is exact unless factors overlap: the first for nested ones, the second for the rest.
        return int(min(rank - max(nested), (is_slope & ~solution.aliased).sum() + 1 + others))


class CountingPasses:
    """Passes that also count the cells of `effects`, which saves a reading of the rows."""

    def __init__(self, passes: Passes, effects: FixedEffects) -> None:
        self.passes, self.effects = passes, effects
        self.counts: tuple[CellCounts, ...] = ()
        self.sample, self.whole = passes.sample, passes.whole

    def reduce[Summary](
        self,
        summarise: Callable[[Block], Summary],
        merge: Callable[[Summary, Summary], Summary] = operator.add,
        finite: Callable[[Summary], bool] | None = None,
    ) -> Summary:
        count_cells = self.effects.count_cells
        summary, self.counts = self.passes.reduce(
            lambda block: (summarise(block), count_cells(block)),
            lambda a, b: (merge(a[0], b[0]), add_each(a[1], b[1])),
        )
        return summary
