"""Predicting each fold from a fit to the others."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from betahat.assess import shortcuts
from betahat.assess.folding import Plan
from betahat.assess.outcomes import Outcomes, outcomes_of
from betahat.core.arrays import Ints, Mask
from betahat.core.catalogue import MODULES
from betahat.core.errors import BetahatError
from betahat.core.notes import Note
from betahat.data.folds import Subset
from betahat.data.source import Source
from betahat.design.new_rows import Status
from betahat.design.rows import Rows
from betahat.design.screening import selected
from betahat.formula.parser import parse_relation
from betahat.models.registry import refit
from betahat.results.fit import Fit
from betahat.results.single import SingleFit

_MOST_REFITS = 10_000
# What follows this in a note is the error from a fold's fit, which can quote a cell.
NO_FIT = "there is no fit."


def require_scorable(fit: Any) -> None:
    if not isinstance(fit, Fit):
        raise BetahatError(
            "The first argument must be a fit, such as bh.ols(...) returns, not a "
            f"{type(fit).__name__}."
        )
    if fit.recipe.model not in MODULES:
        raise BetahatError(
            "A stacked fit has no table of rows to score. Compare fit.predict(t) with new "
            "measurements, or state the system with curve."
        )


def used_rows(fit: Fit, source: Source) -> Mask:
    """Which rows the fit used. It refuses data that is not what was fitted."""
    used = np.isfinite(fit.training_values(source, "fitted")[0])
    if fit.recipe.model == "arima":
        # Gaps, and the values that begin the differencing, are part of a series.
        spec = fit.design.spec
        for rows in source.select(spec.columns, fit.design.kinds).stream(
            lambda batch: selected(spec, batch).rows, 1 << 17
        ):
            used[rows] = True
    return used


def _refitted(
    fit: Fit, source: Source, folds: Ints, plan: Plan, wanted: Sequence[int], training: Outcomes
) -> tuple[list[Outcomes], list[Note]]:
    """Each wanted fold's outcomes from a fit to the others, in which everything is learnt anew."""
    if len(wanted) > _MOST_REFITS:
        raise BetahatError(
            f"This model would be fitted {len(wanted):,} times; the limit is "
            f"{_MOST_REFITS:,}. Use folds=10."
        )
    # Standard errors are not needed, and a fold may be too small for them.
    recipe = replace(
        fit.recipe,
        options=fit.recipe.options
        | {
            k: v
            for k, v in {
                "se": "classical",
                "cluster": None,
                "lags": None,
                "intervals": "wald",
            }.items()
            if k in fit.recipe.options
        },
    )
    spec = fit.design.spec
    spec = replace(
        spec,
        keys={role: nodes for role, nodes in spec.keys.items() if role in ("by", "folds")},
        notes=(),
    )
    parts, problems = [], dict[str, list[str]]()
    for fold in wanted:
        try:
            own = refit(
                recipe,
                spec,
                Subset(
                    source, (folds >= 0) & ((folds < fold) if plan.ordered else (folds != fold))
                ),
            )
            parts.append(outcomes_of(own, Subset(source, folds == fold), fit, forecasting=True))
            found = {
                note.kind: note.message
                for note in own.notes
                if note.warning and note.kind not in {n.kind for n in fit.notes}
            }
        except BetahatError as error:
            blank = training.take(folds[training.rows] == fold)
            parts.append(
                replace(
                    blank,
                    prediction=blank.prediction * np.nan,
                    status=np.full(len(blank.rows), Status.NOT_ESTIMABLE),
                    details=None if blank.details is None else blank.details * np.nan,
                )
            )
            found = {"fold_failed": f"{NO_FIT} {error}"}
        for kind, message in found.items():
            problems.setdefault(kind, []).append(f"Without fold {plan.labels[fold]}: {message}")
    notes = [
        Note(
            kind,
            f"{each[0]}{f' (So too for {len(each) - 1} more.)' * (len(each) > 1)}",
            kind in ("fold_failed", "not_converged"),
        )
        for kind, each in problems.items()
    ]
    return parts, notes


def without_columns(fit: Fit, source: Source, names: list[str]) -> Fit:
    """The fit again, if `.` took in a column that only says how to fold."""
    formula = fit.recipe.formula
    if fit.recipe.model in ("curve", "density") or not set(names) & set(fit.design.spec.columns):
        return fit
    offered = fit.design.spec.candidates or fit.design.spec.terms
    named = set(parse_relation(formula, "The formula").right.names)
    terms = tuple(
        term
        for term in offered
        if not any(n in names and n not in named for node in term for n in node.names)
    )
    if len(terms) == len(offered):
        return fit
    return refit(
        fit.recipe, replace(fit.design.spec, terms=terms, candidates=()).resolved(source), source
    )


def held_out_outcomes(
    fit: Fit, whole: Source, used: Mask, plan: Plan, training: Outcomes | None = None
) -> tuple[Outcomes, Outcomes, list[Note]]:
    """The used rows' outcomes when held out, and when fitted; and what went wrong."""
    columns = fit.design.spec.columns
    source = (
        whole
        if whole.names == list(columns) and whole.is_selected
        else whole.select(columns, fit.design.kinds)
    )
    source.expect_passes()
    total, count = fit.fingerprint[:2]
    quick = shortcuts.has_shortcut(fit) and len(plan.folds) == count
    if not quick and training is None:
        training = outcomes_of(fit, Subset(source, used), fit)
    by_row = plan.folds
    if len(by_row) < total:
        by_row = np.full(total, -1, plan.folds.dtype)
        by_row[used] = plan.folds
    parts: list[Outcomes] = []
    wanted: Sequence[int] = range(int(plan.ordered), len(plan.labels))
    if quick and isinstance(fit, SingleFit):
        rows = Rows.again(source, fit.design)
        if len(plan.labels) == count and not plan.ordered:
            held_out, training = shortcuts.leave_one_out(fit, rows)
            # Near leverage 1 the formula loses its digits, so those rows are refitted.
            unsure = held_out.status != Status.OK
            parts, wanted = [held_out.take(~unsure)], plan.folds[unsure].tolist()
        else:
            held_out, training = shortcuts.by_fold_moments(
                fit, rows, by_row, [plan.trained_on(f) for f in range(len(plan.labels))]
            )
            parts, wanted = [held_out.take(plan.folds > 0) if plan.ordered else held_out], []
    assert training is not None
    refits, notes = _refitted(fit, source, by_row, plan, wanted, training)
    outcomes = Outcomes.joined(parts + refits)
    outcomes = outcomes.take(np.argsort(outcomes.rows)) if refits else outcomes
    return outcomes, training, notes
