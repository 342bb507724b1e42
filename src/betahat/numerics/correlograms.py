"""Autocorrelations, and the tests that are made of them. A gap is NaN."""

import numpy as np

from betahat.core.arrays import Floats


def sample_acf(series: Floats, lags: int) -> Floats:
    """At lags 0 to `lags`. As in R, a lag's divisor is its complete pairs plus the lag."""
    known = np.isfinite(series)
    x = np.where(known, series - series[known].mean(), 0)
    x, counts = x / np.abs(x).max(), known * 1.0
    sums = [
        x[k:] @ x[: len(x) - k] / (counts[k:] @ counts[: len(x) - k] + k) for k in range(lags + 1)
    ]
    return np.clip(np.array(sums) / sums[0], -1, 1)


def partial_from(acf: Floats) -> Floats:
    """At lags 1 onward, by the recursion of Durbin (1960) and Levinson."""
    phi, found = np.zeros(0), []
    for k in range(1, len(acf)):
        found.append((acf[k] - phi @ acf[k - 1 : 0 : -1]) / (1 - phi @ acf[1:k]))
        phi = np.append(phi - found[-1] * phi[::-1], found[-1])
    return np.array(found)


def ljung_box_statistic(series: Floats, lags: int) -> float:
    """Ljung and Box (1978)."""
    size = np.isfinite(series).sum()
    return float(
        size
        * (size + 2)
        * (sample_acf(series, lags)[1:] ** 2 / (size - np.arange(1, lags + 1))).sum()
    )


def wanders(series: Floats) -> bool:
    """Whether the test of Kwiatkowski, Phillips, Schmidt and Shin (1992) rejects a steady level at
    5%."""
    x = series[np.isfinite(series)]
    if len(x) < 5 or not np.ptp(x):
        return False
    x = (x - x.mean()) / np.ptp(x)
    lags, sums = int(3 * np.sqrt(len(x)) / 13), np.cumsum(x)
    long_run = x @ x + 2 * sum((1 - k / (lags + 1)) * (x[k:] @ x[:-k]) for k in range(1, lags + 1))
    return bool(sums @ sums / len(x) > 0.463 * long_run)
