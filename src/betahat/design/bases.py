"""Basis functions. Each learnt one is a learner and a function of its state."""

from itertools import product
from math import comb
from typing import Any

import numpy as np

from betahat.core import limits
from betahat.core.arrays import Floats
from betahat.core.errors import require_count
from betahat.design.learning import (
    Extent,
    Learner,
    Request,
    State,
    extent,
    quantiles,
    require_variation,
)
from betahat.design.operators import HIGHEST_EXACT_POWER
from betahat.design.values import Misuse, Value, Wide, as_doubled, as_number, parse_date
from betahat.numerics import doubled
from betahat.numerics.block import add_each
from betahat.numerics.splines import basis_derivatives, bspline_basis


def numbers(option: str, given: Any) -> list[float]:
    """A constant or a list of them, where text is a date."""
    items = given if isinstance(given, list) else [given]
    found = [
        float(as_number(parse_date(item) if isinstance(item, str) else item)) for item in items
    ]
    if len(found) > limits.BASIS_COLUMNS or np.isnan(found).any():
        raise Misuse(f"{option} must be at most {limits.BASIS_COLUMNS:,} numbers")
    return found


def _positive(option: str, given: Any) -> float:
    if not isinstance(given, float | int) or not 0 < given < np.inf:
        raise Misuse(f"{option} must be a positive number")
    return float(given)


def _varying_extent() -> Learner[Extent]:
    seen = yield from extent()
    require_variation(seen)
    return seen


def _orthogonal(x: Floats, centres: list[float], steps: list[float]) -> Floats:
    """Polynomials of degree 0 upward by their three-term recurrence (Forsythe, 1957)."""
    result = np.empty((len(steps), len(x)))
    result[0] = steps[0]
    for k, centre in enumerate(centres):
        following = np.subtract(x, centre, out=result[k + 1])
        following *= result[k]
        if k:
            following -= steps[k] * result[k - 1]
        following /= steps[k + 1]
    return result


def _exponents(inputs: int, degree: int) -> list[tuple[int, ...]]:
    """Every product of total degree 1 to `degree`, the first input's power changing fastest."""
    found: list[tuple[int, ...]] = [()]
    for _ in range(inputs):
        found = [(*p, k) for k, p in product(range(degree + 1), found) if sum(p) + k <= degree]
    return found[1:]


def learn_poly(inputs: int, degree: int = 1, raw: bool = False) -> Learner[State]:
    degree = require_count("degree", degree, most=HIGHEST_EXACT_POWER)
    if comb(inputs + degree, degree) > limits.BASIS_COLUMNS:
        raise Misuse(f"it has more than {limits.BASIS_COLUMNS:,} columns; lower the degree")
    seen = yield from _varying_extent()
    state: State = {"degree": degree, "ranges": seen.ranges}
    if raw:
        return state
    means, units = seen.mean.tolist(), (seen.greatest - seen.least).tolist()
    centres: list[list[float]] = [[] for _ in range(inputs)]
    steps = [[seen.rows**-0.5] for _ in range(inputs)]

    def summarise(*columns: Value) -> tuple[Floats]:
        sums = []
        for i, column in enumerate(columns):
            x = (as_number(column) - means[i]) / units[i]
            squares = _orthogonal(x, centres[i], [*steps[i], 1.0][: len(centres[i]) + 1])[-1] ** 2
            sums.append((squares.sum(), squares @ x))
        return (np.array(sums),)

    for k in range(degree + 1):
        (sums,) = yield Request(summarise, add_each)
        for i, (square, moment) in enumerate(sums.tolist()):
            if square < 1e-22:
                raise Misuse(f"its input has only {k} distinct values; use a degree below that")
            steps[i] += [square**0.5] * (k > 0)
            centres[i] += [moment / square] * (k < degree)
    return state | {"means": means, "units": units, "centres": centres, "steps": steps}


def poly(state: State, *inputs: Value) -> Wide:
    exponents = _exponents(len(inputs), state["degree"])
    suffixes = [".".join(map(str, each)) for each in exponents]
    if "means" not in state:
        parts = []
        for each in exponents:
            first, *rest = (
                doubled.power(as_doubled(x), k) for x, k in zip(inputs, each, strict=True) if k
            )
            for other in rest:
                first = doubled.multiply(first, other)
            parts.append(first)
        return Wide(parts, suffixes, polynomial=len(inputs) == 1)
    fields = (state[name] for name in ("means", "units", "centres", "steps"))
    tables = [
        _orthogonal((as_number(x) - mean) / unit, centres, steps)
        for x, mean, unit, centres, steps in zip(inputs, *fields, strict=True)
    ]
    if len(inputs) == 1:
        return Wide([tables[0][1:].T], suffixes)
    rows = [
        np.prod([t[k] for t, k in zip(tables, each, strict=True) if k], axis=0)
        for each in exponents
    ]
    return Wide(rows, suffixes)


def _learn_knots(interior: int | None, knots: Any, boundary: Any) -> Learner[State]:
    seen = yield from _varying_extent()
    ends = seen.ranges[0] if boundary is None else numbers("boundary", boundary)
    if len(ends) != 2 or not -np.inf < ends[0] < ends[1] < np.inf:
        raise Misuse("boundary must be a lower and an upper number")
    if knots is not None:
        inner = sorted(numbers("knots", knots))
        if interior not in (None, len(inner)):
            raise Misuse(f"df needs {interior} knots, but knots has {len(inner)}; give one of them")
        if inner and not ends[0] < inner[0] <= inner[-1] < ends[1]:
            raise Misuse(f"the knots must lie between {ends[0]:g} and {ends[1]:g}")
    else:
        shares = np.linspace(0, 1, (interior or 0) + 2)[1:-1]
        inner = yield from quantiles(seen, shares, (ends[0], ends[1]))
        # Ties can put quantiles together or on an end, where they would add only empty columns.
        inner = sorted({knot for knot in inner if ends[0] < knot < ends[1]})
        if len(inner) < len(shares):
            remark = f"tied values leave {len(inner)} of {len(shares)} knots, and so fewer columns"
            return {"knots": inner, "ranges": [ends], "remark": remark}
    return {"knots": inner, "ranges": [ends]}


def learn_bs(
    inputs: int,
    df: int | None = None,
    knots: Any = None,
    degree: int = 3,
    intercept: bool = False,
    boundary: Any = None,
) -> Learner[State]:
    degree = require_count("degree", degree, most=20)
    fewest = degree + bool(intercept)
    interior = (
        None if df is None else require_count("df", df, fewest, limits.BASIS_COLUMNS) - fewest
    )
    state = yield from _learn_knots(interior, knots, boundary)
    return state | {"degree": degree, "intercept": bool(intercept)}


def bs(state: State, x: Value) -> Wide:
    basis = bspline_basis(as_number(x), state["knots"], state["ranges"][0], state["degree"])
    return Wide.numbered(basis[0 if state["intercept"] else 1 :])


def learn_ns(
    inputs: int,
    df: int | None = None,
    knots: Any = None,
    intercept: bool = False,
    boundary: Any = None,
) -> Learner[State]:
    fewest = 1 + bool(intercept)
    interior = (
        None if df is None else require_count("df", df, fewest, limits.BASIS_COLUMNS) - fewest
    )
    state = yield from _learn_knots(interior, knots, boundary)
    return state | {"intercept": bool(intercept)}


def ns(state: State, x: Value) -> Wide:
    """Cubic B-splines, combined to have no curvature at the ends and continued there as lines."""
    x, knots, ends = as_number(x), state["knots"], state["ranges"][0]
    used = slice(0 if state["intercept"] else 1, None)
    curvatures = basis_derivatives(knots, ends, 3, 2)[used]
    natural = np.linalg.qr(curvatures / np.abs(curvatures).max(axis=0), mode="complete")[0][:, 2:].T
    inside = np.clip(x, *ends)
    basis = natural @ bspline_basis(inside, knots, ends, 3)[used]
    if len(beyond := np.flatnonzero(np.abs(x - inside) > 0)):
        slopes = natural @ basis_derivatives(knots, ends, 3, 1)[used]
        basis[:, beyond] += slopes[:, (x[beyond] > ends[1]).astype(int)] * (x - inside)[beyond]
    return Wide.numbered(basis)


def learn_rbf(inputs: int, centers: Any = 5, width: float | None = None) -> Learner[State]:
    seen = yield from _varying_extent()
    if isinstance(centers, list):
        places = sorted(set(numbers("centers", centers)))
    else:
        count = require_count("centers", centers, 2, limits.BASIS_COLUMNS)
        places = np.linspace(seen.least[0], seen.greatest[0], count).tolist()
    if not places:
        raise Misuse("it needs at least one centre")
    spacing = np.ptp(places) / (len(places) - 1) if len(places) > 1 else np.ptp(seen.ranges[0]) / 2
    return {
        "centers": places,
        "width": _positive("width", spacing if width is None else width),
        "ranges": seen.ranges,
    }


def rbf(state: State, x: Value) -> Wide:
    distances = (as_number(x) - np.array(state["centers"])[:, None]) / state["width"]
    return Wide.numbered(np.exp(-0.5 * distances**2))


def learn_hinge(inputs: int, knots: Any = None, df: int | None = None) -> Learner[State]:
    if (knots is None) == (df is None):
        raise Misuse("give it either knots, as in hinge(x, [10, 20]), or their number as df=")
    seen = yield from extent()
    if df is not None:
        shares = np.linspace(0, 1, require_count("df", df, 1, limits.BASIS_COLUMNS) + 2)[1:-1]
        # A knot within the rounding of a constant input would turn that rounding into a column.
        knots = (
            seen.greatest.tolist() if seen.is_constant[0] else (yield from quantiles(seen, shares))
        )
    return {"knots": sorted(set(numbers("knots", knots))), "ranges": seen.ranges}


def hinge(state: State, x: Value) -> Value:
    rows = np.maximum(as_number(x) - np.array(state["knots"])[:, None], 0)
    return (
        rows[0] if len(rows) == 1 else Wide([rows.T], [f"{knot:.10g}" for knot in state["knots"]])
    )


def fourier(t: Value, order: int = 1, *, period: float) -> Wide:
    order, period = (
        require_count("order", order, most=limits.BASIS_COLUMNS // 2),
        _positive("period", period),
    )
    time = as_doubled(t)
    # The remainder is exact, so the phase keeps its digits however large the time is.
    phase = np.mod(time.high, period) + time.low
    parts, suffixes = [], []
    for k in range(1, order + 1):
        halves = np.mod(k * phase, period) * 2 / period
        sine = np.sin(np.pi * halves)
        # Exact zeros, so that a harmonic which the sampling cannot see is known to be empty.
        parts += [np.where(halves == 1, 0, sine), np.cos(np.pi * halves)]
        suffixes += [f"sin{k}", f"cos{k}"]
    return Wide(parts, suffixes)
