"""The moments kernel: weighted sums of products of columns, overall and by cell."""

import numpy as np

from betahat.core.arrays import Floats, Ints
from betahat.numerics.compiled.jit import inlined, kernel
from betahat.numerics.compiled.packing import FIRST, LOW, cache_lines, pack
from betahat.numerics.compiled.vectors import (
    LANES,
    add_totals,
    fma,
    load,
    multiply,
    pointer,
    prefetch,
    splat,
    store,
)

# The fields of a tally: one table with a row for each cell and a column for each pair.
CODES, TABLE_START, CELLS, PAIRS_START, PAIRS = range(5)


@kernel
def pack_weighted(
    strips: Ints, shift: Floats, weights: Floats, start: int, rows: int, buffer: Floats
) -> int:
    """Pack rows, each times the root of its weight. Empty `weights` stand for ones."""
    padded = pack(strips, shift, start, rows, buffer)
    for s in range(len(strips)):
        if strips[s, LOW]:
            low, target = pointer(strips[s, LOW] + 8 * start, np.float64), buffer[strips[s, FIRST]]
            for i in range(rows):
                target[i] += low[i]
    if len(weights):
        roots, own = buffer[0], weights[start : start + rows]
        for i in range(rows):
            roots[i] = np.sqrt(own[i])
        for j in range(1, len(shift)):
            at = j * buffer.shape[1]
            for i in range(0, padded, LANES):
                store(buffer, at + i, multiply(load(buffer, at + i), load(buffer, i)))
    return padded


@inlined
def _tile(buffer: Floats, rows: int, j: int, k: int, gram: Floats) -> None:
    """Three columns from `j` against four from `k`: twelve sums that stay in registers."""
    pitch = buffer.shape[1]
    a, b = j * pitch, k * pitch
    s00 = s01 = s02 = s03 = s10 = s11 = s12 = s13 = s20 = s21 = s22 = s23 = splat(0.0)
    for i in range(0, rows, LANES):
        x0 = load(buffer, a + i)
        x1 = load(buffer, a + pitch + i)
        x2 = load(buffer, a + 2 * pitch + i)
        y = load(buffer, b + i)
        s00, s10, s20 = fma(x0, y, s00), fma(x1, y, s10), fma(x2, y, s20)
        y = load(buffer, b + pitch + i)
        s01, s11, s21 = fma(x0, y, s01), fma(x1, y, s11), fma(x2, y, s21)
        y = load(buffer, b + 2 * pitch + i)
        s02, s12, s22 = fma(x0, y, s02), fma(x1, y, s12), fma(x2, y, s22)
        y = load(buffer, b + 3 * pitch + i)
        s03, s13, s23 = fma(x0, y, s03), fma(x1, y, s13), fma(x2, y, s23)
    side = gram.shape[1]
    add_totals(gram, j * side + k, s00, s01, s02, s03)
    add_totals(gram, (j + 1) * side + k, s10, s11, s12, s13)
    add_totals(gram, (j + 2) * side + k, s20, s21, s22, s23)


@kernel
def add_gram(
    buffer: Floats, rows: int, width: int, leading: int, gram: Floats, lines: Ints, ahead: int
) -> None:
    """Add to the upper triangle of the first `leading` rows of `gram`.

    Between tiles it asks for the `lines` of row `ahead`, so that memory and arithmetic overlap.
    """
    tiles = 0
    for j in range(0, leading, 3):
        tiles += (width - j + 3) // 4
    share, asked = len(lines) // tiles + 1, 0
    for j in range(0, leading, 3):
        for k in range(j, width, 4):
            for line in range(asked, min(asked + share, len(lines))):
                prefetch(lines[line, 0] + ahead * lines[line, 1])
            asked += share
            _tile(buffer, rows, j, k, gram)


@kernel
def add_by_cell(
    buffer: Floats, start: int, rows: int, tallies: Ints, pairs: Ints, tables: Floats
) -> None:
    for t in range(len(tallies)):
        codes = pointer(tallies[t, CODES] + 4 * start, np.int32)
        count = tallies[t, PAIRS]
        # Two pairs at a time share the cell's address, and overlap their waits on it.
        for p in range(0, count, 2):
            table = pointer(tables.ctypes.data + 8 * (tallies[t, TABLE_START] + p), np.float64)
            pair = tallies[t, PAIRS_START] + p
            a, b = buffer[pairs[pair, 0]], buffer[pairs[pair, 1]]
            if p + 1 == count:
                for i in range(rows):
                    table[codes[i] * count] += a[i] * b[i]
                continue
            c, d = buffer[pairs[pair + 1, 0]], buffer[pairs[pair + 1, 1]]
            for i in range(rows):
                at = codes[i] * count
                table[at] += a[i] * b[i]
                table[at + 1] += c[i] * d[i]


@inlined
def _drain(recent: Floats, totals: Floats) -> None:
    for i in range(len(recent)):
        totals[i] += recent[i]
        recent[i] = 0.0


@kernel
def accumulate(
    strips: Ints,
    shift: Floats,
    weights: Floats,
    size: int,
    buffer: Floats,
    leading: int,
    gram: Floats,
    tallies: Ints,
    pairs: Ints,
    tables: Floats,
) -> None:
    """Add `size` rows to `gram` and to the `tables`, a buffer at a time."""
    chunk = buffer.shape[1] - 8
    lines = cache_lines(strips, chunk)
    # Sums go through a second level, so that no long run of additions piles up rounding.
    recent_gram = np.zeros_like(gram)
    period = 16 + 8 * len(tables) // (chunk * max(len(pairs), 1))
    direct = period * chunk >= size
    recent = tables if direct else np.zeros_like(tables)
    for step, start in enumerate(range(0, size, chunk)):
        rows = min(chunk, size - start)
        last = start + rows == size
        padded = pack_weighted(strips, shift, weights, start, rows, buffer)
        if leading:
            add_gram(buffer, padded, len(shift), leading, recent_gram, lines, start + chunk)
            if last or step % 32 == 31:
                _drain(recent_gram.reshape(-1), gram.reshape(-1))
        add_by_cell(buffer, start, rows, tallies, pairs, recent)
        if not direct and (last or step % period == period - 1):
            _drain(recent, tables)
