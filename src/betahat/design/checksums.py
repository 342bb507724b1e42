"""Checksums by which other rows are told from those that were fitted.

They cover the first rows and a regular sample of the rest, so that they cost next to nothing, and
round to float32, so that they survive another storage type or a text file. Blocks' checksums add.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from betahat.core.arrays import Array, Ints
from betahat.data.columns import Batch, Column, Labels, is_sparse, level_names
from betahat.design.spec import Spec
from betahat.design.values import as_number
from betahat.numerics.block import Block, find_row_indices, row_numbers

_HEAD_CELLS = 1 << 15


def _sample_rows(rows: Ints | range, head: int, step: int) -> Ints:
    """The numbers of the rows that are before `head`, or are multiples of `step`."""
    if isinstance(rows, range) and rows.step == 1:
        start = max(rows.start, head)
        tail = np.arange(start + -start % step, rows.stop, step)
        return np.append(np.arange(rows.start, min(rows.stop, head)), tail)
    numbers = row_numbers(rows)
    return numbers[(numbers < head) | (numbers // step * step == numbers)]


def _to_bits(values: Any) -> Array:
    rounded = np.asarray(values, np.float32) + np.float32(0)
    return np.where(np.isnan(rounded), np.float32(0.1), rounded).view(np.uint32)


def _encode_as_numbers(column: Column) -> Any:
    if not isinstance(column, Labels):
        return as_number(column) if column.dtype.kind in "mM" else column
    if column.levels.dtype != object:
        return column.mapped(as_number(column.levels), np.nan)
    used, table = np.flatnonzero(column.present()), np.zeros(len(column.levels))
    names = level_names(column.levels[used])
    table[used] = [zlib.crc32(name.encode(errors="replace")) >> 8 for name in names]
    return column.mapped(table, np.nan)


def compute_response_checksum(block: Block) -> int:
    """Of the block's last value. Fits of one response to the same rows share it."""
    if not block.columns:
        return 0
    numbers, last = _sample_rows(block.rows, 509 * 8, 509), block.columns[-1]
    values = (last if last.ndim == 1 else last[:, -1])[find_row_indices(block.rows, numbers)]
    return int(_to_bits(values) @ (2 * numbers + 1).astype(np.uint64))


def compute_column_checksum(spec: Spec, batch: Batch, rows: Ints | range) -> int:
    """Of the columns in use, in the `rows`, which are numbers of rows in the batch."""
    columns = [batch.columns[name] for name in sorted(spec.columns)]
    widths = [column.shape[1] if getattr(column, "ndim", 1) == 2 else 1 for column in columns]
    numbers = _sample_rows(rows, max(64, _HEAD_CELLS // (sum(widths) or 1)), 2039)
    checksum = _hash_columns(columns, batch, numbers)
    # A fit's loss shows a change in any row of the other columns, but not of these.
    if names := spec.columns_of(spec.keys.get("cluster", ())):
        checksum += _hash_columns([batch.columns[name] for name in names], batch, row_numbers(rows))
    return checksum


def _hash_columns(columns: Sequence[Column], batch: Batch, numbers: Ints) -> int:
    index, by_row = find_row_indices(batch.rows, numbers), (2 * numbers + 1).astype(np.uint64)
    vectors, sums = [], []
    for column in columns if len(numbers) else ():
        part = _encode_as_numbers(column[index])
        if is_sparse(part):
            entries, totals = part.tocoo(), np.zeros(part.shape[1], np.uint64)
            np.add.at(totals, entries.col, _to_bits(entries.data) * by_row[entries.row])
            sums.append(totals)
        elif part.ndim == 2:
            sums.append(by_row @ _to_bits(part))
        else:
            vectors.append(part)
    sums.append(_to_bits(vectors) @ by_row if vectors else by_row[:0])
    by_column = np.concatenate(sums)
    return int(by_column @ (2 * np.arange(len(by_column), dtype=np.uint64) + 1))
