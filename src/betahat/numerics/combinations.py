"""The design times coefficients, without building the design."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from betahat.core.arrays import Floats, Ints
from betahat.numerics import tuning
from betahat.numerics.block import Block
from betahat.numerics.doubled import Doubled, dot
from betahat.numerics.layout import Layout
lazy from betahat.numerics.compiled import combining, packing


def combine(block: Block, layout: Layout, coefficients: Doubled) -> Floats:
    """For each row of coefficients on the leading design columns, its value on each row.

    The sum is carried in double-double and rounded once, so nothing is lost where terms cancel.
    """
    used = layout.starts[-1] + block.width
    upper, lower = (np.ascontiguousarray(layout.expand(part.T)[:used].T) for part in coefficients)
    large = block.is_large or block.size * block.width * len(upper) >= tuning.COMPILED_CELLS
    result = (_compiled if large else _twin)(block, layout, upper, lower)
    if layout.sparse:
        result += (block.sparse @ upper[:, layout.starts[-2] : layout.starts[-1]].T).T
    return result


def _lookups(layout: Layout) -> list[tuple[int, int, int, int]]:
    """For each value that varies by cell: its grouping, the value, its first column and step."""
    return [
        (index, value, start + place, len(grouping.values))
        for index, (grouping, start) in enumerate(
            zip(layout.groupings, layout.starts, strict=False)
        )
        for place, value in enumerate(grouping.values)
    ]


def _twin(block: Block, layout: Layout, upper: Floats, lower: Floats) -> Floats:
    lookups = _lookups(layout)
    order = [*range(block.width), *(value for _, value, _, _ in lookups)]
    places = np.empty((len(order), block.size if lookups else 1), np.int64)
    places[: block.width] = layout.starts[-1] + np.arange(block.width)[:, None]
    for row, (grouping, _, start, step) in enumerate(lookups, block.width):
        places[row] = start + block.codes[grouping] * step
    values = Doubled(block.values()[order], block.low_values()[order] if block.lows else 0.0)
    return dot(values, Doubled(upper[:, places], lower[:, places]), axis=1).high


def _compiled(block: Block, layout: Layout, upper: Floats, lower: Floats) -> Floats:
    strips, _alive = packing.describe(block.columns, block.lows)
    codes = [np.ascontiguousarray(codes, np.int32) for codes in block.codes]
    lookups = [(codes[grouping].ctypes.data, *rest) for grouping, *rest in _lookups(layout)]
    table = np.array(lookups, np.int64).reshape(-1, 4)
    result = np.empty((len(upper), block.size))
    buffer = packing.new_buffer(block.width, 64 if block.width > 16 else 256)
    combining.combine(strips, block.width, table, upper, lower, buffer, result)
    return result


def magnitudes(block: Block) -> Block:
    """The block with the absolute value of every entry."""
    columns = [np.abs(column, dtype=np.float64) for column in block.columns]
    sparse = None if block.sparse is None else abs(block.sparse)
    return replace(block, columns=columns, lows={}, sparse=sparse)


def transform(block: Block, layout: Layout, full: Floats, shift: Floats | None = None) -> Floats:
    """The design times a matrix that `layout.expand` has given a row for each full column."""
    values = block.values(shift)
    result = values.T @ full[layout.starts[-1] :][: len(values)]
    for grouping, value, start, step in _lookups(layout):
        chosen = full[start + block.codes[grouping] * step]
        result += chosen * values[value][:, None] if value else chosen
    if layout.sparse:
        result += block.sparse @ full[layout.starts[-2] : layout.starts[-1]]
    return result


def extract_columns(block: Block, layout: Layout, columns: Ints) -> Floats:
    """These design columns as a dense matrix, with a row for each row of the block."""
    selection = np.zeros((layout.predictors, len(columns)))
    selection[columns, np.arange(len(columns))] = 1
    return transform(block, layout, layout.expand(selection))


def _dense_parts(block: Block) -> Iterator[tuple[slice, Floats]]:
    """Each array's values, and the array as a matrix."""
    first = 1
    for column in block.columns:
        matrix = column[:, None] if column.ndim == 1 else column
        yield slice(first, first := first + matrix.shape[1]), matrix


def _stored(block: Block, wanted: int) -> Floats:
    own, matrix = next(part for part in _dense_parts(block) if part[0].stop > wanted)
    return matrix[:, wanted - own.start]


def plain_combination(block: Block, layout: Layout, full: Floats) -> Floats:
    """As `combine`, in float64 alone, for a column of coefficients on the full columns for each row
    of the result. For iterations on well-conditioned columns."""
    dense = full[layout.starts[-1] :]
    if len(block.columns) > 4 and block.size <= 2048:
        result = dense[: block.width].T @ block.values()
    else:
        result = np.repeat(dense[0][:, None], block.size, axis=1)
        for own, matrix in _dense_parts(block):
            result += dense[own].T * matrix.T if matrix.shape[1] == 1 else dense[own].T @ matrix.T
    for grouping, value, start, step in _lookups(layout):
        chosen = full[start::step].T.take(block.codes[grouping], axis=1)
        result += chosen * _stored(block, value) if value else chosen
    if layout.sparse:
        result += (block.sparse @ full[layout.starts[-2] : layout.starts[-1]]).T
    return result


def plain_sums(block: Block, layout: Layout, by_row: Floats, shift: Floats) -> Floats:
    """The shifted full columns' products with each of these rows."""
    result = np.zeros((layout.full, len(by_row)))
    dense = result[layout.starts[-1] :]
    dense[0] = by_row.sum(axis=1)
    for own, matrix in _dense_parts(block):
        dense[own] = (by_row @ matrix).T
    dense -= shift[:, None] * dense[0]
    for grouping, value, start, step in _lookups(layout):
        cells = layout.groupings[grouping].cells
        products = by_row * (_stored(block, value) - shift[value]) if value else by_row
        for k, row in enumerate(products):
            result[start : start + cells * step : step, k] = np.bincount(
                block.codes[grouping], row, cells
            )
    if layout.sparse:
        result[layout.starts[-2] : layout.starts[-1]] = block.sparse.T @ by_row.T
    return result
