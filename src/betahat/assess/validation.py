"""Scoring a fit on rows that it has not seen: other data, or folds of its own."""

from typing import Any

import numpy as np

from betahat.assess import shortcuts
from betahat.assess.assessment import Assessment
from betahat.assess.clusters import get_cluster_nodes, read_clusters
from betahat.assess.held_out import held_out_outcomes, require_scorable, used_rows, without_columns
from betahat.assess.metrics import LEAST_PROBABILITY, Scorecard
from betahat.assess.outcomes import Outcomes, outcomes_of
from betahat.assess.planning import FoldOptions, build_plan
from betahat.core.arrays import Ints
from betahat.core.errors import BetahatError, counted, require_count
from betahat.core.notes import Note, raise_warnings
from betahat.core.options import checks_options
from betahat.core.threads import computing, ordered_map
from betahat.data.folds import Subset
from betahat.data.inputs import as_source
from betahat.data.source import Source
from betahat.design.new_rows import STATUS_NAMES
from betahat.formula.tree import Items, is_call
from betahat.results.fit import Fit
from betahat.results.scoring import kept_columns


def _assessment(
    title: str,
    fit: Fit,
    outcomes: Outcomes,
    training: Outcomes | None,
    notes: list[Note],
    clusters: Ints | None = None,
    **more: Any,
) -> Assessment:
    scorable, lost = outcomes.scorable, np.isnan(outcomes.prediction).any(axis=0)
    if not scorable.any():
        raise BetahatError(
            " ".join(
                [
                    "No held-out row has both a response and a prediction.",
                    *(note.message for note in notes),
                ]
            )
        )
    counts = {"nobs": int(np.count_nonzero(scorable)), "unpredicted": int(np.count_nonzero(lost))}
    counts["dropped"] = len(scorable) - counts["nobs"] - counts["unpredicted"]
    if counts["unpredicted"]:
        causes = ", ".join(
            f"{STATUS_NAMES[s]} {n:,}"
            for s, n in enumerate(np.bincount(outcomes.status[lost]))
            if n
        )
        notes.append(
            Note(
                "unpredicted",
                f"{counted(counts['unpredicted'], 'held-out row')} could not be predicted "
                f"({causes}): counted, but not scored.",
            )
        )
    if counts["dropped"]:
        notes.append(
            Note(
                "missing",
                f"{counted(counts['dropped'], 'row')} had no response or no weight, and so no "
                "score.",
            )
        )
    scored = outcomes if scorable.all() else outcomes.take(scorable)
    if (
        fit.detail_names[:1]
        and fit.detail_names[0].startswith("probability")
        and scored.details is not None
    ):
        given = scored.details[scored.actual[0].astype(int), np.arange(counts["nobs"])] * (
            scored.actual[0] >= 0
        )
        if hopeless := int((given < LEAST_PROBABILITY).sum()):
            message = (
                f"The actual class of {counted(hopeless, 'row')} was given no chance, as when "
                f"training lacks it; the cross-entropy counts that as {LEAST_PROBABILITY:g}."
            )
            notes.append(Note("zero_probability", message))
    if fit.recipe.model == "density" and len(impossible := scored.rows[scored.prediction[0] == 0]):
        notes.append(
            Note(
                "zero_density",
                f"The density is zero at {counted(len(impossible), 'row')} (first: row "
                f"{impossible[0]}), so the risk is infinite.",
                warning=True,
            )
        )
    cards = [Scorecard(scored, None if clusters is None else clusters[scorable])]
    cards += (
        []
        if training is None
        else [Scorecard(training if training.scorable.all() else training.take(training.scorable))]
    )
    held_out, *empirical = (ordered_map if counts["nobs"] > 100_000 else map)(
        lambda card: card.metrics(fit), cards
    )
    raise_warnings(notes)
    return Assessment(
        title, fit, outcomes, held_out, next(iter(empirical), {}), counts, tuple(notes), **more
    )


@checks_options
def evaluate(fit: Fit, data: Any, *, keep: Any = None) -> Assessment:
    """Score a fit on every row of other data, beside its error on its own rows if it holds them."""
    require_scorable(fit)
    source, notes, training = as_source(data), list[Note](), None
    with computing():
        outcomes = outcomes_of(fit, source, fit)
        if "weights" in fit.design.spec.numbers and not set(
            fit.design.spec.columns_of([fit.design.spec.numbers["weights"]])
        ) <= set(source.names):
            notes.append(
                Note(
                    "unweighted",
                    "The fit is weighted, but this data has no weights, so its rows count alike.",
                    warning=True,
                )
            )
        if fit.source is not None:
            training = outcomes_of(fit, Subset(fit.source, used_rows(fit, fit.source)), fit)
        clusters = None
        if set(fit.design.spec.columns_of(get_cluster_nodes(fit))) <= set(source.names):
            clusters = read_clusters(
                [(fit, source)], np.ones(outcomes.rows.max(initial=0) + 1, bool)
            )
        return _assessment(
            "Evaluation",
            fit,
            outcomes,
            training,
            notes,
            None if clusters is None else clusters.codes,
            kept=kept_columns(keep, source, outcomes.rows, ()),
        )


def _learns_its_classes(fit: Fit) -> bool:
    learnt = [
        node for node in fit.design.spec.responses[0].walk() if node.text in fit.design.states
    ]
    return any(
        not (
            is_call(node, "cut")
            and isinstance(node.children[1], Items)
            and "quantiles" not in node.text
        )
        for node in learnt
    )


@checks_options
def cross_validate(
    fit: Fit,
    *,
    folds: int | str = 10,
    groups: str | None = None,
    time: str | None = None,
    horizon: int | None = None,
    seed: int = 0,
    keep: Any = None,
    data: Any = None,
) -> Assessment:
    """Estimate a model's error on new rows, by fitting it again without each fold.

    Args:
        fit: Any fit. Everything that it learns, such as levels and knots, is learnt in each fold.
        folds: Their number, "loo" for one row each, or a column of fold labels.
        groups: A column whose groups are never split between folds; by default, the fit's clusters.
        time: A column to order by; each fold is then predicted from earlier rows only.
        horizon: For arima, whose folds are forecasts from rolling origins: the steps in each.
        seed: For the random folds, which are stratified by class.
        keep: Columns of the data, such as an identifier, to copy to `predictions`.
        data: The rows that were fitted, if the fit was saved or pickled.
    """
    require_scorable(fit)
    options = FoldOptions(folds, groups, time, horizon, require_count("seed", seed, 0))
    options.require_seed_applies([fit])
    return validate_fit(fit, fit.training_source(data), options, keep)


def validate_fit(fit: Fit, whole: Source, options: FoldOptions, keep: Any = None) -> Assessment:
    if fit.classes is not None and _learns_its_classes(fit):
        raise BetahatError(
            "Each fold would learn other classes for this response. Give cut() its breaks, "
            "or make the classes a column."
        )
    with computing():
        fit = without_columns(fit, whole, options.columns)
        source = whole.select(fit.design.spec.columns, fit.design.kinds)
        source.expect_passes()
        total, count = fit.fingerprint[:2]
        quick, strata, training = shortcuts.has_shortcut(fit), None, None
        used = (
            np.ones(total, bool)
            if quick and total == count == source.size
            else used_rows(fit, source)
        )
        if not quick:
            training = outcomes_of(fit, Subset(source, used), fit)
            if training.details is not None or (
                training.deviances is not None and np.isin(training.actual, (0, 1)).all()
            ):
                strata = training.actual[0].astype(np.int16)
        plan = build_plan([(fit, whole)], used, strata, options)
        outcomes, training, notes = held_out_outcomes(fit, source, used, plan, training)
        held_out = plan.folds > 0 if plan.ordered else slice(None)
        return _assessment(
            plan.title,
            fit,
            outcomes,
            training,
            [*plan.notes, *notes],
            None if plan.clusters is None else plan.clusters[held_out],
            folds=(plan.folds[held_out], plan.labels),
            kept=kept_columns(keep, whole, outcomes.rows, ()),
        )
