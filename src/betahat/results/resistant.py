"""Linear predictors whose rows have weights of their own, and those for quantiles."""

from dataclasses import dataclass, field

import numpy as np

from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError
from betahat.design.design import Design
from betahat.numerics.block import Block
from betahat.numerics.combinations import combine
from betahat.numerics.doubled import Doubled
from betahat.numerics.extremes import compute_rounding_errors
from betahat.numerics.layout import Layout
from betahat.numerics.quantiles import check_loss
from betahat.numerics.resistant import PSI
from betahat.numerics.solution import residual_combinations
from betahat.results.estimates import Estimates
from betahat.results.linear import Linear
from betahat.results.predictor import Request, Scores

# The 98.75% point of the normal, past which least trimmed squares sets a row aside.
TRIMMING_CUT = 2.241402727604947


@dataclass(frozen=True, eq=False)
class Robust(Linear):
    kind = "robust"

    method: str
    # The fit, in two halves, and the scale by which the rows are weighted.
    judge: Floats
    scale: float
    # Whether most rows lie on the fit. `scale` is then the rounding error of a typical row.
    exact: bool = field(default=False, kw_only=True)

    def residuals(self, block: Block, design: Design, scores: Scores, kind: str) -> Floats:
        if kind != "weight":
            return super().residuals(block, design, scores, kind)
        return self.compute_weights(block, design.layout)

    def compute_weights(self, block: Block, layout: Layout) -> Floats:
        residuals = combine(block, layout, residual_combinations(Doubled(*self.judge)))
        residuals -= block.extras.get("offset", 0)
        precisions = block.weighted(np.ones(block.size)) / block.extras.get("frequency", 1)
        sizes = np.abs(residuals) * np.sqrt(precisions)
        if self.exact:
            errors = compute_rounding_errors(block, layout, self.coefficients[0])
            return (sizes <= 64 * (self.scale + errors)) * 1.0
        # A residual is NaN where a product with an extreme value overflows.
        u = np.fmin(sizes / self.scale, np.inf)
        return (u <= TRIMMING_CUT) * 1.0 if self.method == "lts" else PSI[self.method].weight(u)


@dataclass(frozen=True, eq=False)
class Quantiles(Linear):
    kind = "quantiles"
    has_noise = False

    taus: Floats

    def score(self, block: Block, design: Design, estimates: Estimates, request: Request) -> Scores:
        if request.interval == "prediction":
            raise BetahatError("For a prediction interval, fit its ends: tau=[0.025, 0.975].")
        return super().score(block, design, estimates, request)

    def residuals(self, block: Block, design: Design, scores: Scores, kind: str) -> Floats:
        return block.responses(1)[0] - scores.prediction

    def deviances(self, block: Block, scores: Scores) -> Floats:
        return check_loss(block.responses(1)[0] - scores.prediction, self.taus[:, None])
