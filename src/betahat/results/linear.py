"""Predictions that are a linear combination of the design's columns."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from betahat.core.arrays import Floats, Mask
from betahat.design.design import Design
from betahat.numerics.block import Block
from betahat.numerics.combinations import combine, magnitudes, plain_combination, transform
from betahat.numerics.distributions import t_quantile
from betahat.numerics.doubled import Doubled, exact
from betahat.numerics.layout import Layout
from betahat.numerics.solution import residual_combinations
from betahat.results.estimates import Estimates
from betahat.results.predictor import Predictor, Request, Scores


def hardly_cancels(coefficients: Floats, sizes: Floats, size: float) -> bool:
    """For columns of these `sizes`, and predictions that are wanted beside this `size`."""
    return bool((np.abs(coefficients) @ sizes).max() <= 100 * size)


def estimable_rows(block: Block, layout: Layout, estimates: Estimates) -> Mask | None:
    """The rows whose prediction is the same for every solution: those across the null space."""
    null, sizes = estimates.null, estimates.sizes
    if null is None or sizes is None or not len(null):
        return None
    sizes = np.where(sizes > 0, sizes, 0)
    reach = np.abs(null) @ sizes
    directions = null / np.where(reach > 0, reach, np.abs(null).sum(axis=1))[:, None]
    # Two random mixtures stand for all the directions.
    probes = np.random.default_rng(0).uniform(1, 2, (2, len(null))) @ directions
    departures = np.abs(combine(block, layout, exact(probes)))
    rounding = combine(magnitudes(block), layout, exact(np.abs(probes)))
    covered = len(sizes) if estimates.covariance is None else len(estimates.covariance.covered)
    # Absorbed levels are solved for by iteration, and so less exactly.
    tolerance = 1e-13 if covered == len(sizes) else 1e-9
    return ~(departures > tolerance * (rounding + np.abs(probes) @ sizes[:, None])).any(axis=0)


def find_separated_rows(block: Block, layout: Layout, divergent: Floats) -> Mask:
    """The rows whose linear predictor moves along any of the `divergent` directions."""
    moves = np.abs(combine(block, layout, exact(divergent)))
    return (moves > 1e-6 * combine(magnitudes(block), layout, exact(np.abs(divergent)))).any(axis=0)


def standard_errors(block: Block, layout: Layout, estimates: Estimates) -> Floats:
    """Of the linear combination, for each key."""
    covariance = estimates.covariance
    if covariance is None or len(covariance.covered) < layout.predictors:
        return np.full((len(estimates.values), block.size), np.nan)
    root, keys = layout.expand(covariance.root), range(len(estimates.values))
    pieces = (transform(piece, layout, root) for piece in block.pieces(root.shape[1] + block.width))
    return np.hstack([[covariance.errors(rows, key) for key in keys] for rows in pieces])


def with_interval(
    scores: Scores,
    errors: Floats,
    block: Block,
    design: Design,
    request: Request,
    sigma: Any,
    df: Any,
) -> Scores:
    """Add a symmetric interval. One for a new observation includes the noise at its weight."""
    if request.interval == "prediction":
        spec = design.spec
        has_precisions = "weights" in spec.numbers and spec.weight_type in (None, "precision")
        weights = block.weights if has_precisions else None
        weights = np.full(block.size, np.nan) if weights is None else weights
        known = np.isfinite(weights) & (weights >= 0)
        scores.assumed_weight = has_precisions and not known.all()
        errors = np.hypot(errors, sigma / np.sqrt(np.where(known, weights, 1)))
    margins = errors * t_quantile(request.level, df)
    scores.lower, scores.upper = scores.prediction - margins, scores.prediction + margins
    return scores


@dataclass(frozen=True, eq=False)
class Linear(Predictor):
    """The coefficients have two halves, so that a prediction far from the origin keeps its
    digits."""

    kind = "linear"
    coefficients: Floats
    corrections: Floats
    # Whether the terms hardly cancel, so that float64 predicts to 13 digits, and faster.
    plain: bool = field(default=False, kw_only=True)

    def combination(self, block: Block, layout: Layout) -> Floats:
        if self.plain and (len(block.columns) <= 2 or not block.is_large):
            bare = block.with_responses(block.width - layout.width + layout.responses, [])
            result = plain_combination(bare, layout, layout.expand(self.coefficients.T))
        else:
            result = combine(block, layout, Doubled(self.coefficients, self.corrections))
        return result + block.extras["offset"] if "offset" in block.extras else result

    def score(self, block: Block, design: Design, estimates: Estimates, request: Request) -> Scores:
        layout = design.layout
        scores = Scores(
            self.combination(block, layout), estimable=estimable_rows(block, layout, estimates)
        )
        if request.flags_unreliable and estimates.divergent is not None:
            scores.separated = find_separated_rows(block, layout, estimates.divergent)
        if request.interval is None:
            return scores
        errors = standard_errors(block, layout, estimates)
        if estimates.is_selected:
            scores.is_optimistic = request.interval == "prediction"
            errors = errors if scores.is_optimistic else errors * np.nan
        if scores.separated is not None:
            errors[:, scores.separated] = np.nan
        sigma = np.nan if estimates.covariance is None else estimates.covariance.scale[:, None]
        return with_interval(scores, errors, block, design, request, sigma, estimates.df)

    def residuals(self, block: Block, design: Design, scores: Scores, kind: str) -> Floats:
        if kind != "response":
            return super().residuals(block, design, scores, kind)
        combinations = residual_combinations(Doubled(self.coefficients, self.corrections))
        return combine(block, design.layout, combinations) - block.extras.get("offset", 0)
