"""Predicting a class from linear outputs, by one of four rules."""

from dataclasses import dataclass, replace
from itertools import combinations
from typing import Literal

import numpy as np

from betahat.core.arrays import Floats, Ints
from betahat.core.errors import BetahatError
from betahat.design.design import Design
from betahat.numerics.block import Block
from betahat.numerics.losses import softmax
from betahat.results.estimates import Estimates
from betahat.results.linear import Linear
from betahat.results.predictor import Request, Scores
from betahat.results.printing import number

Method = Literal["logistic", "threshold", "multi_response", "pairwise"]
_MOST_CUTS = 8


def class_names(design: Design) -> list[str]:
    levels = design.responses[0].levels
    assert levels is not None
    return levels.names


@dataclass(frozen=True, eq=False)
class Classifier(Linear):
    kind = "classes"
    classifies = True
    has_noise = False
    rounding = 1e-6
    method: Method
    # An output below `cuts[i]`, and below no earlier one, gets class `outcomes[i]`; any other, the
    # last. For "pairwise", the one cut is the output above which a pair's second class wins.
    cuts: Floats
    outcomes: Ints

    @property
    def ratio_name(self) -> str | None:
        return "odds" if self.method == "logistic" else None

    def detail_names(self, design: Design) -> list[str]:
        if self.method == "threshold":
            return ["score"]
        word = {"logistic": "probability", "multi_response": "score", "pairwise": "votes"}[
            self.method
        ]
        return [f"{word}_{name}" for name in class_names(design)]

    def decide(self, outputs: Floats, count: int) -> tuple[Ints, Floats]:
        """Each row's class, and the figures that decided it. A tie goes to the earlier class."""
        if self.method == "threshold":
            return self.outcomes[np.searchsorted(self.cuts, outputs[0], side="right")], outputs
        support = softmax(outputs)[0] if self.method == "logistic" else outputs
        if self.method == "pairwise":
            support = np.zeros((count, outputs.shape[1]))
            for (first, second), output in zip(combinations(range(count), 2), outputs, strict=True):
                support[first] += output <= self.cuts[0]
                support[second] += output > self.cuts[0]
        return support.argmax(axis=0), support

    def score(self, block: Block, design: Design, estimates: Estimates, request: Request) -> Scores:
        if request.interval == "prediction":
            raise BetahatError(
                "A predicted class has no interval. For one on a probability, use glm with "
                "family='binomial'."
            )
        linear = super().score(block, design, estimates, replace(request, interval=None))
        if self.method == "logistic" and len(linear.prediction) == 1 and not request.details:
            places = (linear.prediction > 0) + 0 * linear.prediction
            return replace(linear, prediction=places, linear=linear.prediction)
        places, support = self.decide(linear.prediction, len(class_names(design)))
        gaps = 0 * linear.prediction[:1]
        details = dict(zip(self.detail_names(design), support + gaps, strict=True))
        return replace(linear, prediction=places + gaps, details=details, linear=linear.prediction)

    def deviances(self, block: Block, scores: Scores) -> Floats:
        """Twice the cross-entropy, where there are probabilities; otherwise whether it is wrong."""
        actual = block.responses(1)[0]
        if self.method != "logistic" or scores.linear is None:
            return (actual != scores.prediction) * 1.0
        return -2 * softmax(scores.linear)[1][actual.astype(np.intp), np.arange(block.size)][None]

    def residuals(self, block: Block, design: Design, scores: Scores, kind: str) -> Floats:
        raise BetahatError(
            "A classifier has no residuals. Use augment for each row's actual class, "
            "prediction and scores."
        )

    def remarks(self, design: Design) -> list[str]:
        names, response = class_names(design), design.responses[0].node.label
        if self.method == "logistic":
            return [
                f"Event: {response} = {names[1]}"
                if len(names) == 2
                else f"Log odds of each class against {response} = {names[0]}"
            ]
        if self.method != "threshold":
            rule = (
                "The largest output wins"
                if self.method == "multi_response"
                else "Each pair of classes votes, and the most votes win"
            )
            return [f"{rule}; a tie goes to the class that comes first."]
        steps = [
            f"below {number(float(cut))}, {names[outcome]}"
            for cut, outcome in zip(self.cuts, self.outcomes, strict=False)
        ]
        steps[_MOST_CUTS:] = [f"{len(steps) - _MOST_CUTS:,} more cuts"] * (len(steps) > _MOST_CUTS)
        last = f"{'otherwise' if steps else 'always'} {names[self.outcomes[-1]]}"
        return [
            f"Rule on the output (the fit to {response} = {names[1]}): {'; '.join([*steps, last])}."
        ]
