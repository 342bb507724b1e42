"""Choosing a subset of the terms for least squares."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, Literal, get_args

import numpy as np

from betahat.core import limits
from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError, require_choice, require_count
from betahat.core.notes import Note
from betahat.data.source import Source
from betahat.design.rows import Rows, with_rows
from betahat.design.spec import Spec, formula_spec
from betahat.design.weights import WeightType
from betahat.models import ols
from betahat.models.likelihood import require_one_response
from betahat.models.registry import Features, Impute, Model, fitting, run
from betahat.models.tuning import (
    Rule,
    check_tuning_options,
    choice_note,
    refuse_unused_tuning,
    sample_of,
    splits_of,
    validated,
)
from betahat.numerics.samples import Covariances, Sample
from betahat.numerics.subsets import Search, Subset, Terms
from betahat.numerics.units import restore_statistic
from betahat.results.fit import Fit
from betahat.results.recipe import Recipe
from betahat.results.single import SingleFit

Method = Literal["stepwise", "forward", "backward", "best"]
Criterion = Literal["aic", "bic", "cv"]


@fitting()
def select(
    formula: str,
    data: Any,
    *,
    method: Method = "stepwise",
    criterion: Criterion = "aic",
    size: int | None = None,
    folds: int | str = 10,
    rule: Rule = "min",
    seed: int = 0,
    weights: str | None = None,
    weight_type: WeightType | None = None,
    offset: str | None = None,
    level: float = 0.95,
    impute: Impute = None,
    features: Features = None,
    where: str | None = None,
    by: str | Sequence[str] | None = None,
) -> Fit:
    """Choose among the formula's terms, and fit those by least squares. `fit.path` has the steps.

    A factor moves whole, and an interaction keeps its main effects. The same rows choose the terms
    and estimate them, so the estimates have no p-values or intervals, and their standard errors are
    too small.

    Args:
        method: From the full model, dropping or restoring a term at each step; only adding; only
            dropping; or the exact best subset.
        criterion: What to minimise. With cv, each fold does its own search, and they choose a size.
        size: The most columns to keep beside the intercept, in place of the criterion.
    """
    if size is not None and criterion != "aic":
        raise BetahatError(
            f"size={size!r} takes the place of criterion={criterion!r}. Remove one of the two."
        )
    untuned_by = "size" if size is not None else "criterion" if criterion != "cv" else None
    options = locals()
    refuse_unused_tuning(options, options.pop("untuned_by"))
    return run("select", **options)


def _terms(rows: Rows) -> Terms:
    first = int(rows.design.spec.intercept)
    coded = rows.design.coding.terms[first:]
    sets = [{variable.text for variable in term.variables} for term in coded]
    needs = np.zeros((len(sets), len(sets)), bool)
    for i, own in enumerate(sets):
        if len(own) > 1:
            needs[i] = [other < own for other in sets]
    return Terms([np.arange(t.columns.start, t.columns.stop) - first for t in coded], needs)


def _count_observations(recipe: Recipe, sample: Sample) -> Covariances:
    """The sample with frequency weights counted as rows."""
    assert isinstance(sample, Covariances)
    if recipe["weight_type"] != "frequency":
        return sample
    return replace(sample, rows=round(np.ldexp(sample.weight, sample.units.weight)))


def _search(recipe: Recipe, sample: Sample, terms: Terms) -> list[Subset]:
    sample = _count_observations(recipe, sample)
    search, method, rows = Search(sample, terms), recipe["method"], sample.rows
    if method != "forward" and sample.count > search.most:
        raise BetahatError(
            f"method={method!r} starts from all {sample.count:,} columns, too many for {rows:,} "
            "rows. Use method='forward', or lasso."
        )
    if method == "best":
        return list(search.best())
    cost = np.log(rows) if recipe["criterion"] == "bic" else 2

    def score(ranks: Any, left: Any) -> Floats:
        return rows * np.log(np.maximum(left, 1e-14)) + cost * ranks

    both = method == "stepwise" and recipe["criterion"] != "cv" and recipe["size"] is None
    forward = method == "forward"
    return list(search.walk(not forward, forward or both, not forward, score, both))


def _within(subsets: list[Subset], size: int) -> int:
    """The place of the best of those that have no more columns than this."""
    return min(
        (i for i, subset in enumerate(subsets) if subset.rank <= size),
        key=lambda i: (round(subsets[i].unexplained, 13), subsets[i].members.sum()),
    )


def _path(rows: Rows, sample: Covariances, subsets: list[Subset], best: bool) -> dict[str, Any]:
    labels = np.array(
        [term.label for term in rows.design.coding.terms[int(sample.centred) :]], object
    )
    ranks = np.array([subset.rank for subset in subsets])
    total = sample.products[-1, -1] * sample.weight
    rss_exponent = 2 * sample.units.responses[0] + sample.units.weight
    rss, count = (
        total * np.array([subset.unexplained for subset in subsets]),
        ranks + sample.centred,
    )
    figures = ols.gaussian_figures(
        sample.rows,
        count,
        np.sqrt(np.maximum(rss, 1e-14 * total)),
        np.sqrt(total),
        sample.centred,
        # The log-likelihood's other term, which converts it from working units.
        rows.tally.log_weights - sample.rows * rss_exponent * np.log(2),
    )
    moves = [""] + [
        " ".join(
            f"{'+' if b.members[t] else '-'} {labels[t]}"
            for t in np.flatnonzero(a.members ^ b.members)
        )
        for a, b in pairwise(subsets)
    ]
    return {
        "move": moves if best else ["start", *moves[1:]],
        "size": ranks,
        "rss": restore_statistic(rss, rss_exponent),
        **{name: figures[name] for name in ("r2", "adj_r2", "aic", "bic")},
        "cp": rss / figures["sigma"][ranks.argmax()] ** 2 + 2 * count - sample.rows,
        "terms": [" + ".join(labels[subset.members]) or "1" for subset in subsets],
    }


def _choose(recipe: Recipe, rows: Rows) -> tuple[Subset, dict[str, Any], list[Note]]:
    require_one_response(rows, "select")
    if rows.design.factors and not rows.design.spec.intercept:
        raise BetahatError("With factors, select needs the intercept.")
    terms, size, criterion = _terms(rows), recipe["size"], recipe["criterion"]
    crossed = criterion == "cv" and size is None
    whole, splits = (
        splits_of(recipe, rows, "covariances") if crossed else (sample_of(rows, "covariances"), [])
    )
    subsets = _search(recipe, whole, terms)
    path, notes = (
        _path(rows, _count_observations(recipe, whole), subsets, recipe["method"] == "best"),
        [],
    )

    def losses(training: Sample, held: Sample) -> Floats:
        if len(training.means) != len(whole.means):
            raise BetahatError("The folds learn different columns. Use criterion='aic' or 'bic'.")
        own = _search(recipe, training, terms)
        slopes = np.array([own[_within(own, k)].slopes for k in range(max(path["size"]) + 1)])
        return held.squared_errors(training.with_intercepts(slopes[:, None]))[:, 0]

    if crossed:
        validation = validated(whole, splits, losses)[0]
        columns = validation.get_columns(2 * whole.units.responses[0])
        path |= {name: column[path["size"]] for name, column in columns.items()}
        size = validation.chosen(recipe["rule"])
        notes.append(choice_note(recipe, "size", len(splits)))
    if size is not None:
        step = _within(subsets, size)
    elif recipe["method"] == "best":
        # A constant or duplicated column ties with the subset that lacks it, which comes first.
        scores = np.nan_to_num(path[criterion])
        step = int(np.argmax(scores <= scores.min() + 1e-7))
    else:
        step = int(np.argmax(np.append(np.diff(path[criterion]) > 1e-7, True)))
    path["chosen"] = np.arange(len(subsets)) == step
    return subsets[step], {name: np.asarray(c).tolist() for name, c in path.items()}, notes


def _estimate(recipe: Recipe, spec: Spec, source: Source) -> SingleFit:
    # In a fold, the search starts again from every candidate.
    spec = replace(spec, terms=spec.candidates or spec.terms, candidates=())
    if not spec.terms:
        raise BetahatError("There are no terms to choose among. Add some to the formula.")
    if recipe["method"] == "best" and len(spec.terms) > limits.BEST_SUBSET_TERMS:
        raise BetahatError(
            f"The best subset of {len(spec.terms):,} terms would take too long; the limit is "
            f"{limits.BEST_SUBSET_TERMS}. Use method='stepwise', or lasso."
        )

    def use(rows: Rows) -> SingleFit:
        subset, path, notes = _choose(recipe, rows)
        kept = tuple(
            term for term, member in zip(spec.terms, subset.members, strict=True) if member
        )
        is_sampled = spec.weight_type == "sampling"
        plain = replace(
            recipe, options=recipe.options | {"se": "HC1" if is_sampled else "classical"}
        )
        fit = ols.fit_rows(plain, Rows.again(rows.source, rows.design.narrowed(kept)))
        message = (
            f"{len(kept)} of {len(spec.terms)} terms were kept. The same rows chose them, so "
            "the standard errors are optimistic, and there are no p-values or confidence "
            "intervals. To test these terms, fit them with ols to other rows."
        )
        figures = {k: v for k, v in fit.figures[0].items() if k not in ("f", "f_p_value")}
        figures["se"] = "naive"
        return replace(
            fit,
            title=_title(recipe),
            recipe=recipe,
            notes=(*fit.notes, *notes, Note("selection", message)),
            estimates=replace(fit.estimates, is_selected=True),
            figures=[figures | {"size": subset.rank}],
            tables={"path": path},
        )

    return with_rows(source, spec, use)


def _title(recipe: Recipe) -> str:
    name = "Best subset" if recipe["method"] == "best" else f"{recipe['method'].title()} selection"
    return name + f" by {recipe['criterion'].upper()}" * (recipe["size"] is None)


def _specify(recipe: Recipe, source: Source) -> Spec:
    require_choice("method", recipe["method"], get_args(Method))
    require_choice("criterion", recipe["criterion"], get_args(Criterion))
    check_tuning_options(recipe)
    if (
        recipe["weight_type"] == "sampling"
        and recipe["criterion"] != "cv"
        and recipe["size"] is None
    ):
        raise BetahatError(
            "With weight_type='sampling' there is no AIC or BIC. Use criterion='cv', or size=."
        )
    if recipe["size"] is not None:
        require_count("size", recipe["size"], 0)
    return formula_spec(recipe.formula, recipe.options, source)


MODEL = Model(_specify, _estimate, _title)
