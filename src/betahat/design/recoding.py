"""Functions that recode a column: centring, binning, lumping and choosing."""

import itertools
import operator
from typing import Any

import numpy as np

from betahat.core import limits
from betahat.core.errors import require_count
from betahat.data.columns import Labels, concatenated, level_names, text_levels
from betahat.design.bases import numbers
from betahat.design.learning import Learner, Request, State, deviation, extent, quantiles
from betahat.design.levels import Census, labels_of
from betahat.design.operators import arithmetic
from betahat.design.values import (
    Misuse,
    Value,
    as_number,
    as_truth,
    is_categorical,
    is_constant,
    unusable_rows,
)


def learn_center(inputs: int) -> Learner[State]:
    seen = yield from extent()
    # What centring leaves of a constant is rounding, which an infinite scale makes zero.
    return {"mean": float(seen.mean[0]), "scale": np.inf if seen.is_constant[0] else 1.0}


def learn_scale(inputs: int) -> Learner[State]:
    seen = yield from extent()
    if seen.least[0] == seen.greatest[0]:
        raise Misuse("its input has only one value")
    return {"mean": float(seen.mean[0]), "scale": (yield from deviation(seen))}


def standardise(state: State, x: Value) -> Value:
    return as_number(arithmetic("-", x, state["mean"], precise=False)) / state["scale"]


def learn_cut(
    inputs: int, breaks: Any = None, quantiles_: Any = None, right: bool = True
) -> Learner[State]:
    if (breaks is None) == (quantiles_ is None):
        raise Misuse(
            "give it either breaks, as in cut(x, [10, 20]), or quantiles=, as in cut(x, "
            "quantiles=4)"
        )
    given = quantiles_ if breaks is None else breaks
    if isinstance(given, list):
        inner = numbers("breaks", given)
    else:
        inner = np.linspace(
            0, 1, require_count("the number of bins", given, 2, limits.BASIS_COLUMNS) + 1
        )[1:-1].tolist()
    seen = yield from extent()
    if breaks is None and not all(0 <= share <= 1 for share in inner):
        raise Misuse("quantiles must lie between 0 and 1")
    if seen.is_constant[0] and not isinstance(breaks, list):
        inner = []
    elif breaks is None:
        inner = yield from quantiles(seen, np.array([share for share in inner if 0 < share < 1]))
    elif not isinstance(breaks, list):
        inner = [float(seen.least[0] + share * np.ptp(seen.ranges[0])) for share in inner]
    return {"breaks": sorted({each for each in inner if np.isfinite(each)}), "right": bool(right)}


def cut(state: State, x: Value) -> Labels:
    """The end bins are open, so that every number has a bin."""
    x, edges = as_number(x), [-np.inf, *state["breaks"], np.inf]
    digits = next(d for d in range(6, 18) if len({f"{edge:.{d}g}" for edge in edges}) == len(edges))
    shape = "({}, {}]" if state["right"] else "[{}, {})"
    names = [
        shape.format(f"{a:.{digits}g}", f"{b:.{digits}g}") for a, b in itertools.pairwise(edges)
    ]
    codes = np.searchsorted(state["breaks"], x, side="left" if state["right"] else "right")
    return Labels(np.where(np.isnan(x), -1, codes), text_levels(names), declared=True)


def learn_lump(
    inputs: int,
    n: int | None = None,
    min_count: int | None = None,
    min_share: float | None = None,
    other: str = "Other",
) -> Learner[State]:
    if n is None and min_count is None and min_share is None:
        min_share = 0.01
    if min_share is not None and not (isinstance(min_share, float | int) and 0 <= min_share <= 1):
        raise Misuse("min_share must lie between 0 and 1")
    census = (yield Request(Census.of, operator.add)).ordered()
    fewest = max(require_count("min_count", min_count or 1), (min_share or 0) * census.counts.sum())
    commonest = np.argsort(-census.counts, kind="stable")
    kept = commonest[census.counts[commonest] >= fewest][
        : None if n is None else require_count("n", n)
    ]
    # With no rows of its own, the lump would have no estimate, and so could not score a new level.
    remark = None
    if len(kept) == len(commonest):
        rarest, kept = level_names(census.levels[kept[-1:]])[0], kept[:-1]
        remark = f"no level is rare, so the rarest, {rarest!r}, is the lump that unseen levels join"
    names = level_names(census.levels[np.sort(kept)])
    return {
        "kept": [name for name in names if name != other],
        "other": str(other),
        "remark": remark,
    }


def lump(state: State, g: Value) -> Labels:
    labels, places = labels_of(g), {name: place for place, name in enumerate(state["kept"])}
    codes = np.array(
        [places.get(name, len(places)) for name in level_names(labels.levels)], np.int32
    )
    return Labels(labels.mapped(codes, -1), text_levels([*places, state["other"]]), declared=True)


def clip(x: Value, lower: Any = -np.inf, upper: Any = np.inf) -> Value:
    bounds: list[Any] = [
        numbers("bounds", b)[0] if is_constant(b) else as_number(b) for b in (lower, upper)
    ]
    if np.any(bounds[0] > bounds[1]):
        raise Misuse("lower is above upper")
    return np.clip(as_number(x), *bounds)


def ifelse(condition: Value, yes: Value, no: Value) -> Value:
    holds, fails = as_truth(condition)
    if not any(
        isinstance(v, str)
        or (is_categorical(v) and isinstance(v, Labels) and v.levels.dtype == object)
        for v in (yes, no)
    ):
        return np.where(holds, as_number(yes), np.where(fails, as_number(no), np.nan))
    size, branches = np.size(holds), []
    for branch in (yes, no):
        labels = (
            labels_of(branch)
            if not is_constant(branch)
            else Labels(np.zeros(size, int), np.array([branch]))
        )
        branches.append(Labels(labels.codes, text_levels(level_names(labels.levels))))
    both = concatenated(branches)
    return Labels(
        np.where(holds, both.codes[:size], np.where(fails, both.codes[size:], -1)), both.levels
    )


def is_missing(x: Value) -> Value:
    if is_constant(x):
        raise Misuse("it needs a column")
    found = unusable_rows(x)
    return (
        np.zeros(len(labels_of(x) if isinstance(x, Labels) else as_number(x)), bool)
        if found is None
        else found
    )
