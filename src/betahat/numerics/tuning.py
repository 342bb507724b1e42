"""Sizes at which one route takes over from another. They depend on the data, never on threads."""

# A block with fewer cells runs on NumPy in about a millisecond, which is not worth loading Numba.
COMPILED_CELLS = 1 << 18
# BLAS's rank-k update overtakes our tile at about this many dense columns.
BLAS_COLUMNS = 256
# Rows of the kernel's buffer.
BUFFER_ROWS = 192
# Up to this many cells of the dense design, a fit is polished to the last digit.
POLISHED_CELLS = 1 << 14
# Past this many columns, factors with over `ABSORBED_LEVELS` levels are absorbed.
ABSORBING_COLUMNS = 1_500
ABSORBED_LEVELS = 30


def block_rows(width: int, cells: int = 0) -> int:
    """Rows for one block: enough to outweigh Python's overhead and the block's own summary."""
    return max(
        min(
            max((1 << 22) // (width + 1), 4096, min(24 * width, 1 << 14, (1 << 25) // (width + 1))),
            1 << 18,
        ),
        min(4 * cells, 1 << 20),
    )


def piece_rows(width: int) -> int:
    """Rows that stay in the cache from one reading to the next."""
    return min(max((1 << 19) // width, 2048), 1 << 15)
