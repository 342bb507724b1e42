"""Calibration: the input at which a fit reaches a given response."""

from collections.abc import Callable
from typing import Any

import numpy as np

from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError, listing
from betahat.data.columns import Batch
from betahat.numerics.distributions import t_quantile
from betahat.results.predictor import Request
from betahat.results.quantities import covariance_of

Function = Callable[[Floats], Floats]


def _bisect(function: Function, inside: Floats, outside: Floats) -> Floats:
    """Where each entry of the function leaves the sign that it has `inside`."""
    sign = np.sign(function(inside))
    for _ in range(64):
        middle = (inside + outside) / 2
        same = (np.sign(function(middle)) == sign) & (sign != 0)
        inside, outside = np.where(same, middle, inside), np.where(same, outside, middle)
    return (inside + outside) / 2


def _first_change(function: Function, start: Floats, step: Floats | float) -> Floats:
    """The nearest change of sign from `start` in the direction of `step`; NaN if there is none."""
    sign, inside, outside = np.sign(function(start)), start, np.full(len(start), np.nan)
    for doubling in range(48):
        trial, open_ = start + step * 2.0**doubling, np.isnan(outside)
        # Leaving the function's domain counts too, and the crossing may lie just inside it.
        changed = np.sign(function(trial)) != sign
        inside, outside = (
            np.where(open_ & ~changed, trial, inside),
            np.where(open_ & changed, trial, outside),
        )
        if not np.isnan(outside[np.isfinite(start)]).any():
            break
    return _bisect(function, inside, outside)


def _samples(y: Any, replicates: Any) -> tuple[Floats, Floats]:
    """Each sample's mean response and number of readings."""
    try:
        readings = [
            np.atleast_1d(np.asarray(each, float)) for each in (y if hasattr(y, "__len__") else [y])
        ]
        counts = (
            np.array([len(each) for each in readings])
            if replicates is None
            else np.asarray(replicates, float)
        )
        counts = np.broadcast_to(counts, len(readings))
    except TypeError, ValueError:
        counts = np.zeros(1)
    if not len(counts) or not (counts >= 1).all():
        raise BetahatError(
            "Give y as numbers, or as a list of readings for each sample; and replicates as "
            "counts of at least 1."
        )
    return np.array([each.mean() for each in readings]), counts


def inverted_rows(
    fit: Any, y: Any, replicates: Any, level: float, weight: float | None, sigma: float | None
) -> list[dict[str, Any]]:
    """The interval holds every input whose prediction interval covers the response (Fieller's)."""
    columns, estimates = fit.needed_columns(), fit.estimates
    if fit.span is None or len(fit.design.response_names) != 1 or fit.classes is not None:
        raise BetahatError(
            "invert needs one numeric response and one input that is a plain number, not a "
            f"date or a factor. This fit has {listing(fit.design.response_names)} from "
            f"{listing(columns) or 'no column'}."
        )
    numbers, quantile = fit.design.spec.numbers, t_quantile(level, estimates.df)
    noisy, weight_type = fit.predictor.has_noise, fit.design.spec.weight_type
    if weight_type in ("frequency", "sampling"):
        if weight is not None:
            raise BetahatError(f"weight= does not apply to a fit with weight_type={weight_type!r}.")
        numbers = {role: node for role, node in numbers.items() if role != "weights"}
    for role, name, value in (("sigma", "sigma", sigma), ("weights", "weight", weight)):
        if noisy and (role in numbers) != (value is not None and value > 0):
            raise BetahatError(
                f"Give invert the new readings' {name}= if, and only if, the fit had {role}=."
            )
    targets, counts = _samples(y, replicates)
    noise = (
        noisy * covariance_of(estimates).scale[0] * (sigma or 1) / np.sqrt((weight or 1) * counts)
    )

    def scores(x: Floats, interval: Any = None) -> Any:
        return fit.score(Batch({columns[0]: x}, range(len(x))), Request(interval, level)).scores

    def gap(x: Floats) -> Floats:
        return scores(x).prediction[0] - targets

    def margin(x: Floats) -> tuple[Floats, Floats]:
        found = scores(x, "confidence")
        gaps = found.prediction[0] - targets
        return gaps, np.hypot(
            np.where(gaps > 0, found.lower[0], found.upper[0]) - found.prediction[0],
            quantile * noise,
        )

    (least, greatest), ones = fit.span, np.ones(len(targets))
    grid, width = np.linspace(least, greatest, 513), (greatest - least) or 1.0
    above = scores(grid).prediction[0] >= targets[:, None]
    crossings = above[:, 1:] != above[:, :-1]
    first, found = crossings.argmax(axis=1), crossings.sum(axis=1)
    x = np.where(found == 1, _bisect(gap, grid[first], grid[first + 1]), np.nan)
    if (found == 0).any():
        beyond = np.array(
            [
                _first_change(gap, end * ones, side * width / 64)
                for end, side in ((least, -1), (greatest, 1))
            ]
        )
        beyond[
            np.array(
                [
                    ~(np.abs(gap(each)) <= 1e-6 * (np.abs(targets) + np.abs(gap(least * ones))))
                    for each in beyond
                ]
            )
        ] = np.nan
        nearer = np.nan_to_num(np.abs(beyond - (least + greatest) / 2), nan=np.inf).argmin(axis=0)
        x = np.where(found == 0, beyond[nearer, np.arange(len(x))], x)
    step = 1e-6 * np.minimum(width, np.where(x == 0, width, np.abs(x)))
    errors = (
        margin(x)[1]
        / quantile
        / np.abs((gap(x + step) - gap(x - step)) / ((x + step) - (x - step)))
    )

    def excess(at: Floats) -> Floats:
        gaps, allowed = margin(at)
        return np.abs(gaps) - allowed

    ends = [
        np.nan_to_num(
            _first_change(excess, x, side * errors / 2),
            nan=side * np.inf,
            posinf=np.inf,
            neginf=-np.inf,
        )
        + 0 * x
        for side in (-1, 1)
    ]
    status = np.select(
        [np.isnan(targets), found > 1, np.isnan(x), (x < least - step) | (x > greatest + step)],
        ["missing", "ambiguous", "out of reach", "extrapolating"],
        "ok",
    )
    columns_out = {
        "response": targets,
        "replicates": counts.astype(int),
        "estimate": x,
        "std_error": errors,
        "conf_low": ends[0],
        "conf_high": ends[1],
        "status": status,
    }
    return [
        dict(zip(columns_out, row, strict=True))
        for row in zip(*(c.tolist() for c in columns_out.values()), strict=True)
    ]
