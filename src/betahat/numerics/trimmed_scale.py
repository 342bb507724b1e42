"""The factors that make a trimmed scale unbiased for normal errors."""

import numpy as np
from scipy import special

# In small samples a trimmed scale is too low by a power of n (Pison, Van Aelst and Willems, 2002).
# The constants were fitted to the factors that R's ltsReg reports. Each entry has a row for the
# coverages 0.5 and 0.875: with one slope, the bias's log factor and power of n; then with p
# slopes, its factor and power of p at n = 3p^2 and at n = 5p^2.
_SLOPE_BIASES = frozendict(
    {
        # (intercept, reweighted)
        (True, False): (
            (0.630869218, 0.650789250, 0.746945887, 0.562649372, 0.535478049, 0.543323462),
            (0.565065391, 1.030441990, 0.458580154, 1.122360711, 0.267178168, 1.102247878),
        ),
        (True, True): (
            (1.586096542, 1.463401625, 0.773365716, 2.020139964, 0.337571679, 2.020374675),
            (0.391653959, 1.031674875, 0.474174841, 1.396817157, 0.276640353, 1.425432423),
        ),
        (False, False): (
            (-0.018177745, 0.697629772, 0.487338282, 0.405511279, 0.340762058, 0.379723605),
            (-0.310122739, 1.062416159, 0.251778730, 0.883966932, 0.146660023, 0.862929403),
        ),
        (False, True): (
            (0.632985239, 1.403618798, 0.417574780, 1.839588763, 0.175753709, 1.831380950),
            (-0.642240989, 0.926325453, 0.267522856, 1.175599845, 0.161200683, 1.216750199),
        ),
    }
)
# With an intercept alone, the bias of the variance: raw, then reweighted.
_LOCATION_BIASES = (
    ((0.262024212, 0.604756681), (-0.351584647, 1.016465675)),
    ((1.110981434, 1.518289027), (-0.660467768, 0.889395958)),
)


def compute_consistency_factor(fraction: float) -> float:
    """Return a normal's standard deviation over that of its central `fraction`."""
    edge = special.ndtri((1 + fraction) / 2)
    cut = 2 * edge * np.exp(-(edge**2) / 2) / np.sqrt(2 * np.pi) if fraction < 1 else 0.0
    return float((1 - cut / fraction) ** -0.5)


def compute_variance_inflation(fraction: float, cutoff: float) -> float:
    """Return the asymptotic variance, for normal errors, of least squares on the rows within
    `cutoff` of a fit to `fraction` of the rows, over the variance that ignores that selection."""
    inside = 2 * special.ndtr(cutoff) - 1
    # The reweighted fit moves by this multiple of the raw fit's error.
    slope = 2 * cutoff * np.exp(-(cutoff**2) / 2) / np.sqrt(2 * np.pi)
    raw_variance = compute_consistency_factor(fraction) ** 2 / fraction
    return float((inside + slope + slope**2 * raw_variance) / inside)


def _compute_bias(constants: tuple[float, ...], row_count: int, slope_count: int) -> float:
    log_factor, power, *anchors = constants
    if slope_count > 1:
        low, high = np.log(anchors[::2]) - np.log(slope_count) * np.array(anchors[1::2])
        power = (low - high) / np.log(5 / 3)
        log_factor = low + power * np.log(3 * slope_count**2)
    return float(np.exp(log_factor) / row_count**power)


def compute_small_sample_factor(
    row_count: int, slope_count: int, coverage: float, *, intercept: bool, reweighted: bool
) -> float:
    """The bias is linear in `coverage` between the tabulated values, and zero at 1."""
    table = _SLOPE_BIASES[intercept, reweighted] if slope_count else _LOCATION_BIASES[reweighted]
    biases = [_compute_bias(constants, row_count, slope_count) for constants in table]
    bias = np.interp(coverage, [0.5, 0.875, 1], [*biases, 0])
    return float(max(1 - bias, 0.1) ** (-1 if slope_count else -0.5))
