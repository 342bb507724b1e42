"""The frequencies of an equation's periodic terms: candidates from the data, and their aliases."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from betahat.core.arrays import Floats
from betahat.models.curve.structure import Oscillation, Structure

_MAX_GRID_SIZE = 1 << 20
_PEAK_COUNT = 8


def find_spacing(values: Floats, density: float = 1.0) -> tuple[float, bool]:
    """Return the step of the even grid that `values` lie on, perhaps with gaps, and True; or else
    their typical spacing and False. They are a sample of `density` times as many."""
    gaps = np.diff(np.unique(values))
    gaps = gaps[gaps > 1e-9 * gaps.sum()]
    if not len(gaps):
        return 1.0, False
    for divisor in range(1, 7):
        step = gaps[gaps < 1.25 * gaps.min()].mean() / divisor
        step = gaps.sum() / (counts := np.rint(gaps / step)).sum()
        # Dates of months are nearly even, but finer grids would fit any values that well.
        tolerance = 0.1 if divisor == 1 else 1e-3
        if np.abs(gaps / step - counts).max() < tolerance and counts.mean() < 100 * density:
            return float(step), True
    return float(np.median(gaps)) / density, False


def find_peak_frequencies(x: Floats, y: Floats, density: float) -> Floats:
    """Return the angular frequencies of the highest peaks in the periodogram of `y` less its trend,
    highest first. On an even grid they are below the Nyquist frequency."""
    step, is_even = find_spacing(x, density)
    # Uneven values are rounded to a finer grid, and show frequencies above their typical Nyquist's.
    step = max(step if is_even else step / 8, np.ptp(x) / _MAX_GRID_SIZE)
    positions = (x - x.min()) / step
    y = y / (np.abs(y).max() or 1)
    trend = np.column_stack([np.ones(len(x)), positions / (positions.max() or 1)])
    sums = np.bincount(
        np.rint(positions).astype(np.int64), y - trend @ np.linalg.lstsq(trend, y)[0]
    )
    size = 4 << len(sums).bit_length()
    heights = np.abs(np.fft.rfft(sums, size))[: size // (2 if is_even else 8)]
    padded = np.pad(heights, 1)
    peaks = np.flatnonzero((heights >= padded[:-2]) & (heights >= padded[2:]))
    return np.maximum(peaks[np.argsort(-heights[peaks])[:_PEAK_COUNT]], 1) * (
        2 * np.pi / size / step
    )


def solve_frequency(
    structure: Structure, oscillation: Oscillation, row: Sequence[Any], points: Floats, slopes: Any
) -> Any:
    """Return the value of the frequency parameter at which the angle has `slopes`. The slope is
    taken to be a power of that parameter, as it is of a frequency, a period or a stiffness."""
    doubled = points.copy()
    doubled[..., oscillation.frequency] *= 2
    current, changed = (structure.evaluate(oscillation.slope, row, p) for p in (points, doubled))
    ratios, powers = slopes / current, np.log2(changed / current)
    return points[..., oscillation.frequency] * np.sign(ratios) * np.abs(ratios) ** (1 / powers)
