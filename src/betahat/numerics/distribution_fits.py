"""Densities for maximum likelihood: each a log-density, its gradient and a start."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from betahat.core.arrays import Floats, Mask

_LOG_ROOT_TAU = 0.5 * np.log(2 * np.pi)


class Summary(NamedTuple):
    """Of the values, and of their logarithms."""

    mean: float
    deviation: float
    log_mean: float
    log_deviation: float
    median: float
    mad: float


class Distribution(NamedTuple):
    parameters: tuple[str, ...]
    support: str
    outside: Callable[[Floats], Mask]
    log_density: Callable[..., Floats]
    gradient: Callable[..., list[Floats]]
    start: Callable[[Summary], list[float]]
    # Whether the first parameter is a location, with the second as its scale. All else is positive.
    located: bool = False


def _normal(x: Floats, mean: float, sd: float) -> Floats:
    return -0.5 * ((x - mean) / sd) ** 2 - np.log(sd) - _LOG_ROOT_TAU


def _normal_gradient(x: Floats, mean: float, sd: float) -> list[Floats]:
    z = (x - mean) / sd
    return [z / sd, (z * z - 1) / sd]


def _weibull_gradient(x: Floats, shape: float, scale: float) -> list[Floats]:
    logs = np.log(x / scale)
    excess = np.expm1(shape * logs)
    return [1 / shape - logs * excess, shape / scale * excess]


def _student(x: Floats, location: float, scale: float, df: float) -> Floats:
    kernel = (df + 1) / 2 * np.log1p(((x - location) / scale) ** 2 / df)
    return -special.betaln(0.5, df / 2) - 0.5 * np.log(df) - np.log(scale) - kernel


def _student_gradient(x: Floats, location: float, scale: float, df: float) -> list[Floats]:
    z = (x - location) / scale
    pull = (df + 1) * z / (df + z * z)
    constant = special.digamma((df + 1) / 2) - special.digamma(df / 2)
    return [
        pull / scale,
        (pull * z - 1) / scale,
        (constant - np.log1p(z * z / df) + (pull * z - 1) / df) / 2,
    ]


def _gamma_start(summary: Summary) -> list[float]:
    """The maximum itself (Minka, 2002), unless the values are too alike for its equation."""
    gap, shape = np.log(summary.mean) - summary.log_mean, (summary.mean / summary.deviation) ** 2
    for _ in range(8 if gap > 1e-4 else 0):
        slope = shape - shape**2 * special.polygamma(1, shape)
        shape = 1 / (1 / shape + (np.log(shape) - special.digamma(shape) - gap) / slope)
    return [shape, shape / summary.mean]


def _anything(x: Floats) -> Any:
    return np.zeros(len(x), bool)


DISTRIBUTIONS = {
    "normal": Distribution(
        ("mean", "sd"),
        "finite",
        _anything,
        _normal,
        _normal_gradient,
        lambda s: [s.mean, s.deviation],
        True,
    ),
    "lognormal": Distribution(
        ("meanlog", "sdlog"),
        "more than zero",
        lambda x: x <= 0,
        lambda x, mean, sd: _normal(np.log(x), mean, sd) - np.log(x),
        lambda x, mean, sd: _normal_gradient(np.log(x), mean, sd),
        lambda s: [s.log_mean, s.log_deviation],
        True,
    ),
    "exponential": Distribution(
        ("rate",),
        "zero or more",
        lambda x: x < 0,
        lambda x, rate: np.log(rate) - rate * x,
        lambda x, rate: [1 / rate - x],
        lambda s: [1 / s.mean],
    ),
    "gamma": Distribution(
        ("shape", "rate"),
        "more than zero",
        lambda x: x <= 0,
        lambda x, shape, rate: (
            (shape - 1) * np.log(rate * x) - rate * x + (np.log(rate) - special.gammaln(shape))
        ),
        lambda x, shape, rate: [np.log(rate * x) - special.digamma(shape), shape / rate - x],
        _gamma_start,
    ),
    "weibull": Distribution(
        ("shape", "scale"),
        "more than zero",
        lambda x: x <= 0,
        lambda x, shape, scale: (
            np.log(shape / x) + shape * np.log(x / scale) - (x / scale) ** shape
        ),
        _weibull_gradient,
        # The logarithm of a Weibull variable has a Gumbel distribution.
        lambda s: [
            np.pi / 6**0.5 / s.log_deviation,
            np.exp(s.log_mean + np.euler_gamma * 6**0.5 / np.pi * s.log_deviation),
        ],
    ),
    "t": Distribution(
        ("location", "scale", "df"),
        "finite",
        _anything,
        _student,
        _student_gradient,
        lambda s: [s.median, 1.3 * s.mad or s.deviation, 5.0],
        True,
    ),
    "poisson": Distribution(
        ("mean",),
        "a whole number, zero or more",
        lambda x: (x < 0) | (np.floor(x) < x),
        lambda x, mean: x * np.log(mean) - mean - special.gammaln(x + 1),
        lambda x, mean: [x / mean - 1],
        lambda s: [s.mean],
    ),
}
