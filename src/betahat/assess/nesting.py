"""Whether one fit is a special case of another: the larger model must reproduce its predictions."""

from dataclasses import replace
from typing import Any, cast

import numpy as np
lazy from scipy import optimize

from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError
from betahat.core.notes import warn
from betahat.numerics.block import Block, Mapped, row_numbers
from betahat.numerics.least_squares import least_squares
from betahat.results.predictor import Request
from betahat.results.single import SingleFit

_CURVE_ROWS = 2000


def _get_link(fit: SingleFit) -> str:
    return getattr(fit.predictor, "link", "logit" if fit.predictor.classifies else "identity")


def _list_terms(fit: SingleFit) -> set[Any]:
    if fit.design.spec.numeric:
        return set(fit.estimates.names)
    return {frozenset(v.text for v in term.variables) for term in fit.design.coding.terms}


def _compute_predictors(fit: SingleFit, data: Any) -> Floats:
    """For each input row, the prediction before any link; a mixture of them if it has several."""
    design, predictor, estimates = fit.design, fit.predictor, fit.estimates

    def visit(block: Block) -> tuple[Any, Floats]:
        scores = predictor.score(block, design, estimates, Request())
        outputs = scores.prediction if scores.linear is None else scores.linear
        return row_numbers(block.rows), np.sqrt(1 + np.arange(len(outputs))) @ outputs

    numbers, values = map(np.concatenate, zip(*fit.training_rows(data).stream(visit), strict=True))
    result = np.full(numbers.max() + 1, np.nan)
    result[numbers] = values
    return result


def _is_in_span(target: Floats, big: SingleFit, data: Any) -> bool:
    layout, rows = big.design.layout, big.training_rows(data)

    def change(block: Block) -> Block:
        response = target[row_numbers(block.rows)] - block.extras.get("offset", 0)
        return block.with_responses(layout.responses, [response])

    rows = rows.again(rows.source, rows.design)
    solution = least_squares(Mapped(rows, change), layout.with_responses(1))
    limit = 1e-8 * solution.centred_norms[0] + 1e-13 * solution.response_norms[0]
    return bool(solution.residual_norms[0] <= limit or solution.perfect[0])


def _is_on_curve(target: Floats, small: SingleFit, big: SingleFit, data: Any) -> bool:
    """To within a small share of the noise, which also admits a limit of the larger curve."""
    rows = big.training_rows(data)
    block = rows.again(rows.source, rows.design).sample()
    block = block.take(slice(None, None, block.size // _CURVE_ROWS + 1))
    expected, noise = target[row_numbers(block.rows)], np.sqrt(big.figures[0]["deviance"])
    roots = np.sqrt(block.weighted(np.ones(block.size)) * big.figures[0]["nobs"] / block.size)
    roots = roots / block.extras.get("sigma", 1)

    def compute_residuals(values: Floats) -> Floats:
        predictor = replace(cast(Any, big.predictor), values=values)
        found = predictor.score(block, big.design, big.estimates, Request()).prediction[0]
        return np.nan_to_num((found - expected) * roots / (noise or 1), nan=1e9).clip(-1e9, 1e9)

    own = cast(Any, big.predictor).values
    shared = dict(zip(small.estimates.names, small.estimates.values[0], strict=True))
    pairs = zip(big.estimates.names, own, strict=True)
    for start in (own, np.nan_to_num([shared.get(name, value) for name, value in pairs])):
        units = np.where(start != 0, np.abs(start), 1)
        found = optimize.least_squares(lambda x: compute_residuals(x * units), start / units)
        if 2 * found.cost * big.figures[0]["df_resid"] < 1e-3:
            return True
    return False


def require_nested(small: SingleFit, big: SingleFit, data: Any) -> None:
    refusal = BetahatError(
        f"{small.recipe.text!r} is not nested in {big.recipe.text!r}, with their offsets and "
        "links. Compare them by AIC or cross_validate."
    )
    pairs = zip(small.figures, big.figures, strict=True)
    if (
        small.figures[0]["df_resid"] == big.figures[0]["df_resid"]
        or _get_link(small) != _get_link(big)
        or any("theta" not in a and b["deviance"] > a["deviance"] * (1 + 1e-7) for a, b in pairs)
    ):
        raise refusal
    offsets = [{node.text for node in fit.design.spec.offsets} for fit in (small, big)]
    has_terms = _list_terms(small) <= _list_terms(big) and offsets[0] == offsets[1]
    is_curve = big.design.spec.numeric
    if has_terms and data is None and (small.source is None or big.source is None):
        if is_curve:
            warn(
                f"Without the rows, {small.recipe.text!r} cannot be shown to be a special case of "
                f"{big.recipe.text!r}. Pass them as data=."
            )
        return
    target = _compute_predictors(small, data)
    if not (_is_on_curve(target, small, big, data) if is_curve else _is_in_span(target, big, data)):
        raise refusal
