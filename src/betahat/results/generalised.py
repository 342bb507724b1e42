"""Predictions through a link."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError
from betahat.design.design import Design
from betahat.numerics.block import Block
from betahat.numerics.families import Binomial, family_named
from betahat.numerics.links import LINKS
from betahat.numerics.losses import Deviance
from betahat.results.estimates import Estimates
from betahat.results.linear import Linear
from betahat.results.predictor import Request, Scores


def per_trial(block: Block) -> Block:
    """Successes as a proportion, weighted by the trials."""
    if "trials" not in block.extras:
        return block
    trials = block.extras["trials"]
    return block.with_responses(1, [block.responses(1)[0] / trials], weights=block.weighted(trials))


@dataclass(frozen=True, eq=False)
class Generalised(Linear):
    kind = "generalised"
    has_noise = False
    rounding = 1e-6
    family: str
    link: str
    # A Tweedie's power, or a negative binomial's theta.
    parameter: float | None

    @cached_property
    def loss(self) -> Deviance:
        return Deviance(family_named(self.family, self.parameter), self.link)

    @property
    def ratio_name(self) -> str | None:
        if self.link == "log":
            return (
                "risk"
                if "binomial" in self.family and self.family != "negative_binomial"
                else "rate"
                if self.loss.family.support.startswith("a count")
                else "mean"
            )
        return "odds" if self.link == "logit" else None

    def score(self, block: Block, design: Design, estimates: Estimates, request: Request) -> Scores:
        """An interval is found for the linear predictor, and so keeps to the means that can
        occur."""
        if request.interval == "prediction" and (self.family, self.link) != (
            "gaussian",
            "identity",
        ):
            raise BetahatError(
                "A GLM has an interval for the mean, but none for a new observation. Use "
                "interval='confidence'."
            )
        scores, mean = super().score(block, design, estimates, request), LINKS[self.link].mean
        eta = scores.linear = scores.prediction
        scores.prediction = np.where(np.isfinite(eta), mean(eta), np.nan)
        if self.link not in ("logit", "probit", "cloglog", "cauchit") and self.family != "gaussian":
            most = 1 if isinstance(self.loss.family, Binomial) else np.inf
            possible = ((scores.prediction >= 0) & (scores.prediction <= most))[0]
            if not possible.all():
                scores.estimable = (
                    possible if scores.estimable is None else possible & scores.estimable
                )
        if scores.lower is not None and scores.upper is not None:
            lower, upper = scores.lower, scores.upper
            if self.link in ("inverse", "inverse_squared", "sqrt"):
                lower, upper = (
                    np.where(eta > 0, np.maximum(lower, 1e-300), lower),
                    np.where(eta < 0, np.minimum(upper, -1e-300), upper),
                )
            ends = np.where(
                np.abs([mean(lower), mean(upper)]) >= 1e149,
                np.sign(eta) * np.inf,
                [mean(lower), mean(upper)],
            )
            scores.lower, scores.upper = ends.min(axis=0), ends.max(axis=0)
        return scores

    def deviances(self, block: Block, scores: Scores) -> Floats:
        assert scores.linear is not None
        losses = self.loss.at(per_trial(block).responses(1)[0], scores.linear, None).losses
        return np.maximum(losses, 0)[None] * block.extras.get("trials", 1)

    def residuals(self, block: Block, design: Design, scores: Scores, kind: str) -> Floats:
        assert scores.linear is not None
        eta, rows = scores.linear[0], per_trial(block)
        mu, rest = self.loss.means(eta)
        raw = rows.responses(1) - mu
        if kind == "deviance":
            return np.sign(raw) * np.sqrt(block.weighted(self.deviances(block, scores)))
        if kind == "pearson":
            return raw * np.sqrt(rows.weighted(1 / self.loss.family.variance(mu, rest)))
        return raw / LINKS[self.link].slope(eta, mu) if kind == "working" else raw

    def remarks(self, design: Design) -> list[str]:
        response = design.responses[0]
        if not isinstance(self.loss.family, Binomial):
            return []
        if "trials" in design.spec.numbers:
            return [f"Event: {response.node.label} out of {design.spec.numbers['trials'].label}"]
        return [
            f"Event: {response.node.label} = {response.levels.names[-1] if response.levels else 1}"
        ]
