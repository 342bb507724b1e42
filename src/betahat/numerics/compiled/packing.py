"""Copy a few rows of any columns into a cache-sized buffer, as shifted float64.

Columns are described by address, so one compiled function reads every layout and storage type
in place. The caller keeps the arrays alive.
"""

from typing import Any

import numpy as np

from betahat.core.arrays import Array, Floats, Ints
from betahat.numerics.compiled.jit import inlined, kernel
from betahat.numerics.compiled.vectors import LANES, pointer, transpose_square

_CODES = {
    np.dtype(name): code for code, name in enumerate(["f8", "f4", "i8", "i4", "i2", "i1", "u1"])
}
_CODES[np.dtype(bool)] = _CODES[np.dtype("u1")]
# The fields of a strip: neighbouring columns of one array.
ADDRESS, ROW_STEP, COLUMN_STEP, STORAGE, ITEM_SIZE, FIRST, COUNT, LOW = range(8)
_LINE = 64


def describe(columns: list[Array], lows: dict[int, Floats]) -> tuple[Ints, list[Array]]:
    """The table of strips, and the arrays that its addresses point into."""
    strips, alive, first = [], [], 1
    for column in columns:
        if column.dtype not in _CODES or not column.flags.aligned:
            column = column.astype(np.float64)
        low = 0
        if first in lows:
            alive.append(np.ascontiguousarray(lows[first]))
            low = alive[-1].ctypes.data
        alive.append(column)
        count = column.shape[1] if column.ndim == 2 else 1
        strides = (column.strides[0], column.strides[-1])
        storage = (_CODES[column.dtype], column.itemsize)
        strips.append((column.ctypes.data, *strides, *storage, first, count, low))
        first += count
    return np.array(strips, dtype=np.int64).reshape(-1, 8), alive


def new_buffer(width: int, rows: int) -> Floats:
    """A line-aligned buffer with a row for each column, and spare rows for whole tiles.

    The odd pitch keeps the columns from competing for the same cache sets.
    """
    shape = (width + 6, rows + 8)
    space = np.zeros(shape[0] * shape[1] + 8)
    start = -space.ctypes.data % _LINE // 8
    return space[start : start + shape[0] * shape[1]].reshape(shape)


@inlined
def _copy(source: Any, step: int, rows: int, centre: float, target: Floats) -> None:
    if step == 1:
        for i in range(rows):
            target[i] = source[i] - centre
    else:
        for i in range(rows):
            target[i] = source[i * step] - centre


@inlined
def _transpose(
    source: Any, step: int, rows: int, first: int, count: int, shift: Floats, buffer: Floats
) -> None:
    pitch = buffer.shape[1]
    # The last square of each direction overlaps the one before it.
    for i in range(0, rows, 8):
        upper, lower = min(i, rows - 4), min(i + 4, rows - 4)
        for j in range(0, count, 4):
            left = min(j, count - 4)
            at = first + left
            transpose_square(
                source, upper * step + left, step, shift, at, buffer, at * pitch + upper
            )
            transpose_square(
                source, lower * step + left, step, shift, at, buffer, at * pitch + lower
            )


@kernel
def pack(strips: Ints, shift: Floats, start: int, rows: int, buffer: Floats) -> int:
    """Fill the buffer from row `start` on. Returns the rows padded with zeros to whole vectors."""
    for i in range(rows):
        buffer[0, i] = 1.0
    width = 1
    for s in range(len(strips)):
        storage, size = strips[s, STORAGE], strips[s, ITEM_SIZE]
        first, count = strips[s, FIRST], strips[s, COUNT]
        origin = strips[s, ADDRESS] + start * strips[s, ROW_STEP]
        step = strips[s, ROW_STEP] // size
        width = first + count
        if storage <= 1 and count >= 4 and rows >= 4 and strips[s, COLUMN_STEP] == size:
            if storage == 0:
                _transpose(pointer(origin, np.float64), step, rows, first, count, shift, buffer)
            else:
                _transpose(pointer(origin, np.float32), step, rows, first, count, shift, buffer)
            continue
        for j in range(count):
            address = origin + j * strips[s, COLUMN_STEP]
            centre, target = shift[first + j], buffer[first + j]
            if storage == 0:
                _copy(pointer(address, np.float64), step, rows, centre, target)
            elif storage == 1:
                _copy(pointer(address, np.float32), step, rows, centre, target)
            elif storage == 2:
                _copy(pointer(address, np.int64), step, rows, centre, target)
            elif storage == 3:
                _copy(pointer(address, np.int32), step, rows, centre, target)
            elif storage == 4:
                _copy(pointer(address, np.int16), step, rows, centre, target)
            elif storage == 5:
                _copy(pointer(address, np.int8), step, rows, centre, target)
            else:
                _copy(pointer(address, np.uint8), step, rows, centre, target)
    padded = (rows + LANES - 1) // LANES * LANES
    for i in range(rows, padded):
        for j in range(width):
            buffer[j, i] = 0.0
    return padded


@kernel
def cache_lines(strips: Ints, rows: int) -> Ints:
    """For each line that the first `rows` rows lie in: its address, and its step for each row."""
    lines = np.empty((rows * (1 + strips[:, COUNT].sum()) // 4 + 8, 2), np.int64)
    found = 0
    for s in range(len(strips)):
        step, size, count = strips[s, ROW_STEP], strips[s, ITEM_SIZE], strips[s, COUNT]
        if step != size and step > 2 * size * count:
            continue
        for j in range(count if step == size else 1):
            for offset in range(0, rows * step, _LINE):
                if found < len(lines):
                    lines[found, 0] = strips[s, ADDRESS] + j * strips[s, COLUMN_STEP] + offset
                    lines[found, 1] = step
                    found += 1
    return lines[:found]
