"""Links, as the mean and its first two derivatives in the linear predictor."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from betahat.core.arrays import Floats

Function = Callable[[Floats], Floats]


class Link(NamedTuple):
    of_mean: Function
    mean: Function
    # Of the predictor and the mean: the first derivative, and the second over the first.
    slope: Callable[[Floats, Floats], Floats]
    bend: Callable[[Floats, Floats], Floats]
    # One less the mean, which subtraction would lose near 1.
    complement: Function | None = None


def _logistic(eta: Floats) -> Floats:
    return 1 / (1 + np.exp(-eta))


LINKS = {
    "identity": Link(
        lambda mu: mu, lambda eta: eta, lambda eta, mu: np.ones_like(mu), lambda eta, mu: 0 * mu
    ),
    "log": Link(
        np.log,
        np.exp,
        lambda eta, mu: mu,
        lambda eta, mu: np.ones_like(mu),
        lambda eta: -np.expm1(eta),
    ),
    "sqrt": Link(
        np.sqrt,
        lambda eta: np.where(eta >= 0, eta**2, np.nan),
        lambda eta, mu: 2 * eta,
        lambda eta, mu: 1 / eta,
    ),
    "inverse": Link(
        lambda mu: 1 / mu, lambda eta: 1 / eta, lambda eta, mu: -(mu**2), lambda eta, mu: -2 * mu
    ),
    "inverse_squared": Link(
        lambda mu: mu**-2,
        lambda eta: eta**-0.5,
        lambda eta, mu: -(mu**3) / 2,
        lambda eta, mu: -1.5 * mu**2,
    ),
    "logit": Link(
        special.logit,
        _logistic,
        lambda eta, mu: mu * _logistic(-eta),
        lambda eta, mu: 1 - 2 * mu,
        lambda eta: _logistic(-eta),
    ),
    "probit": Link(
        special.ndtri,
        special.ndtr,
        lambda eta, mu: np.exp(-(eta**2) / 2) / np.sqrt(2 * np.pi),
        lambda eta, mu: -eta,
        lambda eta: special.ndtr(-eta),
    ),
    "cloglog": Link(
        lambda mu: np.log(-np.log1p(-mu)),
        lambda eta: -np.expm1(-np.exp(eta)),
        lambda eta, mu: np.exp(eta - np.exp(eta)),
        lambda eta, mu: -np.expm1(np.minimum(eta, 700)),
        lambda eta: np.exp(-np.exp(eta)),
    ),
    "cauchit": Link(
        lambda mu: np.tan(np.pi * (mu - 0.5)),
        lambda eta: np.arctan2(1, -eta) / np.pi,
        lambda eta, mu: 1 / (np.pi * (1 + eta**2)),
        lambda eta, mu: -2 * eta / (1 + eta**2),
        lambda eta: np.arctan2(1, eta) / np.pi,
    ),
}
