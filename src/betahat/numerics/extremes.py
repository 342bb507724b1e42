"""The two ends of a fit's range: a scale against which values are extreme, and rounding errors."""

import numpy as np

from betahat.core.arrays import Floats
from betahat.numerics.block import Block
from betahat.numerics.combinations import magnitudes, plain_combination
from betahat.numerics.layout import Layout

_SAMPLE_SIZE = 1000


def estimate_location_scale(values: Floats) -> tuple[float, float]:
    """Return a rough median of `values`, and their median absolute deviation.

    Where many values are tied, the scale is the lower quartile of the nonzero deviations, so it is
    0 only for a constant.
    """
    sample = _subsample(values)
    center = float(np.partition(sample, len(sample) // 2)[len(sample) // 2])
    distances = np.abs(sample[sample != center] - center)
    if 2 * len(distances) > len(sample):
        index = max(len(distances) - len(sample) // 2 - 1, len(distances) // 4)
        return center, float(np.partition(distances, index)[index])
    distances = np.abs(_subsample(values[values != center]) - center)
    if not len(distances):
        return center, 0.0
    scale = float(np.partition(distances, len(distances) // 4)[len(distances) // 4])
    # A constant with one code in it has no scale but its own size.
    return center, min(scale, abs(center) or scale) if np.ptp(distances) == 0 else scale


def _subsample(values: Floats) -> Floats:
    if len(values) <= _SAMPLE_SIZE:
        return values
    # Multiples of the golden ratio are spread evenly, and follow no period in the rows.
    fractions = np.arange(_SAMPLE_SIZE) * 0.6180339887498949 % 1
    return values[(fractions * len(values)).astype(np.int64)]


def compute_rounding_errors(block: Block, layout: Layout, coefficients: Floats) -> Floats:
    """Return, for each row, the size of weighted residual that the rounding of its stored values
    can cause."""
    # The terms' sizes stand for the response's, so that an outlier cannot raise the result.
    roundoff = layout.stored_roundoff()
    multipliers = np.append(np.abs(coefficients) * (roundoff[:-1] + roundoff[-1]), 0)
    full = np.abs(layout.expand(multipliers[:, None]))
    errors = plain_combination(magnitudes(block), layout, full)[0]
    errors += roundoff[-1] * np.abs(block.extras.get("offset", 0))
    return errors if block.weights is None else errors * np.sqrt(block.weights)
