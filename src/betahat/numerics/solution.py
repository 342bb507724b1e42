"""What a least-squares solver returns."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from betahat.core.arrays import Floats, Ints, Mask
from betahat.numerics.basis import Basis
from betahat.numerics.block import Block
from betahat.numerics.doubled import Doubled


@dataclass(frozen=True)
class Whitening:
    """A way from a block to orthonormal columns, for sandwiches and leverages.

    With `prepare(block)` in `basis`, the working columns times `factor` are orthonormal over all
    the rows. `coefficients` are the solution on the prepared block's own design columns.
    """

    basis: Basis
    factor: Floats
    coefficients: Doubled
    prepare: Callable[[Block], Block] | None = None
    # The part of each row's leverage that absorbed factors give, if it is known.
    absorbed_leverage: Callable[[Block], Floats] | None = None


@dataclass(frozen=True)
class Solution:
    # A row for each response; zero at aliased columns.
    coefficients: Doubled
    # The columns that have no estimate.
    aliased: Mask
    # A row for each direction in which the coefficients can move and leave the fit as it is.
    null: Floats
    # `root @ root.T` is the inverse of X'WX on the `covered` columns.
    root: Floats
    covered: Ints
    rank: int
    # The root mean square of each design column, and of the last response.
    sizes: Floats
    response_size: float
    # For each response, the root of a weighted sum of squares: residual, centred and uncentred.
    residual_norms: Floats
    centred_norms: Floats
    response_norms: Floats
    residual_correlation: Floats
    # The responses whose residuals are no larger than the rounding of the data.
    perfect: Mask
    # The columns that would be aliased if float32 columns were only as good as their last digit.
    fragile: Ints
    method: str
    passes: int
    trusted: bool
    whitening: Whitening
    absorbed: tuple[slice, ...] = ()


def residual_combinations(coefficients: Doubled) -> Doubled:
    """Coefficients on the design columns and the responses that give the residuals."""
    identity = np.eye(len(coefficients.high))
    return Doubled(
        np.hstack([-coefficients.high, identity]), np.hstack([-coefficients.low, 0 * identity])
    )
