"""Losses of a linear predictor, with their derivatives. Each is twice a negative log-likelihood."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import combinations
from typing import Literal, NamedTuple

import numpy as np

from betahat.core.arrays import Floats
from betahat.numerics.families import TINY, Binomial, Family, Gaussian, Poisson
from betahat.numerics.links import LINKS

type Information = Literal["observed", "expected"] | None


class Local(NamedTuple):
    """For each row, before its weight. Scores are minus half the loss's gradient in the
    predictors."""

    losses: Floats
    scores: Floats
    # A row for each of the loss's `pairs`.
    curvatures: Floats | None


class Loss(ABC):
    # How many linear predictors each row has.
    outputs = 1
    # Whether the observed and the expected information are the same.
    canonical = True

    @abstractmethod
    def at(self, y: Floats, eta: Floats, information: Information) -> Local:
        """`eta` has a row for each output."""

    @abstractmethod
    def start(self, y: Floats, mean: float) -> tuple[Floats, Floats]:
        """A predictor to regress on for a first guess, and its weights."""

    def assemble(self, matrices: list[Floats]) -> Floats:
        """Half the Hessian, from the moments at each row of curvatures."""
        return matrices[0]

    def advantages(self, y: Floats, moves: Floats) -> Floats | None:
        """How much moving the predictors for ever in this direction helps each row: negative where
        it harms. None if no row can gain without end."""
        return None


@dataclass(frozen=True)
class Deviance(Loss):
    family: Family
    link: str

    @property
    def canonical(self) -> bool:  # type: ignore[override]
        return self.link == self.family.canonical

    def means(self, eta: Floats) -> tuple[Floats, Floats]:
        """The mean and, for a proportion, one less the mean."""
        link = LINKS[self.link]
        mu = link.mean(eta)
        if not isinstance(self.family, Binomial):
            return mu, mu
        return mu, link.complement(eta) if link.complement else 1 - mu

    def at(self, y: Floats, eta: Floats, information: Information) -> Local:
        family, link, eta = self.family, LINKS[self.link], eta[0]
        if self.link == "logit":
            return _logistic(y, eta, information)
        mu, rest = self.means(eta)
        losses = family.deviance(y, mu, rest)
        residuals = y * rest - (1 - y) * mu if isinstance(family, Binomial) else y - mu
        if isinstance(family, Poisson) and self.canonical:
            return Local(losses, residuals[None], mu[None])
        slopes, variances = link.slope(eta, mu), np.maximum(family.variance(mu, rest), TINY)
        ratios = slopes / variances
        scores = residuals * ratios
        if information is None:
            return Local(losses, scores[None], None)
        weights = slopes * ratios
        if information == "observed" and not self.canonical:
            # A row's own curvature may be negative, and the moments need weights that are not.
            observed = weights - scores * (link.bend(eta, mu) - ratios * family.variance_slope(mu))
            weights = np.fmax(observed, 1e-3 * weights)
        return Local(losses, scores[None], weights[None])

    def start(self, y: Floats, mean: float) -> tuple[Floats, Floats]:
        link = LINKS[self.link]
        if isinstance(self.family, Gaussian) and self.link != "identity":
            mu = (
                np.maximum(y, abs(mean) / 10)
                if self.link != "inverse" or mean > 0
                else np.minimum(y, mean / 10)
            )
        else:
            mu = y if isinstance(self.family, Gaussian) else self.family.start(y, mean or 1.0)
        eta = link.of_mean(mu)
        slopes = link.slope(eta, mu)
        return eta + (y - mu) / slopes, slopes / self.family.variance(mu, 1 - mu) * slopes

    def advantages(self, y: Floats, moves: Floats) -> Floats | None:
        move = moves[0]
        if self.link in ("identity", "sqrt", "inverse", "inverse_squared"):
            return None
        rising = (y == 1) & (isinstance(self.family, Binomial) and self.link != "log")
        return np.where(y <= 0, -move, np.where(rising, move, -np.abs(move)))


def _logistic(y: Floats, eta: Floats, information: Information) -> Local:
    """The commonest case in one exponential and one logarithm, and exact in both tails."""
    lesser = np.abs(eta)
    np.exp(np.negative(lesser, out=lesser), out=lesser)
    greater = 1 / (1 + lesser)
    lesser *= greater
    # The response's distance from the likelier outcome.
    misses = y - (eta > 0)
    losses = np.where(lesser < 1e-6, lesser * (1 + lesser / 2), -np.log(greater))
    losses -= misses * eta
    if (y * y != y).any():
        losses += y * np.log(np.maximum(y, TINY)) + (1 - y) * np.log(np.maximum(1 - y, TINY))
    losses *= 2
    misses += np.copysign(lesser, eta - TINY)
    return Local(losses, misses[None], None if information is None else (lesser * greater)[None])


def softmax(eta: Floats) -> tuple[Floats, Floats]:
    """Each class's probability and its logarithm, the first class's predictor being zero."""
    shifted = np.vstack([np.zeros(eta.shape[1]), eta])
    shifted -= shifted.max(axis=0)
    probabilities = np.exp(shifted)
    totals = probabilities.sum(axis=0)
    probabilities /= totals
    shifted -= np.log(totals)
    return probabilities, shifted


@dataclass(frozen=True)
class CrossEntropy(Loss):
    """Multinomial. The response is the class's place, and the first class has no predictor."""

    classes: int

    @property
    def outputs(self) -> int:  # type: ignore[override]
        return self.classes - 1

    def at(self, y: Floats, eta: Floats, information: Information) -> Local:
        probabilities, logs = softmax(eta)
        members = y == np.arange(self.classes)[:, None]
        curvatures = None
        if information is not None:
            first, second = np.triu_indices(self.classes, 1)
            curvatures = probabilities[first] * probabilities[second]
        return Local(
            -2 * np.einsum("kn,kn->n", logs, members), members[1:] - probabilities[1:], curvatures
        )

    def start(self, y: Floats, mean: float) -> tuple[Floats, Floats]:
        return y, np.ones(len(y))

    def assemble(self, matrices: list[Floats]) -> Floats:
        """Each pair of classes adds its moments as an edge does to a graph's Laplacian."""
        size = len(matrices[0])
        hessian = np.zeros((self.classes, size, self.classes, size))
        for (a, b), matrix in zip(combinations(range(self.classes), 2), matrices, strict=True):
            hessian[a, :, a] += matrix
            hessian[b, :, b] += matrix
            hessian[a, :, b] = hessian[b, :, a] = -matrix
        return hessian[1:, :, 1:].reshape(self.outputs * size, -1)

    def advantages(self, y: Floats, moves: Floats) -> Floats | None:
        moves = np.vstack([np.zeros(len(y)), moves])
        return moves[y.astype(np.intp), np.arange(len(y))] - moves


@dataclass(frozen=True)
class Huber(Loss):
    """Huber's (1964): the squared residual up to `delta`, and a straight line beyond."""

    delta: float

    def at(self, y: Floats, eta: Floats, information: Information) -> Local:
        residuals = y - eta[0]
        clipped = np.clip(residuals, -self.delta, self.delta)
        # A little curvature on the lines keeps Newton's step finite when few rows are inside.
        curvatures = np.where(clipped == residuals, 1, 1e-4 * clipped / residuals)
        return Local(clipped * (2 * residuals - clipped), clipped[None], curvatures[None])

    def start(self, y: Floats, mean: float) -> tuple[Floats, Floats]:
        return y, np.ones(len(y))
