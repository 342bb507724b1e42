"""Weighted sums of products of a block's shifted values: overall, and by cell."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from betahat.core.arrays import Floats, Ints
from betahat.numerics import tuning
from betahat.numerics.block import Block
lazy from betahat.numerics.compiled import packing, products


class ByCell(NamedTuple):
    """A request for a table with a row for each cell and a column for each pair of values."""

    codes: Ints
    cells: int
    pairs: Sequence[tuple[int, int]]


def sum_products(
    block: Block, shift: Floats, requests: Sequence[ByCell] = (), leading: int | None = None
) -> tuple[Floats, list[Floats]]:
    """The `leading` rows of the values' Gram matrix (all by default), and the tables asked for."""
    leading = len(shift) if leading is None else leading
    work = block.size * sum(len(request.pairs) for request in requests)
    large = block.is_large or work >= 4 * tuning.COMPILED_CELLS
    return (_compiled if large else _twin)(block, shift, requests, leading)


def _twin(
    block: Block, shift: Floats, requests: Sequence[ByCell], leading: int
) -> tuple[Floats, list[Floats]]:
    values = block.values(shift)
    if block.weights is not None:
        values *= np.sqrt(block.weights)
    tables = [
        np.array([np.bincount(codes, values[j] * values[k], cells) for j, k in pairs]).T
        for codes, cells, pairs in requests
    ]
    return values[:leading] @ values.T, tables


def _compiled(
    block: Block, shift: Floats, requests: Sequence[ByCell], leading: int
) -> tuple[Floats, list[Floats]]:
    width = len(shift)
    strips, alive = packing.describe(block.columns, block.lows)
    weights = np.zeros(0) if block.weights is None else np.ascontiguousarray(block.weights, float)
    weights = weights.view()
    weights.flags.writeable = False  # One type, so one compilation.
    tallies = np.zeros((len(requests), 5), np.int64)
    table_start = pairs_start = 0
    for tally, (codes, cells, wanted) in zip(tallies, requests, strict=True):
        alive.append(np.ascontiguousarray(codes, np.int32))
        tally[:] = alive[-1].ctypes.data, table_start, cells, pairs_start, len(wanted)
        table_start += cells * len(wanted)
        pairs_start += len(wanted)
    pairs = np.array([pair for request in requests for pair in request.pairs], int).reshape(-1, 2)
    tables = np.zeros(table_start)

    if leading == width >= tuning.BLAS_COLUMNS:
        rows, gram = 1024, np.zeros((width, width))
        buffer = packing.new_buffer(width, rows)
        for start in range(0, block.size, rows):
            count = min(rows, block.size - start)
            products.pack_weighted(strips, shift, weights, start, count, buffer)
            products.add_by_cell(buffer, start, count, tallies, pairs, tables)
            gram += buffer[:width, :count] @ buffer[:width, :count].T
    else:
        buffer = packing.new_buffer(width, tuning.BUFFER_ROWS)
        gram = np.zeros((leading + 3, width + 3))
        products.accumulate(
            strips, shift, weights, block.size, buffer, leading, gram, tallies, pairs, tables
        )
        gram = np.triu(gram[:leading, :width])
        gram[:, :leading] += np.triu(gram[:, :leading], 1).T
    return gram, [
        tables[start : start + cells * count].reshape(cells, count)
        for _, start, cells, _, count in tallies
    ]
