"""The strength of a series' seasonal pattern. A gap is NaN."""

import numpy as np

from betahat.core.arrays import Floats
lazy from betahat.numerics.compiled.loess import smooth_loess

# The strength above which `forecast::nsdiffs` takes a seasonal difference, by its documentation.
STRONG_SEASONALITY = 0.64
_SEASONAL_WINDOW = 11


def _interpolate_gaps(series: Floats) -> Floats:
    known = np.flatnonzero(np.isfinite(series))
    return np.interp(np.arange(len(series)), known, series[known]) if len(known) else series


def _decompose_stl(series: Floats, period: int) -> tuple[Floats, Floats]:
    """Return the seasonal and trend components, by two inner iterations of STL without robustness
    weights (Cleveland, Cleveland, McRae and Terpenning, 1990)."""
    trend_window = int(np.ceil(1.5 * period / (1 - 1.5 / _SEASONAL_WINDOW))) | 1
    low_pass_weights = np.convolve(np.convolve(np.ones(period), np.ones(period)), np.ones(3))
    trend, cycles = np.zeros(len(series)), np.empty(len(series) + 2 * period)
    for _ in range(2):
        for season in range(period):
            detrended = series[season::period] - trend[season::period]
            cycles[season::period] = smooth_loess(detrended, _SEASONAL_WINDOW, 0, 1)
        low_pass = np.convolve(cycles, low_pass_weights / low_pass_weights.sum(), "valid")
        seasonal = cycles[period:-period] - smooth_loess(low_pass, period | 1, 1, 0)
        trend = smooth_loess(series - seasonal, trend_window, 1, 0)
    return seasonal, trend


def compute_seasonal_strength(series: Floats, period: int) -> float:
    """Return the share of the detrended variance that is seasonal (Wang, Smith and Hyndman, 2006);
    0 unless `series` has more than two periods of values."""
    known = np.isfinite(series)
    if known.sum() <= 2 * period or not (spread := np.ptp(series[known])):
        return 0.0
    filled = (series - series[known].mean()) / spread
    if not known.all():
        for season in range(period):
            filled[season::period] = _interpolate_gaps(filled[season::period])
        filled = _interpolate_gaps(filled)
    seasonal, trend = _decompose_stl(filled, period)
    detrended = filled - trend
    return float(1 - (detrended - seasonal)[known].var() / detrended[known].var())
