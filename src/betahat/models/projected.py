"""Principal component regression and partial least squares."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError, require_count
from betahat.core.notes import Note
from betahat.data.source import Source
from betahat.design.rows import Rows
from betahat.design.spec import Spec, formula_spec
from betahat.design.weights import WeightType
from betahat.models.registry import Features, Impute, Model, fitting, on_rows
from betahat.models.tuning import (
    Rule,
    check_tuning_options,
    choice_note,
    path_fit,
    run_tunable,
    sample_of,
    splits_of,
    validated,
)
from betahat.numerics import projections
from betahat.numerics.samples import Sample
from betahat.numerics.units import restore_statistic
from betahat.results.fit import Fit
from betahat.results.recipe import Recipe
from betahat.results.single import SingleFit

_TITLES = {"pcr": "Principal component regression", "pls": "Partial least squares"}
# How far the path goes, unless more components are asked for.
_LONGEST = {"pcr": 200, "pls": 30}
_SHARED = """
        components: Their number; by default it is chosen by cross-validation.
        scale: Standardise the predictors first.
"""


@fitting(_SHARED)
def pcr(
    formula: str,
    data: Any,
    *,
    components: int | None = None,
    scale: bool = True,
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
    """Regress one or more responses on the predictors' first principal components."""
    return run_tunable("pcr", "components", **locals())


@fitting(_SHARED)
def pls(
    formula: str,
    data: Any,
    *,
    components: int | None = None,
    scale: bool = True,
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
    """Regress one or more responses on the directions that covary most with them."""
    return run_tunable("pls", "components", **locals())


def _path(recipe: Recipe, sample: Sample, count: int) -> projections.Projections:
    method = projections.principal if recipe.model == "pcr" else projections.partial
    if recipe["scale"]:
        return method(sample, sample.scales(True), count)
    # Only the columns' relative sizes matter, so the largest stays in its working units.
    exponents = sample.units.columns
    largest = exponents[sample.squares > 0].max(initial=exponents.min(initial=0))
    return method(sample, np.ldexp(1.0, np.clip(largest - exponents, 0, 1000)), count)


def _get_rank_note(recipe: Recipe, sample: Sample, rank: int) -> Note:
    message = f"Only {rank} of components={recipe['components']} differ from rounding error"
    log_sizes = (np.log2(sample.squares) / 2 + sample.units.columns)[sample.squares > 0]
    if recipe["scale"] or not len(log_sizes) or np.ptp(log_sizes) < 20:
        return Note("rank", f"{message}; the rest change nothing.")
    message += ", because the columns' sizes differ widely. Use scale=True, or rescale them."
    return Note("rank", message, warning=True)


def _padded(steps: Floats, count: int) -> Floats:
    """Components beyond those that the rows have change nothing."""
    return steps[np.minimum(np.arange(count + 1), len(steps) - 1)]


def fit_rows(recipe: Recipe, rows: Rows) -> SingleFit:
    wanted = None if recipe["components"] is None else int(recipe["components"])
    whole, splits = splits_of(recipe, rows) if wanted is None else (sample_of(rows), [])
    most = min(len(whole.means), whole.rows - whole.centred)
    if wanted is not None and wanted > most:
        raise BetahatError(f"components={wanted} is more than these rows and columns have, {most}.")
    count = min(most, max(wanted or 0, _LONGEST[recipe.model]))

    def losses(training: Sample, held: Sample) -> Floats:
        errors = held.squared_errors(_path(recipe, training, count).coefficients)
        return _padded((errors * whole.units.relative_responses**2).mean(axis=1), count)

    notes, columns = [], {}
    if wanted is None:
        validation, path = validated(whole, splits, losses, lambda: _path(recipe, whole, count))
        validation = validation.head(len(path.coefficients))
        wanted = validation.chosen(recipe["rule"])
        columns = validation.get_columns(2 * whole.units.responses.max())
        notes.append(choice_note(recipe, "number of components", len(splits)))
    else:
        path = _path(recipe, whole, count)
        if len(path.shares) < wanted:
            notes.append(_get_rank_note(recipe, whole, len(path.shares)))
    length = max(wanted, len(path.coefficients) - 1)
    coefficients = _padded(path.coefficients, length)
    errors = whole.squared_errors(coefficients)
    rss = restore_statistic(errors, 2 * whole.units.responses + whole.units.weight)
    figures = {
        "components": np.arange(length + 1),
        "variance_share": _padded(np.append(0, np.cumsum(path.shares)), length),
        "deviance": rss,
        "rss": rss,
        "r2": 1 - errors / np.where(errors[0] > 0, errors[0], np.nan),
    }
    notes.append(
        Note("shrinkage", "Estimates from a few components are biased, so they have no p-values.")
    )
    return path_fit(
        _TITLES[recipe.model], recipe, rows, whole, coefficients, figures | columns, wanted, notes
    )


def _specify(recipe: Recipe, source: Source) -> Spec:
    check_tuning_options(recipe)
    if recipe["components"] is not None:
        require_count("components", recipe["components"], 0)
    spec = formula_spec(recipe.formula, recipe.options, source)
    if not spec.terms and recipe["features"] is None:
        raise BetahatError("There are no terms to make components of. Add some to the formula.")
    return spec


MODEL = Model(_specify, on_rows(fit_rows), lambda recipe: _TITLES[recipe.model])
