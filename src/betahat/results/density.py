"""A fitted distribution. Its prediction for a row is the density of that row's value."""

from dataclasses import dataclass

import numpy as np

from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError
from betahat.design.design import Design
from betahat.numerics.block import Block
from betahat.numerics.distribution_fits import DISTRIBUTIONS
from betahat.results.estimates import Estimates
from betahat.results.linear import with_interval
from betahat.results.predictor import Predictor, Request, Scores


@dataclass(frozen=True, eq=False)
class Density(Predictor):
    kind = "density"
    has_noise = False
    distribution: str
    values: Floats

    def score(self, block: Block, design: Design, estimates: Estimates, request: Request) -> Scores:
        if request.interval == "prediction":
            raise BetahatError("A density has a confidence interval only.")
        distribution, x, covariance = (
            DISTRIBUTIONS[self.distribution],
            np.asarray(block.columns[0], float),
            estimates.covariance,
        )
        logs = np.where(
            distribution.outside(x), -np.inf, distribution.log_density(x, *self.values)
        )[None]
        scores = Scores(logs)
        if request.interval:
            gradients = np.nan_to_num(np.array(distribution.gradient(x, *self.values)).T)
            errors = (
                np.full(len(x), np.nan)
                if covariance is None
                else covariance.errors(gradients[:, covariance.covered] @ covariance.root)
            )
            scores = with_interval(scores, errors, block, design, request, np.nan, estimates.df)
        ends = [None if end is None else np.exp(end) for end in (scores.lower, scores.upper)]
        return Scores(np.exp(logs + 0 * x), ends[0], ends[1], linear=logs)

    def deviances(self, block: Block, scores: Scores) -> Floats:
        assert scores.linear is not None
        return -2 * scores.linear

    def residuals(self, block: Block, design: Design, scores: Scores, kind: str) -> Floats:
        raise BetahatError("A density has no residuals.")
