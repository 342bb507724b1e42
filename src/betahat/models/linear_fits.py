"""What every model that ends in a least-squares solution does around it."""

from dataclasses import replace
from typing import Any

import numpy as np

from betahat.core.errors import BetahatError, counted, listing
from betahat.core.notes import Note
from betahat.design.design import Design
from betahat.design.rows import Rows
from betahat.design.weights import describe_assumed_type
from betahat.formula.tree import is_call
from betahat.numerics import doubled
from betahat.numerics.block import Block, Mapped, Passes
from betahat.numerics.doubled import Doubled
from betahat.numerics.least_squares import require_room
from betahat.numerics.solution import Solution
from betahat.results.degeneracy import withhold_invalid_statistics
from betahat.results.estimates import Estimates
from betahat.results.predictor import Predictor
from betahat.results.recipe import Recipe
from betahat.results.single import SingleFit

_MOST_NAMED = 5
_LIKELIHOODS = frozenset({"loglik", "aic", "aicc", "bic"})


def _too_wide(rows: Rows, count: int) -> BetahatError:
    return BetahatError(
        f"The model has more terms ({rows.design.layout.predictors:,}) than rows ({count:,}), so "
        f"it has no single best fit. Most come from {rows.design.coding.widest}. Use ridge, "
        "lasso, elastic_net, pcr or pls, which are made for this; or fewer terms."
    )


def require_solvable(rows: Rows, absorbing: bool = True, outputs: int = 1) -> None:
    """Refuse what is plainly too wide before any pass."""
    design, size = rows.design, rows.source.size
    if (
        size is not None
        and design.layout.predictors > size > 0
        and design.layout.width > max(size, 100)
    ):
        raise _too_wide(rows, size)
    require_room(design.layout, design.coding.widest, absorbing, outputs)


def _dependence(rows: Rows, names: list[str], solution: Solution, direction: Any) -> str:
    column = np.flatnonzero(direction * solution.aliased)[-1]
    shares = np.abs(direction) * solution.sizes
    is_involved = shares > 1e-9 * shares[column]
    is_involved[column] = False
    others = [names[i] for i in np.flatnonzero(is_involved)]
    if len(others) > 6 and len(names) == rows.design.layout.predictors:
        others = [t.label for t in rows.design.coding.terms if is_involved[t.columns].any()]
    if not solution.sizes[column] or not others:
        return f"{names[column]} is zero in every row"
    if others == ["Intercept"]:
        return f"{names[column]} is constant, and so collinear with the intercept"
    return (
        f"{names[column]} is collinear with "
        f"{', '.join(others[:6])}{' and others' * (len(others) > 6)}"
    )


def solution_notes(rows: Rows, solution: Solution, names: list[str]) -> list[Note]:
    count, notes = rows.observation_count, []
    if solution.rank >= count < len(solution.aliased) - bool(solution.absorbed):
        raise _too_wide(rows, count)
    if solution.absorbed:
        labels = [
            term.label for term in rows.design.coding.terms if term.columns in solution.absorbed
        ]
        message = (
            "their levels and the intercept have estimates but no standard errors, and "
            "predictions have no intervals"
        )
        notes.append(
            Note("absorbed", f"Absorbed the many levels of {' and '.join(labels)}: {message}.")
        )
    aliased = np.flatnonzero(solution.aliased)
    if len(aliased):
        explained = int(solution.aliased[solution.covered].sum())
        own = np.zeros_like(solution.aliased)
        own[solution.covered] = True
        reduced = replace(solution, aliased=solution.aliased & own)
        reasons = [
            _dependence(rows, names, reduced, row)
            for row in solution.null[: min(explained, _MOST_NAMED)]
        ]
        rest = [names[i] for i in aliased[~own[aliased]]] + [
            names[i] for i in aliased[own[aliased]][_MOST_NAMED:]
        ]
        if rest:
            reasons.append(f"{listing(rest, 3)} cannot be told apart from other terms (collinear)")
        notes.append(
            Note(
                "aliased",
                f"No estimate for {counted(len(aliased), 'term')}: {'; '.join(reasons)}.",
                warning=True,
            )
        )
    if len(solution.fragile):
        message = (
            f"{listing([names[i] for i in solution.fragile])} would be collinear with earlier "
            "terms but for the rounding of float32 storage, so the estimates involved may be "
            "noise. Drop it, or store the columns as float64."
        )
        notes.append(Note("float32", message, warning=True))
    if not solution.trusted:
        message = (
            "The columns are so nearly dependent that the usual accuracy could not be confirmed. "
            "Drop or centre some."
        )
        notes.append(Note("accuracy", message, warning=True))
    if solution.rank == count:
        message = (
            f"There are as many terms as rows ({count:,}): the fit is exact, and has no standard "
            "errors."
        )
        notes.append(Note("saturated", message, warning=True))
    return notes


def estimates_of(solution: Solution, names: list[str], **fields: Any) -> Estimates:
    values = np.where(solution.aliased, np.nan, solution.coefficients.high)
    lacking: dict[str, Any] = (
        {"null": solution.null, "sizes": solution.sizes} if len(solution.null) else {}
    )
    return Estimates(names, values, **lacking, **fields)


def _withhold_ordered_tests(
    design: Design, estimates: Estimates, notes: list[Note]
) -> tuple[Estimates, list[Note]]:
    """The response chose the order of `ordered_binary`'s levels, which biases each indicator."""
    if estimates.covariance is None or not design.states or design.spec.numeric:
        return estimates, notes
    terms = [
        term
        for term in design.coding.terms
        if any(is_call(variable.node, "ordered_binary") for variable in term.variables)
    ]
    if not terms:
        return estimates, notes
    term_df = np.full(len(estimates.names), float(estimates.df))
    for term in terms:
        term_df[term.columns] = np.nan
    message = (
        f"The response chose the order of the levels in {listing([t.label for t in terms])}, so "
        "its indicators have no p-values or intervals. anova tests the whole term."
    )
    return replace(estimates, term_df=term_df), [*notes, Note("selection", message)]


def finish(
    title: str,
    recipe: Recipe,
    rows: Rows,
    predictor: Predictor,
    estimates: Estimates,
    figures: list[dict[str, Any]],
    notes: list[Note],
) -> SingleFit:
    tally = rows.tally
    counts: dict[str, Any] = {"nobs": rows.observation_count, "dropped": tally.missing}
    spec = rows.design.spec
    if "weights" in spec.numbers and "weight_type" not in figures[0]:
        counts["weight_type"] = spec.weight_type or "precision"
        if spec.weight_type == "frequency":
            counts["rows"] = tally.used
        elif spec.weight_type == "sampling":
            # A likelihood weighted by sampling weights is not the sample's.
            figures = [own | dict.fromkeys(own.keys() & _LIKELIHOODS, np.nan) for own in figures]
        elif spec.weight_type is None and estimates.covariance is not None:
            notes = notes + describe_assumed_type(spec.numbers["weights"], rows.sample().weights)
    design = rows.design.without_keys()
    estimates, notes = _withhold_ordered_tests(design, estimates, notes)
    estimates, notes = withhold_invalid_statistics(estimates, figures, notes)
    all_notes = (*rows.notes(), *notes)
    return SingleFit(
        title,
        recipe,
        design,
        all_notes,
        None,
        tally.fingerprint,
        predictor,
        estimates,
        [counts | own for own in figures],
        span=tally.span.ends,
    )


def less_offset(rows: Any, design: Design | None = None) -> Passes:
    """The rows, or other passes of this design, with the offset taken from each response,
    exactly."""
    design = design or rows.design
    if not design.spec.offsets:
        return rows
    count = design.layout.responses

    def change(block: Block) -> Block:
        offset, first = Doubled(-block.extras["offset"], 0.0), block.width - count
        own = [
            doubled.add(Doubled(y, block.lows.get(first + i, 0.0)), offset)
            for i, y in enumerate(block.responses(count))
        ]
        changed = block.with_responses(count, [y.high for y in own])
        return replace(changed, lows=changed.lows | {first + i: y.low for i, y in enumerate(own)})

    return Mapped(rows, change)
