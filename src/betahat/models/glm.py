"""Generalised linear models."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError, listing, require_choice, require_count
from betahat.core.notes import Note
from betahat.data.source import Source
from betahat.design.rows import Rows
from betahat.design.spec import Spec
from betahat.design.weights import WeightType
from betahat.models.glm_options import (
    FamilyName,
    family_spec,
    link_of,
    loss_of,
    parameter_of,
    require_representable_variance,
    require_two_classes,
    require_variation,
    response_rows,
)
from betahat.models.likelihood import (
    describe_small_strata_bias,
    finite_estimates,
    information_criteria,
    minimum_of,
    outcome_notes,
    require_one_response,
)
from betahat.models.linear_fits import finish
from betahat.models.registry import Features, Impute, Model, fitting, on_rows, run
from betahat.models.uncertainty import StandardErrors, Uncertainty, check_error_options, uncertainty
from betahat.numerics.adjustments import firth, theta_step
from betahat.numerics.block import Block, Mapped, Passes
from betahat.numerics.boundary import (
    Boundary,
    get_predictor_bounds,
    minimise_within_bounds,
    release_pinned_rows,
)
from betahat.numerics.combinations import combine
from betahat.numerics.families import Binomial, NegativeBinomial, by_count
from betahat.numerics.layout import plain_layout
from betahat.numerics.least_squares import least_squares
from betahat.numerics.links import LINKS
from betahat.numerics.losses import Deviance
from betahat.numerics.minimising import Minimum, expected_information, minimise
from betahat.numerics.risk import linearised, local_loss
from betahat.results.degeneracy import list_untestable_terms
from betahat.results.estimates import Estimates
from betahat.results.fit import Fit
from betahat.results.generalised import Generalised
from betahat.results.linear import hardly_cancels
from betahat.results.recipe import Recipe
from betahat.results.single import SingleFit


@fitting()
def glm(
    formula: str,
    data: Any,
    *,
    family: FamilyName = "gaussian",
    link: str | None = None,
    trials: str | None = None,
    power: float | None = None,
    theta: float | None = None,
    positive: str | None = None,
    weights: str | None = None,
    weight_type: WeightType | None = None,
    offset: str | None = None,
    se: StandardErrors | None = None,
    lags: int | None = None,
    cluster: str | Sequence[str] | None = None,
    firth: bool = False,
    solver: Literal["newton", "gradient"] = "newton",
    max_iterations: int | None = None,
    level: float = 0.95,
    impute: Impute = None,
    features: Features = None,
    where: str | None = None,
    by: str | Sequence[str] | None = None,
) -> Fit:
    """Fit a generalised linear model by maximum likelihood.

    Args:
        formula: The response and the terms, such as "claims ~ age + zone".
        theta: For negative_binomial, a known theta; by default it is estimated.
        positive: For binomial with two labels, the one that is the event; by default the last.
        offset: A column or expression added to the linear predictor, such as "log(exposure)".
        firth: Reduce the bias by Firth's method, whose estimates are finite under separation.
        solver: Newton's method, or gradient descent.
        max_iterations: By default 100 for Newton's method and 10,000 for gradient descent.
    """
    return run("glm", **locals())


def iteration_limit(recipe: Recipe) -> int:
    require_choice("solver", recipe["solver"], ("newton", "gradient", None))
    default = 10_000 if recipe["solver"] == "gradient" else 1000 if recipe["firth"] else 100
    return require_count(
        "max_iterations", default if recipe["max_iterations"] is None else recipe["max_iterations"]
    )


@dataclass(frozen=True)
class Likelihood:
    """A family's maximum on some rows."""

    loss: Deviance
    minimum: Minimum
    deviance: float
    theta_error: float = np.nan
    boundary: Boundary | None = None


def maximise(recipe: Recipe, rows: Rows, passes: Passes, loss: Deviance) -> Likelihood:
    layout, limit, error = rows.design.layout, iteration_limit(recipe), np.nan
    is_bounded = get_predictor_bounds(loss) is not None and not recipe["firth"]

    def find_minimum(
        after: Minimum | None, previous: Boundary | None
    ) -> tuple[Minimum, Boundary | None]:
        solver = "newton" if after else recipe["solver"] or "newton"
        steps = 1 if recipe["firth"] else limit
        if not is_bounded:
            return minimum_of(rows, passes, loss, steps, solver, after), None
        if after is None or previous is None:
            # Newton's method finds an interior maximum in a few steps, and crawls along a boundary.
            steps = min(steps, 12) if solver == "newton" else steps
            after = minimum_of(rows, passes, loss, steps, solver, after)
        return minimise_within_bounds(passes, layout, loss, limit, after, previous)

    minimum, boundary = find_minimum(None, None)
    estimated, theta = recipe["family"] == "negative_binomial" and recipe["theta"] is None, np.inf
    for _ in range(limit):
        if recipe["firth"]:
            freedom = (
                max(rows.observation_count - minimum.first.rank, 1)
                if _estimates_dispersion(recipe, loss)
                else None
            )
            if len(minimum.first.absorbed) > 1:
                raise BetahatError(
                    "firth=True needs leverages, which are not computed for several "
                    "many-level factors."
                )
            coefficients, steps, converged = firth(
                passes, layout, loss, minimum.coefficients, freedom, limit
            )
            outcome = replace(
                minimum.outcome, converged=converged, last=minimum.outcome.last._replace(step=None)
            )
            minimum = replace(
                minimum,
                coefficients=coefficients,
                outcome=outcome,
                iterations=steps,
                divergent=None,
            )
        if not estimated:
            break
        earlier, (theta, error) = (
            theta,
            theta_step(passes, layout, loss.link, minimum.coefficients, theta),
        )
        tolerance = (1e-6 if boundary else 1e-8) * max(1, error / theta)
        if theta == earlier or abs(np.log(theta / earlier)) < tolerance:
            break
        loss = Deviance(NegativeBinomial(theta), loss.link)
        if not recipe["firth"]:
            minimum, boundary = find_minimum(minimum, boundary)
    else:
        minimum = replace(
            minimum, outcome=replace(minimum.outcome, converged=False), iterations=limit
        )
    deviance, coefficients, final = minimum.value, minimum.coefficients, loss
    if recipe["firth"]:
        deviance = passes.reduce(
            lambda block: local_loss(
                final, block, combine(block, layout, coefficients), block.responses(1)[0], None
            ).losses.sum()
        )
    return Likelihood(loss, minimum, deviance, error, boundary)


def _estimates_dispersion(recipe: Recipe, loss: Deviance) -> bool:
    return loss.family.estimates_dispersion or recipe["family"].startswith("quasi")


def _response_sums(passes: Passes, loss: Deviance, is_quasi: bool) -> Floats:
    """The log-likelihood's constant, the total weight, the weighted total of the response, the
    number of trials, and the sum of the squared responses over their variances."""

    def summarise(block: Block) -> Floats:
        y, weights = block.responses(1)[0], block.weighted(np.ones(block.size))
        # A row is `copies` observations, each with an equal share of its weight.
        copies = block.extras.get("frequency", 1)
        if "trials" in block.extras:
            copies = weights / block.extras["trials"]
        constants = loss.family.constant(y, block.extras.get("trials", weights / copies)) * copies
        trials = np.sum(block.extras.get("trials", 1) * block.extras.get("frequency", 1))
        if "trials" not in block.extras and "frequency" not in block.extras:
            trials = np.maximum(weights, 1).sum()
        squares = np.nansum(weights * y / loss.family.variance(y, 1 - y / 2) * y) if is_quasi else 0
        return np.array([constants.sum(), weights.sum(), weights @ y, trials, squares])

    return passes.reduce(summarise)


def _null_deviance(rows: Rows, passes: Passes, loss: Deviance, mean: float) -> float:
    """Of the model with only the offset and, if this one spans it, a constant."""
    constant = rows.design.coding.constant is not None

    def bare(block: Block) -> Block:
        return Block(block.rows, block.responses(1), weights=block.weights, extras=block.extras)

    if constant and rows.design.spec.offsets:
        return minimise(Mapped(passes, bare), plain_layout(0, 1, intercept=True), loss, 100).value
    eta = LINKS[loss.link].of_mean(np.array(mean)) if constant else 0.0

    def summarise(block: Block) -> float:
        def losses(y: Floats) -> Floats:
            return loss.at(
                y, np.full((1, len(y)), eta) + block.extras.get("offset", 0), None
            ).losses

        y = block.responses(1)[0]
        return float(
            block.weighted(losses(y) if "offset" in block.extras else by_count(losses, y)).sum()
        )

    return passes.reduce(summarise)


def _advise_on_separation(recipe: Recipe, loss: Deviance, minimum: Minimum) -> str:
    is_available = len(minimum.first.absorbed) < 2 and get_predictor_bounds(loss) is None
    if is_available and recipe["solver"] != "gradient":
        return "Use firth=True, or drop or merge those terms."
    return "Drop or merge those terms."


def _describe_boundary(loss: Deviance, estimates: Estimates) -> Note:
    names = [estimates.names[i] for i in list_untestable_terms(estimates)]
    kind = "probability is 0 or 1" if isinstance(loss.family, Binomial) else "mean is 0"
    message = (
        f"The maximum is on the boundary: some rows' fitted {kind}. Wald's theory fails there, so "
        f"there is no standard error for {listing(names) or 'what depends on those rows'}. Use "
        "anova, or the default link."
    )
    return Note("boundary", message, warning=True)


def _estimate_errors(
    recipe: Recipe, rows: Rows, passes: Passes, found: Likelihood, response_squares: float
) -> tuple[Uncertainty, float, float]:
    """The covariance, the Pearson statistic and the dispersion."""
    layout, loss, minimum, boundary = rows.design.layout, found.loss, found.minimum, found.boundary
    if boundary is None:
        is_robust = recipe["se"] not in (None, "classical") or bool(recipe["cluster"])
        solution, problem, pearson = expected_information(passes, layout, loss, minimum, is_robust)
    else:
        # An estimate that does not depend on these rows has the same error at any weight.
        problem = linearised(passes, layout, loss, minimum.coefficients, "expected")
        problem = boundary.replace_rows(problem, boundary.curvature, lambda block: 0.0)
        solution = least_squares(problem, layout)
        pearson = float(solution.response_norms[0] ** 2)
    df, dispersion = rows.observation_count - minimum.first.rank, 1.0
    if _estimates_dispersion(recipe, loss):
        rounding = 1e-15 if loss.link == "identity" and boundary is None else 1e-13
        is_perfect = pearson <= rounding**2 * response_squares
        dispersion = np.nan if df <= 0 else 0.0 if is_perfect else pearson / df
    solution = replace(solution, rank=minimum.first.rank)
    errors = uncertainty(recipe, rows, problem, solution, np.sqrt([dispersion]))
    if boundary is not None:
        unknown = [boundary.find_directions(problem, solution), errors.covariance.unknown]
        directions = np.hstack([each for each in unknown if each is not None])
        errors = replace(errors, covariance=replace(errors.covariance, unknown=directions))
    return errors, pearson, dispersion


def fit_rows(recipe: Recipe, rows: Rows) -> SingleFit:
    require_one_response(rows, "glm")
    require_two_classes(rows, "For more than two, use classify.")
    loss = loss_of(recipe)
    require_representable_variance(rows, loss)
    design, passes = rows.design, response_rows(rows, loss)
    free = passes
    if design.coding.constant is None and get_predictor_bounds(loss):
        free = release_pinned_rows(passes, design.layout, loss)
    found = maximise(recipe, rows, free, loss)
    loss, minimum, count = found.loss, found.minimum, rows.observation_count
    constant, weight, total, trials, squares = _response_sums(
        passes, loss, _estimates_dispersion(recipe, loss)
    )
    require_variation(rows, loss, total / weight)
    notes = outcome_notes(rows, minimum, _advise_on_separation(recipe, loss, minimum))
    rank, quasi = minimum.first.rank, _estimates_dispersion(recipe, loss)
    df = count - rank
    errors, pearson, dispersion = _estimate_errors(recipe, rows, free, found, squares)
    if dispersion == 0:
        message = (
            "The fit is perfect to within rounding, so its variance is zero and it has no tests."
        )
        notes.append(Note("perfect_fit", message, warning=True))
    if isinstance(loss.family, Binomial) and not recipe["firth"]:
        notes += describe_small_strata_bias(rows, rank, trials)
    estimates = finite_estimates(
        minimum,
        design.coding.names,
        covariance=errors.covariance,
        df=errors.df if quasi or errors.clusters else np.inf,
        level=recipe["level"],
    )
    if found.boundary:
        notes.append(_describe_boundary(loss, estimates))
    loglik = (
        np.nan
        if recipe["family"].startswith("quasi")
        else loss.family.loglik(constant, found.deviance, count, weight)
    )
    figures: dict[str, Any] = {
        "df_resid": df,
        "df_null": count - (design.coding.constant is not None),
        "rank": rank,
        "deviance": found.deviance,
        "null_deviance": _null_deviance(rows, passes, loss, total / weight),
        "pearson_chi2": pearson,
        "dispersion": dispersion,
    }
    parameter, estimated = (
        parameter_of(recipe),
        recipe["family"] == "negative_binomial" and recipe["theta"] is None,
    )
    if recipe["family"] == "negative_binomial":
        parameter = loss.family.theta if isinstance(loss.family, NegativeBinomial) else np.inf
        figures |= {"theta": parameter, "theta_std_error": found.theta_error}
        if parameter == np.inf:
            notes.append(
                Note(
                    "no_overdispersion",
                    "The counts vary no more than a Poisson's, so theta is infinite and this "
                    "is the Poisson fit.",
                )
            )
    figures |= information_criteria(loglik, rank + (quasi or estimated), count)
    figures |= {
        "se": errors.label,
        "iterations": minimum.iterations,
        "converged": minimum.outcome.converged,
    }
    figures |= {"clusters": errors.clusters} if errors.clusters else {}
    predictor = Generalised(
        *minimum.coefficients,
        recipe["family"],
        loss.link,
        parameter,
        plain=hardly_cancels(minimum.coefficients.high, minimum.first.sizes, 1.0),
    )
    return finish(
        _title(recipe), recipe, rows, predictor, estimates, [figures], notes + errors.notes
    )


def _title(recipe: Recipe) -> str:
    power = f", power {parameter_of(recipe):g}" if recipe["family"] == "tweedie" else ""
    return (
        f"GLM ({recipe['family'].replace('_', ' ')}{power}, {link_of(recipe)} "
        f"link{', Firth' * bool(recipe['firth'])})"
    )


def _specify(recipe: Recipe, source: Source) -> Spec:
    check_error_options(recipe)
    iteration_limit(recipe)
    if recipe["firth"] and recipe["solver"] == "gradient":
        raise BetahatError("firth=True has its own solver, so solver='gradient' does not apply.")
    return family_spec(recipe, source)


MODEL = Model(
    _specify,
    on_rows(fit_rows),
    _title,
)
