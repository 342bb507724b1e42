"""The folds for some fits, from the caller's options and the fits' own clusters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from betahat.assess.clusters import Clusters, find_nested_factor, read_clusters
from betahat.assess.folding import Plan, is_fold_column, plan_grouped_folds
from betahat.assess.series import plan_for
from betahat.core.arrays import Ints, Mask
from betahat.core.errors import BetahatError
from betahat.core.notes import Note
from betahat.data.source import Source
from betahat.results.fit import Fit


@dataclass(frozen=True)
class FoldOptions:
    folds: Any
    groups: Any = None
    time: Any = None
    horizon: int | None = None
    seed: int = 0
    # The value of `folds` that is a default, and so falls to the cluster count if that is less.
    default_folds: int = 10

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.folds, self.groups, self.time) if isinstance(name, str)]

    def require_seed_applies(self, fits: Sequence[Fit]) -> None:
        if any(fit.recipe.model == "arima" for fit in fits):
            cause = "an arima fit"
        elif self.time is not None:
            cause = f"time={self.time!r}"
        elif isinstance(self.folds, str):
            cause = f"folds={self.folds!r}"
        else:
            return
        if self.seed:
            raise BetahatError(
                f"seed={self.seed} does not apply with {cause}, whose folds are not random. "
                "Leave seed out."
            )


def _plan_cluster_folds(clusters: Clusters, options: FoldOptions) -> Plan:
    folds = options.folds
    if folds == options.default_folds:
        folds = min(folds, max(clusters.count, 2))
    plan = plan_grouped_folds(clusters.codes, clusters.label, folds, options.seed)
    return replace(plan, notes=clusters.notes)


def build_plan(
    pairs: Sequence[tuple[Fit, Source]], used: Mask, strata: Ints | None, options: FoldOptions
) -> Plan:
    """Folds of the `used` rows that keep the clusters of every fit whole, unless `options` name
    other folds or a fit cannot predict a new cluster."""
    fit, source = max(pairs, key=lambda pair: pair[0].recipe.model == "arima")
    clusters, notes = read_clusters(pairs, used), []
    is_ordered = options.time is not None or options.horizon is not None
    is_ordered |= fit.recipe.model == "arima"
    is_explicit = options.groups is not None or is_fold_column(options.folds, source)
    if clusters is not None and not is_ordered and not is_explicit:
        if (factor := find_nested_factor(pairs, used, clusters)) is None:
            return _plan_cluster_folds(clusters, options)
        message = (
            f"{factor} has a parameter inside each cluster of {clusters.label}, so a new cluster "
            "has no prediction. Rows were held out: the error is for new rows of known clusters."
        )
        notes.append(Note("split_clusters", message))
    plan = plan_for(
        fit,
        source,
        used,
        strata,
        options.folds,
        options.groups,
        options.time,
        options.seed,
        options.horizon,
    )
    if clusters is None:
        return plan
    if is_explicit and clusters.are_split_by(plan.folds):
        message = (
            f"These folds split the clusters of {clusters.label}, so the error is for new rows of "
            "known clusters."
        )
        notes.append(Note("split_clusters", message))
    codes = clusters.codes if plan.clusters is None else plan.clusters
    return replace(plan, clusters=codes, notes=tuple(notes))
