"""Working units: powers of two that keep squares and products within the range of float64.

A value in the data's units is its working value times 2 to its exponent. The conversion is exact,
and every exponent is zero for data of ordinary magnitude.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from betahat.core.arrays import Floats, Ints, Mask
from betahat.core.errors import BetahatError
from betahat.numerics.basis import Scaling
from betahat.numerics.block import Block, Mapped, Passes
from betahat.numerics.constancy import is_single_precision
from betahat.numerics.layout import Layout
from betahat.numerics.matrices import has_intercept

# A product of eight values within 2 to plus or minus this is still a normal float64.
_SAFE_EXPONENT = 60
_SMALLEST_NORMAL = np.finfo(float).tiny


def is_safe_magnitude(magnitudes: Floats) -> bool:
    """False for zero too, which may be an underflow."""
    return bool(((magnitudes > 2.0**-_SAFE_EXPONENT) & (magnitudes < 2.0**_SAFE_EXPONENT)).all())


def choose_exponents(magnitudes: Any) -> Ints:
    """Even exponents, so that square roots convert exactly; zero where a magnitude is safe."""
    exponents = np.frexp(magnitudes)[1].astype(np.int64) // 2 * 2
    return np.where(np.abs(exponents) < _SAFE_EXPONENT, 0, exponents)


def scale_by_power_of_two(values: Any, exponents: Any) -> Floats:
    """`values * 2**exponents`, for exponents that may be fractional or beyond float64's range."""
    whole = np.floor(exponents)
    return np.ldexp(values * 2.0 ** (exponents - whole), whole.astype(np.int64))


def restore_statistic(values: Any, exponents: Any) -> Floats:
    """Convert to the data's units, with NaN where the result overflows or underflows."""
    if not np.any(exponents):
        return values
    restored = scale_by_power_of_two(values, exponents)
    is_lost = np.isinf(restored) | ((np.abs(restored) < _SMALLEST_NORMAL) & (values != 0))
    return np.where(is_lost, np.nan, restored)


def restore_coefficients(coefficients: Floats, exponents: Ints, names: list[str]) -> Floats:
    """Convert to the data's units, or raise. The last axis has an entry for each of `names`."""
    if not exponents.any():
        return coefficients
    leading_axes = tuple(range(coefficients.ndim - exponents.ndim))
    is_lost = np.isnan(restore_statistic(np.abs(coefficients).max(axis=leading_axes), exponents))
    if is_lost.any():
        name = names[np.nonzero(is_lost)[-1][0]]
        raise BetahatError(
            f"The coefficient of {name!r} is outside the range of float64 in these units. "
            "Rescale that column or the response."
        )
    return np.ldexp(coefficients, exponents)


def _compute_maxima(block: Block) -> Floats:
    """Of the absolute sparse columns, then the weights (in the constant's place) and the values."""
    maxima = np.abs(block.values()).max(axis=1)
    maxima[0] = 1.0 if block.weights is None else block.weights.max()
    if block.sparse is None:
        return maxima
    entries, sparse_maxima = block.sparse.tocsr(), np.zeros(block.sparse.shape[1])
    np.maximum.at(sparse_maxima, entries.indices, np.abs(entries.data, dtype=float))
    return np.append(sparse_maxima, maxima)


@dataclass(frozen=True, eq=False)
class Rescaling:
    """Converts a block to working units."""

    dense: Scaling
    sparse_exponents: Ints

    @classmethod
    def measure(cls, passes: Passes, layout: Layout) -> Rescaling | None:
        """From one pass over the rows; None if no conversion is needed."""
        exponents = choose_exponents(passes.reduce(_compute_maxima, lambda a, b: np.maximum(a, b)))
        if not exponents.any():
            return None
        sparse_exponents, (weight_exponent,), values = np.split(
            exponents, [layout.sparse, layout.sparse + 1]
        )
        return cls(Scaling(np.append(0, values), int(weight_exponent) // 2), sparse_exponents)

    def __call__(self, block: Block) -> Block:
        block = self.dense(block)
        if not self.sparse_exponents.any():
            return block
        matrix = block.sparse.tocsr().astype(float)
        matrix.data = np.ldexp(matrix.data, -self.sparse_exponents[matrix.indices])
        return replace(block, sparse=matrix)


@dataclass(frozen=True, eq=False)
class Units:
    """The exponents of the predictors (without the intercept), the responses and the weights."""

    columns: Ints
    responses: Ints
    weight: int = 0
    # For the columns and then the responses: whether they were stored as float32.
    is_single: Mask | bool = False
    rescaling: Rescaling | None = None

    @classmethod
    def from_layout(cls, layout: Layout, sample: Block, rescaling: Rescaling | None) -> Units:
        first = int(has_intercept(layout))
        values, count = layout.value_of[first:], layout.predictors - first
        single_values = [*layout.single, *[-1] * is_single_precision(sample.sparse)]
        is_single = np.isin(values, single_values) if single_values else False
        if rescaling is None:
            return cls(np.zeros(count, int), np.zeros(layout.responses, int), 0, is_single)
        if (layout.width, layout.sparse) != (
            len(rescaling.dense.exponents),
            len(rescaling.sparse_exponents),
        ):
            raise BetahatError(
                "The folds learn different columns, and some values are too large or too small "
                "to square. Rescale the data."
            )
        exponents = layout.per_column(rescaling.dense.exponents)[first:]
        sparse_indices = layout.pick[first:][values < 0] - (layout.starts[-1] - layout.sparse)
        exponents[values < 0] = rescaling.sparse_exponents[sparse_indices]
        weight = 2 * rescaling.dense.weight_exponent
        return cls(exponents[:count], exponents[count:], weight, is_single, rescaling)

    def convert_passes(self, passes: Passes) -> Passes:
        return passes if self.rescaling is None else Mapped(passes, self.rescaling)

    def get_coefficient_exponents(self, predictor_exponents: Ints) -> Ints:
        """By response, and intercept then column, given each linear predictor's exponent."""
        return predictor_exponents[:, None] - np.append(0, self.columns)

    @property
    def relative_responses(self) -> Floats:
        """Factors that put all the responses in the working units of the largest."""
        return np.ldexp(1.0, self.responses - self.responses.max())
