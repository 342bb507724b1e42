"""`impute="mean"`: fill a predictor's gaps with its training mean, or its commonest level."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError, counted
from betahat.core.notes import Note
from betahat.data.columns import (
    Column,
    Labels,
    as_labels,
    concatenated,
    gaps,
    is_sparse,
    level_names,
    text_levels,
)
from betahat.design.learning import State
from betahat.design.values import as_number, is_categorical, is_date

# The key of the fills among a design's states. No expression has this text.
FILLS = "(fills)"


@dataclass(frozen=True)
class WeightedMean:
    """Merges with `+`. Unlike a ratio of sums, it is exact for a constant and cannot overflow."""

    mean: Any
    weight: Any

    @classmethod
    def from_values(cls, numbers: Floats, weights: Floats) -> WeightedMean:
        """Of the finite entries of a vector, or of each column of a matrix."""
        known, largest = np.isfinite(numbers), weights.max()
        first = np.take_along_axis(numbers, known.argmax(axis=0, keepdims=True), axis=0)[0]
        first, shares = np.where(np.isfinite(first), first, 0), weights / largest
        total, deviation = shares @ known, shares @ np.where(known, numbers - first, 0)
        return cls(first + deviation / np.where(total > 0, total, 1), total * largest)

    def __add__(self, other: WeightedMean) -> WeightedMean:
        weight = self.weight + other.weight
        share = other.weight / np.where(weight > 0, weight, 1)
        return WeightedMean(self.mean + (other.mean - self.mean) * share, weight)


def summary(column: Column, weights: Floats, as_levels: bool) -> tuple[Any, Any, int]:
    """The weighted mean and its weight, or each level's weight twice; and the count of gaps."""
    if is_sparse(column):
        raise BetahatError("impute= cannot fill a sparse matrix. Fill its gaps first.")
    if as_levels or is_categorical(column):
        labels = as_labels(column)
        totals = np.bincount(labels.codes + 1, weights, len(labels.levels) + 1)[1:]
        found = Counter(dict(zip(labels.levels.tolist(), totals.tolist(), strict=True)))
        return found, Counter(), int((labels.codes < 0).sum())
    numbers = np.asarray(column, float) if getattr(column, "ndim", 1) == 2 else as_number(column)
    mean = WeightedMean.from_values(numbers, weights)
    return mean, mean.weight, int(np.isnan(numbers).sum())


def fill_of(name: str, sums: Any, weights: Any) -> Any:
    """As plain data. Of equally common levels, the first in sorted order."""
    if isinstance(sums, Counter) and sums.total():
        mode = min(sums, key=lambda level: (-sums[level], level))
        return {"level": mode if isinstance(mode, int | float | str) else str(mode)}
    if isinstance(sums, Counter) or not np.all(weights):
        raise BetahatError(f"{name!r} has no values to impute from. Leave it out of the formula.")
    return sums.mean.tolist()


def filled(column: Column, fill: Any) -> Column:
    if (missing := gaps(column)) is None:
        return column
    value = fill["level"] if isinstance(fill, dict) else np.array(fill)
    if is_date(column):
        moment = (
            np.datetime64(value) if isinstance(value, str) else (value * 864e8).astype("M8[us]")
        )
        return np.where(missing, moment, column)
    if not isinstance(value, str | bool) and not is_categorical(column):
        numbers = as_number(column) if isinstance(column, Labels) else column
        return np.where(np.isnan(numbers), np.float64(value), numbers)
    labels = as_labels(column)
    names, wanted = level_names(labels.levels), level_names(np.array([value]))[0]
    if wanted in names:
        return replace(labels, codes=np.where(missing, names.index(wanted), labels.codes))
    own = Labels(
        np.zeros(1, int), text_levels([value]) if isinstance(value, str) else np.array([value])
    )
    both = concatenated([own, labels])
    return replace(both, codes=np.where(missing, both.codes[0], both.codes[1:]))


def imputation_notes(states: Mapping[str, State]) -> list[Note]:
    counts = +Counter[str](states.get(FILLS, {}).get("counts", {}))
    if not counts:
        return []
    worst = [f"{name} {count:,}" for name, count in counts.most_common()]
    causes = ", ".join(worst[:6] + ["..."] * (len(worst) > 6))
    total = counted(counts.total(), "missing value")
    return [Note("imputed", f"Filled {total} with training means or modes ({causes}).")]
