"""Supervised coding of a factor, as in Weka's LinearRegression and M5P.

The k levels are put in order of their mean response, and column i says whether a row's level is at
place i or later (Breiman, Friedman, Olshen and Stone, 1984, section 8.8).
"""

import numpy as np

from betahat.core import limits
from betahat.core.arrays import Floats, Ints
from betahat.data.columns import level_names, text_levels
from betahat.design.learning import Learner, Request, State
from betahat.design.levels import Census, Levels, labels_of
from betahat.design.values import Misuse, Value, Wide, as_number, is_categorical
from betahat.numerics.block import add_each


def by_mean(sums: Floats, weights: Floats) -> Ints:
    """The levels from the lowest mean response up. Equal means keep the levels' own order."""
    return np.argsort(np.where(weights > 0, sums / weights, np.inf), kind="stable")


def cumulative(places: Ints, starts: Ints) -> Floats:
    """A row for each indicator that starts at one of these places; NaN where the place is
    negative."""
    return np.where(places < 0, np.nan, places >= starts[:, None])


def _censuses(g: Value, y: Value, weights: Value) -> tuple[Census, Census]:
    return Census.of(g), Census.of(y if is_categorical(y) else np.zeros(1, bool))


def learn_ordered_binary(inputs: int) -> Learner[State]:
    census, classes = (each.ordered() for each in (yield Request(_censuses, add_each)))
    levels, outcomes = Levels(census.levels), Levels(classes.levels)
    if len(outcomes) > 2:
        raise Misuse("the response must be a number, or have two classes")
    if not 1 < len(levels) <= limits.BASIS_COLUMNS:
        raise Misuse(f"it needs from 2 to {limits.BASIS_COLUMNS:,} levels, not {len(levels):,}")

    def sums(g: Value, y: Value, weights: Value) -> tuple[Floats, Floats]:
        codes, w = levels.encode(g), as_number(weights)
        response = outcomes.encode(y) if is_categorical(y) else as_number(y)
        return np.bincount(codes, w * response, len(levels)), np.bincount(codes, w, len(levels))

    order = by_mean(*(yield Request(sums, add_each)))
    return {"levels": level_names(census.levels[order])}


def ordered_binary(state: State, g: Value) -> Wide:
    names = state["levels"]
    places = Levels(text_levels(names)).encode(labels_of(g))
    return Wide(
        [cumulative(places, np.arange(1, len(names))).T], [f">={name}" for name in names[1:]]
    )
