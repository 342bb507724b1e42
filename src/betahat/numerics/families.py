"""Exponential families (McCullagh and Nelder, 1989), each a variance function and a deviance."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy import special

from betahat.core.arrays import Floats, Mask

TINY = 1e-300


def _y_log(y: Floats, ratio: Floats) -> Floats:
    """y log(ratio), which is 0 where y is."""
    return y * np.log(np.maximum(ratio, TINY))


def by_count(function: Callable[[Floats], Floats], y: Floats) -> Floats:
    """A costly function of counts, which take few values."""
    whole = y.astype(np.intp)
    return (
        function(np.arange(y.max() + 1))[whole]
        if 0 <= y.min() <= y.max() < len(y) / 4 and (whole == y).all()
        else function(y)
    )


class Family(ABC):
    """In its methods `rest` is 1 - mu, which only the binomial uses."""

    # The links that it may have, the default first; and the one that makes Newton's method
    # Fisher's.
    links: ClassVar[tuple[str, ...]]
    canonical: ClassVar[str | None] = None
    support: ClassVar[str]
    estimates_dispersion: ClassVar[bool] = True

    @abstractmethod
    def variance(self, mu: Floats, rest: Floats) -> Floats: ...

    @abstractmethod
    def variance_slope(self, mu: Floats) -> Floats | float: ...

    @abstractmethod
    def deviance(self, y: Floats, mu: Floats, rest: Floats) -> Floats:
        """Of each row. NaN where the mean is not one that the family can have."""

    def outside(self, y: Floats) -> Mask:
        return y < 0

    def start(self, y: Floats, mean: float) -> Floats:
        return (y + mean) / 2

    def constant(self, y: Floats, weights: Floats) -> Floats:
        """Each row's part in the log-likelihood that no parameter of the mean changes."""
        return np.zeros_like(y)

    def loglik(self, constant: float, deviance: float, rows: int, weight: float) -> float:
        return constant - deviance / 2


def _normal_loglik(constant: float, deviance: float, count: float) -> float:
    return float(constant - count / 2 * np.log(2 * np.pi * np.e * deviance / count))


class Gaussian(Family):
    links, canonical, support = ("identity", "log", "inverse", "sqrt"), "identity", "finite"

    def variance(self, mu: Floats, rest: Floats) -> Floats:
        return np.ones_like(mu)

    def variance_slope(self, mu: Floats) -> float:
        return 0.0

    def deviance(self, y: Floats, mu: Floats, rest: Floats) -> Floats:
        return (y - mu) ** 2

    def outside(self, y: Floats) -> Mask:
        return np.zeros(len(y), bool)

    def constant(self, y: Floats, weights: Floats) -> Floats:
        return np.log(weights) / 2

    def loglik(self, constant: float, deviance: float, rows: int, weight: float) -> float:
        return _normal_loglik(constant, deviance, rows)


class Binomial(Family):
    """The response is a proportion, and its weight includes the number of trials."""

    links, canonical = ("logit", "probit", "cloglog", "cauchit", "log", "identity"), "logit"
    support, estimates_dispersion = (
        "0 or 1, or a proportion between them (for counts of successes, give trials=)",
        False,
    )

    def variance(self, mu: Floats, rest: Floats) -> Floats:
        return mu * rest

    def variance_slope(self, mu: Floats) -> Floats:
        return 1 - 2 * mu

    def deviance(self, y: Floats, mu: Floats, rest: Floats) -> Floats:
        # log1p keeps the digits of a rare event's complement, which many trials would magnify.
        excess = ((1 - y) * mu - y * rest) / np.maximum(rest, TINY)
        halves = _y_log(y, y / np.maximum(mu, TINY))
        halves += (1 - y) * np.log1p(np.maximum(excess, 2.0**-53 - 1))
        return np.where(mu * rest < 0, np.nan, 2 * halves)

    def outside(self, y: Floats) -> Mask:
        return (y < 0) | (y > 1)

    def start(self, y: Floats, mean: float) -> Floats:
        return (y + 0.25) / 1.5

    def constant(self, y: Floats, weights: Floats) -> Floats:
        result, inside = np.zeros_like(y), (y > 0) & (y < 1)
        if not inside.any():
            return result
        y, trials = y[inside], weights[inside]
        ways = -np.log1p(trials) - special.betaln(trials * y + 1, trials * (1 - y) + 1)
        result[inside] = ways + trials * (_y_log(y, y) + _y_log(1 - y, 1 - y))
        return result


@dataclass(frozen=True)
class Tweedie(Family):
    """The variance is a power of the mean."""

    power: float
    links = ("log", "identity", "inverse", "sqrt", "inverse_squared")
    support = "zero or more (more than zero, for a power of 2 or more)"

    def variance(self, mu: Floats, rest: Floats) -> Floats:
        return mu if self.power == 1 else mu**self.power

    def variance_slope(self, mu: Floats) -> Floats:
        return self.power * mu ** (self.power - 1)

    def deviance(self, y: Floats, mu: Floats, rest: Floats) -> Floats:
        p, safe = self.power, np.maximum(mu, TINY)
        ratio = y / safe
        if p == 1:
            halves = _y_log(y, ratio) - (y - mu)
        elif p == 2:
            halves = (ratio - 1) - np.log(ratio)
        elif p == 3:
            halves = (ratio - 1) ** 2 / (2 * y)
        else:
            halves = safe ** (2 - p) * ((ratio ** (2 - p) - 1) / (2 - p) - (ratio - 1)) / (1 - p)
        return np.where(mu < 0, np.nan, 2 * halves) if mu.min() < 0 else 2 * halves

    def outside(self, y: Floats) -> Mask:
        return y <= 0 if self.power >= 2 else y < 0

    def loglik(self, constant: float, deviance: float, rows: int, weight: float) -> float:
        return np.nan


@dataclass(frozen=True)
class Poisson(Tweedie):
    power: float = 1
    links, canonical = ("log", "identity", "sqrt"), "log"  # type: ignore[assignment]
    support, estimates_dispersion = "a count, zero or more", False

    def constant(self, y: Floats, weights: Floats) -> Floats:
        return weights * by_count(lambda y: _y_log(y, y) - y - special.gammaln(y + 1), y)

    def loglik(self, constant: float, deviance: float, rows: int, weight: float) -> float:
        return constant - deviance / 2


@dataclass(frozen=True)
class Gamma(Tweedie):
    power: float = 2
    canonical, support = "inverse", "more than zero (for data with zeros, use family='tweedie')"

    def constant(self, y: Floats, weights: Floats) -> Floats:
        return -weights * np.log(y)

    def loglik(self, constant: float, deviance: float, rows: int, weight: float) -> float:
        """With the mean deviance as the dispersion, as R has it."""
        shape = weight / np.float64(deviance)
        return float(
            constant + weight * (shape * np.log(shape) - shape - special.gammaln(shape) - 0.5)
        )


@dataclass(frozen=True)
class InverseGaussian(Tweedie):
    power: float = 3
    canonical, support = "inverse_squared", "more than zero"

    def constant(self, y: Floats, weights: Floats) -> Floats:
        return -1.5 * weights * np.log(y)

    def loglik(self, constant: float, deviance: float, rows: int, weight: float) -> float:
        return _normal_loglik(constant, deviance, weight)


@dataclass(frozen=True)
class NegativeBinomial(Family):
    """The variance is mu + mu**2 / theta."""

    theta: float
    links, support, estimates_dispersion = (
        ("log", "identity", "sqrt"),
        "a count, zero or more",
        False,
    )

    def variance(self, mu: Floats, rest: Floats) -> Floats:
        return mu * (1 + mu / self.theta)

    def variance_slope(self, mu: Floats) -> Floats:
        return 1 + 2 * mu / self.theta

    def deviance(self, y: Floats, mu: Floats, rest: Floats) -> Floats:
        halves = _y_log(y, y / np.maximum(mu, TINY)) - (y + self.theta) * np.log1p(
            (y - mu) / (mu + self.theta)
        )
        return np.where(mu < 0, np.nan, 2 * halves)

    def constant(self, y: Floats, weights: Floats) -> Floats:
        theta = self.theta
        ways = -np.log(y + theta) - special.betaln(y + 1, theta)
        return weights * (ways + _y_log(y, y / (y + theta)) - theta * np.log1p(y / theta))


FAMILIES: dict[str, type[Family]] = {
    "gaussian": Gaussian,
    "binomial": Binomial,
    "poisson": Poisson,
    "gamma": Gamma,
    "inverse_gaussian": InverseGaussian,
    "negative_binomial": NegativeBinomial,
    "tweedie": Tweedie,
    "quasibinomial": Binomial,
    "quasipoisson": Poisson,
}


def family_named(name: str, parameter: float | None) -> Family:
    """The parameter is a Tweedie's power or a negative binomial's theta, which may be infinite."""
    if name == "negative_binomial" and parameter == np.inf:
        return Poisson()
    return FAMILIES[name](*([] if parameter is None else [parameter]))
