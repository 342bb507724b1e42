"""Empirical risk minimisation: the mean loss over the rows, made as small as it can be."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from betahat.core import limits
from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError, counted, require_choice
from betahat.data.source import Source
from betahat.design.rows import Rows
from betahat.design.spec import Spec, formula_spec
from betahat.design.weights import WeightType
from betahat.models import glm
from betahat.models.glm_options import require_two_classes
from betahat.models.likelihood import (
    finite_estimates,
    minimum_of,
    outcome_notes,
    require_one_response,
)
from betahat.models.linear_fits import finish, require_solvable
from betahat.models.registry import Features, Impute, Model, fitting, on_rows, run
from betahat.numerics.block import Block, Mapped, Passes
from betahat.numerics.combinations import combine
from betahat.numerics.doubled import Doubled
from betahat.numerics.extremes import estimate_location_scale
from betahat.numerics.families import Binomial, Gaussian
from betahat.numerics.layout import Layout
from betahat.numerics.least_squares import least_squares
from betahat.numerics.losses import Deviance, Huber, Loss
from betahat.numerics.minimising import Minimum, minimise
from betahat.numerics.solution import residual_combinations
from betahat.results.classes import Classifier
from betahat.results.fit import Fit
from betahat.results.linear import Linear, hardly_cancels
from betahat.results.recipe import Recipe
from betahat.results.single import SingleFit

# 95% efficient for normal errors, in units of their median absolute size.
_HUBER_WIDTH = 1.345 / 0.6745


@fitting()
def erm(
    formula: str,
    data: Any,
    *,
    loss: Literal["squared", "logistic", "huber"] = "squared",
    solver: Literal["newton", "gradient"] = "newton",
    delta: float | None = None,
    positive: str | None = None,
    weights: str | None = None,
    weight_type: WeightType | None = None,
    max_iterations: int | None = None,
    impute: Impute = None,
    features: Features = None,
    where: str | None = None,
    by: str | Sequence[str] | None = None,
) -> Fit:
    """Minimise the mean loss of a linear predictor. `fit.path` has the risk at each iteration.

    Args:
        formula: The response and the terms, such as "y ~ x + z".
        loss: The squared residual; the cross-entropy of two classes; or Huber's loss, which is half
            the squared residual up to delta and a straight line beyond.
        solver: Newton's method, or gradient descent with a line search. Both start from zero.
        delta: For huber, in the response's units; by default 1.345 robust standard deviations of
            the residuals.
        positive: For logistic, the class that is the event; by default the last.
        weights: A column or expression that weights each row's loss.
        max_iterations: By default 100 for Newton's method and 10,000 for gradient descent.
    """
    return run("erm", **locals())


@dataclass(frozen=True)
class _ResponseMap:
    """Subtracts the offset from a block's response, clips it, and divides it by `unit`."""

    unit: float
    lower: float = -np.inf
    upper: float = np.inf

    def __call__(self, block: Block) -> Block:
        y = block.responses(1)[0] - block.extras.get("offset", 0)
        return block.with_responses(1, [np.clip(y, self.lower, self.upper) / self.unit], extras={})


def _estimate_delta(rows: Rows, passes: Passes) -> float:
    """From the median absolute residual, which is refitted so that outliers cannot inflate it."""
    layout = rows.design.layout
    solution = least_squares(passes, layout)
    limits.require_memory(50.0 * rows.tally.used, "Finding the median residual", "Give delta=.")
    coefficients, delta, minimum = solution.coefficients, np.inf, None
    for _ in range(30):
        combinations = residual_combinations(coefficients)
        parts = passes.reduce(
            lambda block: [
                np.array(
                    [
                        np.abs(combine(block, layout, combinations)[0]),
                        block.weighted(np.ones(block.size)),
                    ]
                )
            ]
        )
        sizes, weights = np.hstack(parts)
        earlier, delta = (
            delta,
            _HUBER_WIDTH * float(np.quantile(sizes, 0.5, weights=weights, method="inverted_cdf")),
        )
        min_delta = 1e-9 * min(float(sizes.max()), 1.0)
        if delta <= min_delta or abs(delta - earlier) <= 1e-3 * delta:
            break
        minimum = minimise(passes, layout, Huber(delta), 100, after=minimum)
        coefficients = minimum.coefficients
    return max(delta, min_delta) or 1.0


def _minimize_risk(recipe: Recipe, rows: Rows, passes: Passes, loss: Loss) -> Minimum:
    return minimum_of(
        rows, passes, loss, glm.iteration_limit(recipe), recipe["solver"], from_zero=True
    )


def _summarize_clipping(
    block: Block, layout: Layout, mapping: _ResponseMap, coefficients: Doubled, delta: float
) -> Floats:
    """Return the weighted sum of what clipping removes, and the number of clipped rows that are not
    on the linear part of the loss, on their own side of the fit."""
    y = block.responses(1)[0] - block.extras.get("offset", 0)
    excess = y - np.clip(y, mapping.lower, mapping.upper)
    if not (clipped := excess != 0).any():
        return np.zeros(2)
    residuals = combine(mapping(block.take(clipped)), layout, residual_combinations(coefficients))[
        0
    ]
    reached = residuals * np.sign(excess[clipped]) <= 2 * delta
    return np.array([block.weighted(np.abs(excess)).sum(), reached.sum()])


def _minimize_huber(
    recipe: Recipe, rows: Rows, center: float, unit: float
) -> tuple[Minimum, float, float]:
    """Return the minimum and delta, in `unit`s, and the weighted sum of what clipping removed.

    An extreme response would swamp the line search and the stopping rule. Clipping it only takes a
    constant from the loss while it stays on the linear part, so the limit widens until that holds.
    """
    layout, limit = rows.design.layout, 1e3 * max(unit, recipe["delta"] or 0)
    while True:
        mapping = _ResponseMap(unit, center - limit, center + limit)
        passes = Mapped(rows, mapping)
        delta = recipe["delta"] / unit if recipe["delta"] else _estimate_delta(rows, passes)
        newton = recipe["solver"] == "newton"
        minimum = (
            _minimize_risk(recipe, rows, passes, Huber(delta))
            if newton
            else minimise(passes, layout, Huber(delta), 100, from_zero=True)
        )
        excess, reached_count = rows.reduce(
            partial(
                _summarize_clipping,
                layout=layout,
                mapping=mapping,
                coefficients=minimum.coefficients,
                delta=delta,
            )
        )
        if not reached_count:
            minimum = minimum if newton else _minimize_risk(recipe, rows, passes, Huber(delta))
            return minimum, delta, excess
        limit *= 1e3
        if limit > 1e13 * max(unit, recipe["delta"] or 0):
            raise BetahatError(
                f"The response is over 1e+12 robust standard deviations from its median in "
                f"{counted(int(reached_count), 'row')}, and the fit passes through these values: "
                "too few other rows share their level. If they are fill values, exclude them with "
                "where=."
            )


def _estimate_unit(rows: Rows) -> tuple[float, float]:
    """Return a typical response, and a power of two near the response's scale."""
    center, scale = estimate_location_scale(_ResponseMap(1.0)(rows.sample()).responses(1)[0])
    if not scale:
        # The sample may be constant where the data is not.
        scales = rows.reduce(
            lambda block: [
                estimate_location_scale(
                    np.append(_ResponseMap(1.0)(block).responses(1)[0], center)
                )[1]
            ]
        )
        scale = min(filter(None, scales), default=abs(center) or 1.0)
    return center, float(np.ldexp(0.5, np.frexp(scale)[1]))


def fit_rows(recipe: Recipe, rows: Rows) -> SingleFit:
    require_one_response(rows, "erm")
    require_two_classes(rows, "For more than two, use classify.")
    require_solvable(rows, absorbing=recipe["solver"] == "newton")
    rows.remember()
    name, statistics, unit, clipped_loss = recipe["loss"], dict[str, Any](), 1.0, 0.0
    if name == "logistic":
        minimum = _minimize_risk(recipe, rows, rows, Deviance(Binomial(), "logit"))
    elif name == "squared":
        unit = _estimate_unit(rows)[1]
        passes = Mapped(rows, _ResponseMap(unit))
        minimum = _minimize_risk(recipe, rows, passes, Deviance(Gaussian(), "identity"))
    else:
        center, unit = _estimate_unit(rows)
        minimum, delta, excess = _minimize_huber(recipe, rows, center, unit)
        statistics["delta"], clipped_loss = delta * unit, delta * unit * excess
    notes = outcome_notes(rows, minimum, "Use classify with firth=True.")
    total = rows.reduce(lambda block: block.size if block.weights is None else block.weights.sum())
    # Each `Loss` is on the scale of a deviance, which is twice the logistic and Huber losses.
    values = np.array([*minimum.outcome.path, minimum.value]) / (1 if name == "squared" else 2)
    *path, risk = ((values * unit * unit + clipped_loss) / total).tolist()
    statistics |= {
        "risk": risk,
        "iterations": len(path) - 1,
        "converged": minimum.outcome.converged,
    }
    minimum = replace(
        minimum, coefficients=Doubled(*(half * unit for half in minimum.coefficients))
    )
    predictor = (
        Classifier(*minimum.coefficients, "logistic", np.zeros(0), np.zeros(0, int))
        if name == "logistic"
        else Linear(
            *minimum.coefficients,
            plain=hardly_cancels(
                minimum.coefficients.high,
                minimum.first.sizes,
                unit * np.sqrt(minimum.value / total),
            ),
        )
    )
    fit = finish(
        _title(recipe),
        recipe,
        rows,
        predictor,
        finite_estimates(minimum, rows.design.coding.names),
        [statistics],
        notes,
    )
    return replace(fit, tables={"path": {"iteration": list(range(len(path))), "risk": path}})


def _title(recipe: Recipe) -> str:
    return (
        f"Empirical risk minimum ({recipe['loss']} loss, "
        f"{'Newton' if recipe['solver'] == 'newton' else 'gradient descent'})"
    )


def _specify(recipe: Recipe, source: Source) -> Spec:
    name, delta = recipe["loss"], recipe["delta"]
    require_choice("loss", name, ("squared", "logistic", "huber"))
    glm.iteration_limit(recipe)
    for option, owner in (("delta", "huber"), ("positive", "logistic")):
        if recipe[option] is not None and name != owner:
            raise BetahatError(f"{option}= applies only to loss={owner!r}.")
    if delta is not None and not (isinstance(delta, int | float) and 0 < delta < np.inf):
        raise BetahatError(f"delta must be a number above 0, not {delta!r}.")
    return formula_spec(
        recipe.formula,
        recipe.options,
        source,
        response_kind="class" if name == "logistic" else "number",
        event=recipe["positive"],
    )


MODEL = Model(
    _specify,
    on_rows(fit_rows),
    _title,
)
