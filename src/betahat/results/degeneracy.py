"""Which statistics a degenerate fit must not report, and why. Every model's fit passes here.

A model states facts: `converged`, a covariance with a zero scale or with unknown directions, and
the directions in which coefficients diverge. `terms`, `test`, `anova`, `derive` and `augment` all
read the covariance, so what is null there is null in each.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from betahat.core.arrays import Floats
from betahat.core.errors import listing
from betahat.core.notes import Note, warn
from betahat.results.estimates import Covariance, Estimates

# The notes by which a model has already given the reason for a null standard error.
_REASON_KINDS = frozenset(
    {"not_converged", "saturated", "perfect_fit", "leverage_one", "single_cluster", "boundary"}
)


def has_converged(figures: Mapping[str, Any], estimates: Estimates) -> bool:
    """A separated fit counts, since its finite estimates and its deviance are at their limits."""
    return bool(figures.get("converged", True)) or estimates.divergent is not None


def list_untestable_terms(estimates: Estimates) -> list[int]:
    """The indices of the terms that have an estimate and a covariance, but no standard error."""
    if estimates.covariance is None or not estimates.testable:
        return []
    covered = estimates.covariance.covered
    is_null = np.isnan(estimates.errors) & np.isfinite(estimates.values)
    return covered[is_null.any(axis=0)[covered]].tolist()


def withhold_invalid_statistics(
    estimates: Estimates, figures: Sequence[Mapping[str, Any]], notes: Sequence[Note]
) -> tuple[Estimates, list[Note]]:
    """Return the estimates without the inference that does not hold, and notes with the reasons."""
    covariance = estimates.covariance
    if covariance is None:
        return estimates, list(notes)
    if not all(has_converged(own, estimates) for own in figures):
        covariance = replace(covariance, scale=np.full_like(covariance.scale, np.nan))
        return replace(estimates, covariance=covariance, intervals=None), list(notes)
    if covariance.meat is None or any(note.kind in _REASON_KINDS for note in notes):
        return estimates, list(notes)
    if not (indices := list_untestable_terms(estimates)):
        return estimates, list(notes)
    message = (
        f"The estimated variance of {listing([estimates.names[i] for i in indices])} is zero or "
        "negative, so there is no standard error or test."
    )
    return estimates, [*notes, Note("zero_variance", message, warning=True)]


def compute_wald_statistic(
    covariance: Covariance, hypotheses: tuple[Floats, Floats] | None, label: str, key: int = 0
) -> float:
    """The chi-squared statistic of orthonormal `hypotheses`; NaN, with a warning that gives the
    reason, if it does not exist."""
    if hypotheses is None:
        warn_of_missing_test(label, "it involves an absorbed level, which has no standard error")
        return np.nan
    if reason := covariance.explain_missing_test(hypotheses[0], key):
        warn_of_missing_test(label, reason)
    return covariance.quadratic(*hypotheses, key)


def warn_of_missing_test(label: str, reason: str) -> None:
    warn(f"There is no test of {label!r}: {reason}.")
