"""Loess on evenly spaced points, as STL uses it."""

import numpy as np

from betahat.core.arrays import Floats
from betahat.numerics.compiled.jit import reordered


@reordered
def smooth_loess(values: Floats, window: int, degree: int, margin: int) -> Floats:
    """Return the local fit of `degree` 0 or 1, with tricube weights on the `window` nearest values,
    at each index from `-margin` to `len(values) + margin - 1`."""
    count = min(window, len(values))
    smoothed = np.empty(len(values) + 2 * margin)
    for center in range(-margin, len(values) + margin):
        first = min(max(center - window // 2, 0), len(values) - count)
        radius = max(center - first, first + count - 1 - center) + (window - count) // 2
        sum_w = sum_wx = sum_wxx = sum_wy = sum_wxy = 0.0
        for i in range(first, first + count):
            x = (i - center) / radius
            weight = (1 - abs(x) ** 3) ** 3
            sum_w += weight
            sum_wx += weight * x
            sum_wxx += weight * x * x
            sum_wy += weight * values[i]
            sum_wxy += weight * x * values[i]
        determinant = sum_w * sum_wxx - sum_wx * sum_wx
        if degree and determinant > 1e-10:
            smoothed[center + margin] = (sum_wxx * sum_wy - sum_wx * sum_wxy) / determinant
        else:
            smoothed[center + margin] = sum_wy / sum_w
    return smoothed
