"""The rule by which a column that varies only by rounding is constant."""

from typing import Any

import numpy as np

from betahat.core.arrays import Floats, Mask

# Relative standard deviations. Least squares aliases a float64 column with the intercept at the
# same one. float32 has few digits to spare, so it is allowed only the rounding of a few operations.
_DOUBLE_TOLERANCE = 64 * 2.0**-53
_SINGLE_TOLERANCE = 4 * 2.0**-24


def is_rounding_noise(deviation: Any, mean: Any, is_single: Any) -> Mask:
    """Whether a standard deviation (or half a range) about `mean` is within rounding error.

    `is_single` says that the values were stored as float32. The rule is a ratio, so units do not
    affect it.
    """
    return deviation <= np.where(is_single, _SINGLE_TOLERANCE, _DOUBLE_TOLERANCE) * np.abs(mean)


def is_single_precision(values: Any) -> bool:
    return getattr(values, "dtype", None) in (np.float32, np.float16)


def merge_rounding_ties(values: Floats, is_single: bool) -> Floats:
    """Return `values` with each run that is constant but for rounding set to its minimum.

    Any subset of the rows that is constant but for rounding is then exactly constant.
    """
    ordered = np.sort(values)
    steps = np.diff(ordered)
    is_tied = is_rounding_noise(steps / 2, ordered[1:], is_single)
    if not steps[is_tied].any():
        return values
    starts = np.flatnonzero(np.append(True, ~is_tied))
    minima, maxima = ordered[starts], ordered[np.append(starts[1:], len(ordered)) - 1]
    # A long chain of close values is real variation, densely sampled.
    is_narrow = is_rounding_noise((maxima - minima) / 2, maxima, is_single)
    runs = np.searchsorted(minima, values, side="right") - 1
    return np.where(is_narrow[runs], minima[runs], values)
