"""Ranking models by their error on the same held-out rows."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import polars as pl

from betahat.assess.held_out import held_out_outcomes, require_scorable, used_rows, without_columns
from betahat.assess.metrics import Scorecard
from betahat.assess.outcomes import Outcomes, outcomes_of
from betahat.assess.planning import FoldOptions, build_plan
from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError, counted, require_choice, require_count
from betahat.core.notes import raise_warnings, warn
from betahat.core.options import checks_options
from betahat.core.threads import computing
from betahat.data.folds import Subset
from betahat.design.evaluation import Evaluator
from betahat.formula.calculus import inverse
from betahat.formula.tree import Name
from betahat.numerics.faults import choose_unit
from betahat.results.fit import Fit
from betahat.results.tables import rows_at, table

Fits = Sequence[Fit] | Mapping[str, Fit]


def named(fits: Any) -> dict[str, Fit]:
    """By the caller's names, or by as much of each one's title and formula as tells them apart."""
    own = (
        list(fits.values())
        if isinstance(fits, Mapping)
        else fits
        if isinstance(fits, list | tuple)
        else [fits]
    )
    if not own or not all(isinstance(fit, Fit) for fit in own):
        raise BetahatError("Give a list of fits, or a mapping from names to fits.")
    if isinstance(fits, Mapping):
        return {str(name): fit for name, fit in fits.items()}
    titles, formulas = [fit.title for fit in own], [fit.recipe.text for fit in own]
    if len(set(formulas)) > 1:
        titles = (
            formulas
            if len(set(titles)) == 1
            else [f"{t}: {f}" for t, f in zip(titles, formulas, strict=True)]
        )
    counts = Counter(titles)
    return {
        t + f" ({i + 1})" * (counts[t] > 1): fit
        for i, (t, fit) in enumerate(zip(titles, own, strict=True))
    }


def in_own_units(fit: Fit, outcomes: Outcomes) -> tuple[str, Floats, Floats]:
    """The response's name, values and predictions, with any function of it undone."""
    spec, (actual,), (prediction,) = fit.design.spec, outcomes.actual, outcomes.prediction
    node, columns = spec.responses[0], spec.columns_of(spec.responses)
    undone = inverse(node, Name("value")) if len(columns) == 1 and node.children else None
    if undone is None or fit.design.responses[0].levels:
        return node.text, actual, prediction
    own = (
        Evaluator({"value": values}, {}, precise=False)(undone) for values in (actual, prediction)
    )
    return Name(columns[0]).text, *own  # type: ignore[return-value]


def _losses(fit: Fit, outcomes: Outcomes, metric: str, unit: float) -> tuple[str, Floats]:
    response, actual, prediction = in_own_units(fit, outcomes)
    if metric != "error_rate":
        if fit.classes is not None:
            raise BetahatError("A classifier is compared by metric='error_rate'.")
        return response, np.abs((actual - prediction) / unit) ** (2 if metric == "rmse" else 1)
    if fit.classes is None and not np.isin(actual[np.isfinite(actual)], (0, 1)).all():
        raise BetahatError("An error rate needs classes, or a response of 0 and 1.")
    predicted = prediction if fit.classes is not None else prediction > 0.5
    return response, (actual != predicted) + 0 * prediction


@checks_options
def compare(
    fits: Fits,
    *,
    metric: Literal["rmse", "mae", "error_rate"] | None = None,
    folds: int | str = 10,
    groups: str | None = None,
    time: str | None = None,
    seed: int = 0,
    data: Any = None,
) -> pl.DataFrame:
    """Rank any models of one response by cross-validation on the same rows and folds.

    `difference` is each one's error less the best's. A difference under about twice its standard
    error could be chance. A model of `log(y)` is scored on `y`. The first fit's weights score all.

    Args:
        fits: A list, or a mapping from names to fits.
        metric: By default the error rate if any is a classifier, and otherwise the root mean
            squared error.
        folds: Their number, "loo" for one row each, or a column of fold labels.
        groups: A column whose groups are never split between folds; by default, the fits' clusters.
        time: A column to order by; each fold is then predicted from earlier rows only.
        seed: For the random folds.
        data: The rows that were fitted, if the fits were saved or pickled.
    """
    require_choice("metric", metric, ("rmse", "mae", "error_rate", None))
    options = FoldOptions(folds, groups, time, seed=require_count("seed", seed, 0))
    models = named(fits)
    options.require_seed_applies(list(models.values()))
    for name, fit in models.items():
        require_scorable(fit)
        if len(fit.design.response_names) != 1 or not fit.design.responses:
            raise BetahatError(f"{name!r} does not predict one response, so it cannot be ranked.")
    if len({fit.fingerprint[0] for fit in models.values()}) > 1:
        raise BetahatError("The fits are of different data. Fit them all to the same table.")
    classes = any(fit.classes is not None for fit in models.values())
    metric = metric or ("error_rate" if classes else "rmse")
    with computing():
        sources = [fit.training_source(data) for fit in models.values()]
        own = [
            without_columns(f, s, options.columns)
            for f, s in zip(models.values(), sources, strict=True)
        ]
        each = [used_rows(fit, source) for fit, source in zip(own, sources, strict=True)]
        used = np.logical_and.reduce(each)
        if lost := int((np.logical_or.reduce(each) & ~used).sum()):
            warn(
                f"{counted(lost, 'row')} that only some of the fits use had no part in the "
                "comparison."
            )
        first = outcomes_of(own[0], Subset(sources[0], used), own[0])
        strata = first.actual[0].astype(np.int16) if metric == "error_rate" else None
        plan = build_plan(list(zip(own, sources, strict=True)), used, strata, options)
        # A table has no notes.
        for note in plan.notes:
            warn(note.message)
        unit = 1.0 if metric == "error_rate" else choose_unit(in_own_units(own[0], first)[1])
        losses, actuals = (
            np.full((len(own), len(used)), np.nan),
            np.full((len(own), len(used)), np.nan),
        )
        responses = set()
        for i, (fit, source) in enumerate(zip(own, sources, strict=True)):
            outcomes, _, notes = held_out_outcomes(fit, source, used, plan)
            response, losses[i, outcomes.rows] = _losses(fit, outcomes, metric, unit)
            actuals[i, outcomes.rows] = 0 if classes else in_own_units(fit, outcomes)[1]
            responses.add(response)
            raise_warnings(notes)
        scored = np.isfinite(losses).all(axis=0)
        tolerance = 1e-9 * np.abs(actuals[0, scored]).max(initial=0)
        if len(responses) > 1 or not np.allclose(
            actuals[:, scored], actuals[0, scored], 1e-6, tolerance
        ):
            raise BetahatError(
                f"The fits are not of one response ({', '.join(sorted(responses))}) in the same "
                "rows."
            )
        if not scored.any():
            raise BetahatError("No held-out row could be predicted by all the models.")
        if lost := len(outcomes.rows) - int(scored.sum()):
            warn(
                f"{counted(lost, 'held-out row')} that some model could not predict had no part in "
                "the comparison."
            )
        card = Scorecard(
            first.take(scored[used]), None if plan.clusters is None else plan.clusters[scored[used]]
        )
        losses = losses[:, scored]
        values = np.array([card.average(row) for row in losses])
        if metric == "rmse":
            values = np.sqrt(values)
            losses /= 2 * np.where(values > 0, values, 1)[:, None]
        values, losses = values * unit, losses * unit
        best = values.argmin()
        frame = table(
            {
                "model": list(models),
                metric: values,
                "std_error": np.array([card.mean(row).error for row in losses]),
                "difference": values - values[best],
                "difference_std_error": np.array(
                    [card.mean(row - losses[best]).error for row in losses]
                ),
                "nobs": [int(scored.sum())] * len(own),
            }
        )
    return rows_at(frame, np.argsort(values, kind="stable"))
