"""Which rows are held out together."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.assess.sampling import gather_columns
from betahat.core.arrays import Array, Ints, Mask
from betahat.core.errors import BetahatError, require_count
from betahat.core.notes import Note
from betahat.data import folds as dealing
from betahat.data.columns import gaps
from betahat.data.source import Source
from betahat.design.levels import Census, Levels


@dataclass(frozen=True)
class Plan:
    # Each used row's fold, and the folds' labels.
    folds: Ints
    labels: Array
    title: str
    # Whether a fold is predicted from earlier folds only.
    ordered: bool = False
    # Each used row's cluster, where rows are not independent.
    clusters: Ints | None = None
    notes: tuple[Note, ...] = ()

    def trained_on(self, fold: int) -> list[int]:
        return [
            other for other in range(fold if self.ordered else len(self.labels)) if other != fold
        ]


def _codes(option: str, name: Any, source: Source, used: Mask) -> tuple[Ints, Array]:
    """A column's values on the used rows, as their places in order; and its levels."""
    if not isinstance(name, str):
        raise BetahatError(f"{option} must be a column's name, not {name!r}.")
    batch = gather_columns(source, [name], {} if option == "time" else {name: "label"}, used)
    if (missing := gaps(column := batch.columns[name])) is not None:
        raise BetahatError(
            f"{option}={name!r} is missing in row {batch.rows[missing.argmax()]} (counting "
            "from 0). Fill it, or leave such rows out of the fit with where=."
        )
    census = Census.of(column).ordered()
    if option == "time" and census.levels.dtype == object and not census.declared:
        raise BetahatError(
            f"time={name!r} is text, which has no order in time. Convert it to dates or numbers."
        )
    return Levels(census.levels).encode(column).astype(np.int64), census.levels


def is_fold_column(folds: Any, source: Source) -> bool:
    return isinstance(folds, str) and (folds != "loo" or folds in source.names)


def _get_fold_count(folds: Any, unit_count: int, units: str, ordered: bool = False) -> int:
    """In time order, the first stretch of units is never held out."""
    max_count = unit_count - ordered
    count = max_count if folds == "loo" else require_count("folds", folds, 2 - ordered)
    if not 2 - ordered <= count <= max_count:
        raise BetahatError(
            f"There are too few {units} ({unit_count:,}) for folds={count}. Use fewer folds."
        )
    return count


def plan_grouped_folds(codes: Ints, label: str, folds: Any, seed: int) -> Plan:
    count = _get_fold_count(folds, int(codes.max()) + 1, f"values of {label}")
    return Plan(
        dealing.grouped(codes, count, seed),
        np.arange(count),
        f"{count}-fold cross-validation, grouped by {label}",
        clusters=codes,
    )


def plan_folds(
    source: Source, used: Mask, strata: Ints | None, folds: Any, groups: Any, time: Any, seed: int
) -> Plan:
    size, is_column = int(np.count_nonzero(used)), is_fold_column(folds, source)
    if is_column + (groups is not None) + (time is not None) > 1:
        raise BetahatError("Give only one of a column of folds, groups= and time=.")
    if is_column:
        codes, levels = _codes("folds", folds, source, used)
        if len(levels) < 2:
            raise BetahatError(f"folds={folds!r} has only one value.")
        return Plan(codes, levels, f"Cross-validation over the {len(levels):,} folds in {folds}")
    if groups is not None:
        return plan_grouped_folds(_codes("groups", groups, source, used)[0], groups, folds, seed)
    if time is not None:
        codes, levels = _codes("time", time, source, used)
        count = _get_fold_count(folds, len(levels), f"values of {time}", ordered=True)
        stretches = dealing.in_time_order(codes, count + 1)
        return Plan(
            stretches,
            np.arange(stretches.max() + 1),
            f"{stretches.max()}-fold cross-validation, forward in {time}",
            ordered=True,
        )
    if (count := _get_fold_count(folds, size, "rows")) == size:
        return Plan(np.arange(size), np.arange(size), "Leave-one-out cross-validation")
    return Plan(
        dealing.dealt(size, count, seed, strata),
        np.arange(count),
        f"{count}-fold cross-validation{', stratified' * (strata is not None)}",
    )
