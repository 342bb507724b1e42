"""The inverse Cholesky factor, passing over columns that depend on earlier ones."""

import numpy as np

from betahat.core.arrays import Floats

_LAPACK_SIZE = 64


def inverse_factor(matrix: Floats, floors: Floats) -> Floats:
    """Upper-triangular U for which `U.T @ matrix @ U` is the identity.

    A column whose pivot is not above its floor is left out: its row and column of U are zero.
    """
    size = len(matrix)
    if size <= _LAPACK_SIZE:
        try:
            lower = np.linalg.cholesky(matrix)
        except np.linalg.LinAlgError:
            pass
        else:
            if (lower.diagonal() ** 2 > floors).all():
                return np.linalg.inv(lower.T)
        if size == 1:
            return np.zeros((1, 1))
    half = size // 2
    result = np.zeros((size, size))
    first = result[:half, :half] = inverse_factor(matrix[:half, :half], floors[:half])
    explained = first.T @ matrix[:half, half:]
    rest = matrix[half:, half:] - explained.T @ explained
    second = result[half:, half:] = inverse_factor(rest, floors[half:])
    result[:half, half:] = -(first @ (explained @ second))
    return result


def row_norms(matrix: Floats) -> Floats:
    """Euclidean norms along the last axis that neither overflow nor underflow."""
    if matrix.size <= 64:
        return np.hypot.reduce(matrix, axis=-1, initial=0.0)
    norms = np.sqrt(np.einsum("...i,...i->...", matrix, matrix))
    if ((norms > 1e-140) & (norms < 1e140)).all():
        return norms
    return np.hypot.reduce(matrix, axis=-1, initial=0.0)
