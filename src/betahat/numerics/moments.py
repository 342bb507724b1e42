"""The moments: weighted cross-products of the shifted design columns and responses.

Every block of a pass uses the same shift, so moments merge by addition.
"""

from dataclasses import dataclass
from itertools import combinations, product
from typing import Any

import numpy as np
lazy from scipy import sparse

from betahat.core.arrays import Floats, Ints
from betahat.numerics.block import Block
from betahat.numerics.doubled import two_sum
from betahat.numerics.layout import Layout
from betahat.numerics.matrices import cell_columns
from betahat.numerics.products import ByCell, sum_products


@dataclass(frozen=True)
class Moments:
    """The values' Gram matrix, then each grouping's table, each pair's, and the sparse parts."""

    parts: list[Floats]
    # The rounding errors of the Gram matrix's merges, so that they do not grow with the blocks.
    carry: Any = 0.0

    def __add__(self, other: Moments) -> Moments:
        gram, error = two_sum(self.parts[0], other.parts[0])
        rest = [a + b for a, b in zip(self.parts[1:], other.parts[1:], strict=True)]
        return Moments([gram, *rest], self.carry + other.carry + error)

    @property
    def gram(self) -> Floats:
        return self.parts[0] + self.carry

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.parts[0].diagonal()).all())

    def matrix(self, layout: Layout) -> Floats:
        """The symmetric matrix over the design columns."""
        dense = layout.starts[-1]
        if not dense:
            return self.gram[layout.pick][:, layout.pick]
        full = np.zeros((layout.full, layout.full))
        full[dense:, dense:] = self.gram
        tables = iter(self.parts[1:])
        spans = [slice(*ends) for ends in zip(layout.starts, layout.starts[1:], strict=False)]

        def place(rows: slice, columns: slice, table: Floats) -> None:
            full[rows, columns], full[columns, rows] = table, table.T

        for (cells, values), span in zip(layout.groupings, spans, strict=False):
            table = next(tables).reshape(cells, len(values), layout.width)
            place(span, slice(dense, None), table.reshape(-1, layout.width))
            own = np.arange(span.start, span.stop).reshape(cells, -1)
            full[own[:, :, None], own[:, None, :]] = table[:, :, values]
        for (a, first), (b, second) in combinations(enumerate(layout.groupings), 2):
            shape = (first.cells, second.cells, len(first.values), len(second.values))
            crossed = next(tables).reshape(shape).transpose(0, 2, 1, 3)
            place(spans[a], spans[b], crossed.reshape(shape[0] * shape[2], -1))
        if layout.sparse:
            place(spans[-1], slice(None), next(tables))
        return layout.contract(layout.contract(full).T)


def joint_codes(first: Ints, second: Ints, second_cells: int) -> Ints:
    codes = first * np.int32(second_cells)
    codes += second
    return codes


def moments_of(block: Block, layout: Layout, shift: Floats) -> Moments:
    coded = list(zip(layout.groupings, block.codes, strict=True))
    requests = [
        ByCell(codes, cells, list(product(values, range(layout.width))))
        for (cells, values), codes in coded
    ]
    requests += [
        ByCell(
            joint_codes(one, other, b.cells), a.cells * b.cells, list(product(a.values, b.values))
        )
        for (a, one), (b, other) in combinations(coded, 2)
    ]
    gram, tables = sum_products(block, shift, requests)
    if layout.sparse:
        tables.append(_sparse_moments(block, layout, shift))
    return Moments([gram, *tables])


def _sparse_moments(block: Block, layout: Layout, shift: Floats) -> Floats:
    """The sparse columns against all the full columns."""

    values = block.values(shift)
    weighted = _scale_rows(block.sparse, block.weights).T.tocsr()
    parts = [(weighted @ each).toarray() for each in cell_columns(block, layout, values)]
    return np.hstack([*parts, (weighted @ block.sparse).toarray(), weighted @ values.T])


def _scale_rows(matrix: Any, factors: Floats | None) -> Any:
    return matrix if factors is None else matrix.multiply(factors[:, None])


def column_sums(block: Block, layout: Layout, shift: Floats, codes: Ints, cells: int) -> Floats:
    """For each cell of `codes`, the weighted sum of each shifted design column. Weights may be
    negative."""
    weights = np.ones(block.size) if block.weights is None else block.weights
    signed = block.with_responses(0, [weights], weights=None)
    last = layout.width
    requests = [
        ByCell(joint_codes(codes, own, count), cells * count, [(last, value) for value in values])
        for (count, values), own in zip(layout.groupings, block.codes, strict=True)
    ]
    requests.append(ByCell(codes, cells, [(last, value) for value in range(last)]))
    tables = [
        table.reshape(cells, -1)
        for table in sum_products(signed, np.append(shift, 0), requests, leading=0)[1]
    ]
    if layout.sparse:
        members = sparse.csr_array((weights, (codes, np.arange(block.size))), (cells, block.size))
        tables.insert(-1, (members @ block.sparse).toarray())
    return layout.contract(np.hstack(tables).T).T


def rough_means(block: Block) -> Floats:
    """The weighted mean of each value, from a few hundred rows."""
    if block.size > 512:
        block = block.take(slice(None, None, block.size // 256))
    values = block.values()
    weights = np.ones(block.size) if block.weights is None else block.weights
    means = values @ (weights / weights.sum())
    return np.where(np.isfinite(means), means, 0.0)
