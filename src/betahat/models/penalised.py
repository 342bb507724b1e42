"""Ridge, the lasso and the elastic net, for any GLM family."""

from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError, near_matches
from betahat.core.notes import Note
from betahat.data.source import Source
from betahat.design.rows import Rows
from betahat.design.spec import Spec
from betahat.design.weights import WeightType
from betahat.models import glm_options
from betahat.models.glm_options import FamilyName
from betahat.models.likelihood import require_one_response
from betahat.models.linear_fits import less_offset
from betahat.models.registry import Features, Impute, Model, fitting, on_rows
from betahat.models.tuning import (
    Form,
    Rule,
    check_tuning_options,
    choice_note,
    path_fit,
    run_tunable,
    sample_of,
    splits_of,
    validated,
)
from betahat.models.unpenalised_terms import mark_separation
from betahat.numerics.families import Binomial
from betahat.numerics.losses import Deviance
from betahat.numerics.penalty_paths import path_of, penalty_grid
from betahat.numerics.samples import Sample, Table
from betahat.numerics.shrinkage import Shrinkage
from betahat.numerics.units import restore_statistic
from betahat.results.fit import Fit
from betahat.results.generalised import Generalised
from betahat.results.linear import Linear
from betahat.results.recipe import Recipe
from betahat.results.single import SingleFit

_TITLES = {"ridge": "Ridge", "lasso": "Lasso", "elastic_net": "Elastic net"}
_TOLERANCE = 1e-10
# A fold's fit only ranks the penalties, so a large one need not be as exact.
_FOLD_TOLERANCE = 1e-5
# Leaves room for the range of the penalty grid on each side.
_LARGEST_MULTIPLIER = 1e280
_SHARED = """
        penalty: Its size; by default it is chosen by cross-validation. `fit.path` has the others.
        penalty_factors: Multiples of the penalty for some terms, by name; 0 leaves a term free.
        standardize: Penalise the coefficients of columns scaled to a standard deviation of 1.
        nonnegative: Allow no negative coefficient but the intercept.
"""


@fitting(_SHARED)
def elastic_net(
    formula: str,
    data: Any,
    *,
    penalty: float | None = None,
    l1_ratio: float = 0.5,
    family: FamilyName = "gaussian",
    link: str | None = None,
    trials: str | None = None,
    power: float | None = None,
    theta: float | None = None,
    positive: str | None = None,
    penalty_factors: Mapping[str, float] | None = None,
    standardize: bool = True,
    nonnegative: bool = False,
    folds: int | str = 10,
    rule: Rule = "min",
    seed: int = 0,
    weights: str | None = None,
    weight_type: WeightType | None = None,
    offset: str | None = None,
    impute: Impute = None,
    features: Features = None,
    where: str | None = None,
    by: str | Sequence[str] | None = None,
) -> Fit:
    """Shrink the coefficients, and set some to zero, keeping correlated terms together.

    It minimises `deviance/(2n) + penalty * (l1_ratio*|b|_1 + (1 - l1_ratio)/2*|b|_2^2)`.

    Args:
        l1_ratio: From 0, which is ridge, to 1, which is the lasso.
    """
    return run_tunable("elastic_net", "penalty", **locals())


@fitting(_SHARED)
def lasso(
    formula: str,
    data: Any,
    *,
    penalty: float | None = None,
    family: FamilyName = "gaussian",
    link: str | None = None,
    trials: str | None = None,
    power: float | None = None,
    theta: float | None = None,
    positive: str | None = None,
    penalty_factors: Mapping[str, float] | None = None,
    standardize: bool = True,
    nonnegative: bool = False,
    folds: int | str = 10,
    rule: Rule = "min",
    seed: int = 0,
    weights: str | None = None,
    weight_type: WeightType | None = None,
    offset: str | None = None,
    impute: Impute = None,
    features: Features = None,
    where: str | None = None,
    by: str | Sequence[str] | None = None,
) -> Fit:
    """Set the least useful coefficients to zero: minimise `deviance/(2n) + penalty*|b|_1`."""
    return run_tunable("lasso", "penalty", **locals())


@fitting(_SHARED)
def ridge(
    formula: str,
    data: Any,
    *,
    penalty: float | None = None,
    family: FamilyName = "gaussian",
    link: str | None = None,
    trials: str | None = None,
    power: float | None = None,
    theta: float | None = None,
    positive: str | None = None,
    penalty_factors: Mapping[str, float] | None = None,
    standardize: bool = True,
    nonnegative: bool = False,
    folds: int | str = 10,
    rule: Rule = "min",
    seed: int = 0,
    weights: str | None = None,
    weight_type: WeightType | None = None,
    offset: str | None = None,
    impute: Impute = None,
    features: Features = None,
    where: str | None = None,
    by: str | Sequence[str] | None = None,
) -> Fit:
    """Shrink every coefficient: minimise `deviance/(2n) + penalty/2*|b|_2^2`."""
    return run_tunable("ridge", "penalty", **locals())


def _l1_ratio(recipe: Recipe) -> float:
    return float({"ridge": 0, "lasso": 1}.get(recipe.model, recipe["l1_ratio"]))


def _factors(recipe: Recipe, rows: Rows) -> Floats:
    coding, first = rows.design.coding, int(rows.design.spec.intercept)
    factors = np.ones(rows.design.layout.predictors)
    if given := recipe["penalty_factors"]:
        places: dict[str, Any] = {name: i for i, name in enumerate(coding.names) if i >= first}
        places |= {term.label: term.columns for term in coding.terms[first:]}
        # A factor for one column overrides that for its term, in either order.
        for name, factor in sorted(given.items(), key=lambda item: item[0] in coding.names):
            if name not in places:
                raise BetahatError(
                    f"In penalty_factors, {name!r} is not a term. {near_matches(name, places)}"
                )
            factors[places[name]] = factor
    return factors[first:]


def _get_boundary_response(sample: Sample, loss: Deviance) -> float | None:
    """The response's one value, if that is 0 or 1 and leaves the likelihood without a maximum."""
    if not isinstance(sample, Table) or not loss.family.outside(-np.ones(1))[0]:
        return None
    response = sample.y[0, sample.weights > 0]
    if isinstance(loss.family, Binomial) and response.min() == 1:
        return 1.0
    return None if response.any() else 0.0


def _require_representable_penalty(rows: Rows, sample: Sample, shrinkage: Shrinkage) -> None:
    if sample.units.rescaling is None:
        return
    response = rows.design.response_names[0]
    if sample.units.responses[0] and not shrinkage.allows_rescaled_response:
        raise BetahatError(
            f"The response {response!r} is of order 2**{sample.units.responses[0]}, which is too "
            "extreme for this family. Use family='tweedie' or 'gamma', or correct the values."
        )
    multipliers = shrinkage.per_column(sample, 1.0)[:2]
    is_used = np.outer(
        [shrinkage.l1_ratio > 0, shrinkage.l1_ratio < 1], shrinkage.factors * sample.squares > 0
    )
    is_extreme = is_used & (np.abs(np.log(multipliers)) > np.log(_LARGEST_MULTIPLIER))
    if is_extreme.any():
        name = rows.design.coding.names[int(sample.centred) + is_extreme.any(axis=0).argmax()]
        remedy = "the response" if shrinkage.standardise else "them, or use standardize=True"
        raise BetahatError(
            f"In the units of {name!r} and {response!r}, the penalty is outside the range of "
            f"float64. Rescale {remedy}."
        )


def fit_rows(recipe: Recipe, rows: Rows) -> SingleFit:
    require_one_response(rows, recipe.model)
    glm_options.require_two_classes(rows, "For more than two, use classify.")
    if not rows.design.spec.terms:
        raise BetahatError("There are no terms to shrink. Add some to the formula.")
    loss = glm_options.loss_of(recipe)
    squared = (recipe["family"], loss.link) == ("gaussian", "identity")
    form: Form = "either" if squared else "rows"

    def passes_of(own: Rows) -> Any:
        return less_offset(own) if squared else glm_options.response_rows(own, loss)

    def shrinkage_of(factors: Floats) -> Shrinkage:
        options = bool(recipe["standardize"]), bool(recipe["nonnegative"])
        return Shrinkage(_l1_ratio(recipe), factors, *options, None if squared else loss)

    penalty, shrinkage = recipe["penalty"], shrinkage_of(_factors(recipe, rows))
    whole, splits = (
        splits_of(recipe, rows, form, passes_of)
        if penalty is None
        else (sample_of(rows, form, passes_of), [])
    )
    if (value := _get_boundary_response(whole, loss)) is not None:
        glm_options.require_variation(rows, loss, value)
    _require_representable_penalty(rows, whole, shrinkage)
    predictor_exponent, deviance_exponent = shrinkage.get_exponents(whole.units)
    grid, step = penalty_grid(whole, shrinkage), -1
    if penalty is not None:
        grid = np.union1d(grid[~np.isclose(grid, penalty, 1e-9, 0)], [penalty])[::-1]
        step = int(np.argmax(grid == penalty))

    def losses(training: Sample, held: Sample) -> Floats:
        if _get_boundary_response(training, loss) is not None:
            raise BetahatError(
                f"The response {rows.design.response_names[0]!r} has no event, or only one class, "
                "in a training fold, so the penalty cannot be cross-validated. Give penalty=, or "
                "give folds= a column that spreads each class over two or more folds."
            )
        own = shrinkage
        if len(training.means) != len(whole.means):
            if recipe["penalty_factors"]:
                raise BetahatError(
                    "The folds learn different columns, so penalty_factors needs a penalty=."
                )
            own = shrinkage_of(np.ones(len(training.means)))
        small = training.rows * len(training.means) < 1 << 14
        path = path_of(training, own, grid, _TOLERANCE if small else _FOLD_TOLERANCE)
        return own.deviances(held, path.coefficients)

    def solve() -> tuple[Any, Floats]:
        path = path_of(whole, shrinkage, grid, _TOLERANCE, step + 1)
        null = np.zeros((1, path.coefficients.shape[1]))
        null[0, 0] = whole.response_means[0] * whole.centred
        found = path.coefficients[: path.reached]
        return path, shrinkage.deviances(whole, np.vstack([null, found]) if squared else found)

    notes, columns = [], {}
    if splits:
        validation, (path, deviances) = validated(whole, splits, losses, solve)
        validation = validation.head(path.reached)
        step, columns = validation.chosen(recipe["rule"]), validation.get_columns(deviance_exponent)
        notes.append(choice_note(recipe, "penalty", len(splits)))
    else:
        path, deviances = solve()
    coefficients = path.coefficients[: path.reached]
    restored = restore_statistic(deviances[int(squared) :], deviance_exponent + whole.units.weight)
    figures = {
        "penalty": grid[: path.reached],
        "nonzero": np.count_nonzero(coefficients[:, 1:], axis=1),
        "deviance": restored,
    }
    if squared:
        figures |= {"rss": restored, "r2": 1 - deviances[1:] / (deviances[0] or np.nan)}
    if not path.converged:
        message = "The fit did not converge at every penalty. Use a larger one, or fewer terms."
        notes.append(Note("not_converged", message, warning=True))
    notes.append(Note("shrinkage", "Shrunken estimates are biased, so they have no p-values."))
    parameter = glm_options.parameter_of(recipe)
    generalised = partial(Generalised, family=recipe["family"], link=loss.link, parameter=parameter)
    fit = path_fit(
        _title(recipe),
        recipe,
        rows,
        whole,
        coefficients[:, None],
        figures | columns,
        step,
        notes,
        Linear if squared else generalised,
        np.array([predictor_exponent]),
    )
    return mark_separation(fit, passes_of(rows), loss, shrinkage.factors)


def _title(recipe: Recipe) -> str:
    details = [f"l1_ratio {_l1_ratio(recipe):g}"] * (recipe.model == "elastic_net")
    details += [recipe["family"].replace("_", " ")] * (recipe["family"] != "gaussian")
    return _TITLES[recipe.model] + f" ({', '.join(details)})" * bool(details)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _specify(recipe: Recipe, source: Source) -> Spec:
    check_tuning_options(recipe)
    factors = {} if recipe["penalty_factors"] is None else recipe["penalty_factors"]
    if not isinstance(factors, Mapping):
        raise BetahatError("penalty_factors must map terms to numbers, as in {'age': 0}.")
    sizes = [
        ("penalty", 0 if recipe["penalty"] is None else recipe["penalty"]),
        *(("penalty_factors", f) for f in factors.values()),
    ]
    for option, size in sizes:
        if not (_is_number(size) and 0 <= float(size) < np.inf):
            raise BetahatError(f"{option} must be a number, zero or more, not {size!r}.")
    ratio = recipe["l1_ratio"]
    if recipe.model == "elastic_net" and not (_is_number(ratio) and 0 <= float(ratio) <= 1):
        raise BetahatError(f"l1_ratio must be a number from 0 to 1, not {ratio!r}.")
    if recipe["family"] == "negative_binomial" and recipe["theta"] is None:
        raise BetahatError(
            "With a penalty, negative_binomial needs theta=, which glm can estimate."
        )
    return glm_options.family_spec(recipe, source)


MODEL = Model(_specify, on_rows(fit_rows), _title)
