"""Rows as series: in order of time, with a row for every step."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from betahat.core.arrays import Array, Floats, Ints
from betahat.core.errors import BetahatError
from betahat.data.clock import Clock, times_of
from betahat.data.columns import Batch
from betahat.design.design import Design
from betahat.design.new_rows import observed
from betahat.formula.tree import Call, Name, Number
from betahat.numerics.arima import Order
from betahat.results.arima import regressors, require_few_gaps
from betahat.results.recipe import Recipe


class Structure(NamedTuple):
    """An ARIMA model's order, and which deterministic terms it has."""

    order: Order
    mean: bool
    drift: bool

    @property
    def trend_names(self) -> list[str]:
        return ["mean"] * self.mean + ["drift"] * self.drift


def _reject_arithmetic_on_date_codes(design: Design, name: str, date_format: str) -> None:
    for node in design.spec.variables:
        argument = node.children[0] if isinstance(node, Call) and node.children else node
        is_factor = any(factor.text == node.text for factor in design.factors)
        if isinstance(argument, Name) and argument.name == name and not is_factor:
            raise BetahatError(
                f"{node.text} treats {name} as a number, but it holds dates as {date_format}, "
                "which are not evenly spaced. Convert it to dates or, for a trend, use drift=True."
            )


def _require_periods_in_days(design: Design, name: str, times: Array) -> None:
    for node in design.spec.variables if times.dtype.kind == "M" else ():
        if isinstance(node, Call) and node.function == "fourier" and node.children[0].label == name:
            period, distinct = (
                node.options.get("period", node.children[-1]),
                np.unique(times).astype("M8[us]"),
            )
            step = np.median(np.diff(distinct) / np.timedelta64(1, "D"))
            if isinstance(period, Number) and period.value < 1.9 * step:
                raise BetahatError(
                    f"In {node.text}, the period is in days, since {name} is a date, and the rows "
                    "are "
                    f"{step:.3g} days apart. For a year, write period=365.25."
                )


@dataclass(frozen=True)
class Series:
    """One after another, with a row for each step: the regressors, and then the response."""

    data: Floats
    bounds: Ints
    clocks: list[Any]
    failures: dict[int, str]

    @classmethod
    def of(cls, recipe: Recipe, design: Design, batch: Batch, members: Ints, count: int) -> Series:
        name, actual = recipe["time"], observed(design, batch)
        assert actual is not None
        table = (
            np.vstack([regressors(design, batch)[0], actual]).T if design.spec.terms else actual.T
        )
        table[np.isnan(table).any(axis=1)] = np.nan
        sizes, failures = np.bincount(members, minlength=count), {}
        clocks: list[Any] = [None] * count
        if name is None:
            return cls(
                table[np.argsort(members, kind="stable")] if count > 1 else table,
                np.append(0, np.cumsum(sizes)),
                clocks,
                {},
            )
        times, parts, last = times_of(name, batch.columns[name], batch.rows), [], None
        if recipe["irregular_time"] and times.dtype.kind != "M":
            raise BetahatError(
                f"irregular_time=True needs dates, but time={name!r} holds numbers. Convert it to "
                "dates, or leave irregular_time= out."
            )
        _require_periods_in_days(design, name, times)
        for i, own in enumerate(np.split(np.lexsort((times, members)), np.cumsum(sizes)[:-1])):
            try:
                if not len(own):
                    raise BetahatError("The series has no rows.")
                # The series of a panel mostly have the same times.
                if last is None or not np.array_equal(last[0], times[own]):
                    clock = Clock.of(name, times[own])
                    if recipe["irregular_time"]:
                        clock = Clock("row", clock.written)
                    places = clock.places(name, times[own])
                    require_few_gaps(places - places[0], name)
                    last = times[own], vars(clock), places - places[0]
                parts.append(np.full((last[2][-1] + 1, table.shape[1]), np.nan))
                parts[-1][last[2]], clocks[i] = table[own], last[1]
            except BetahatError as error:
                failures[i] = str(error)
                parts.append(table[:0])
        for date_format in {clock["date_format"] for clock in clocks if clock} - {None}:
            _reject_arithmetic_on_date_codes(design, name, date_format)
        return cls(np.vstack(parts), np.cumsum([0, *map(len, parts)]), clocks, failures)

    def with_trend(self, mean: bool, drift: bool) -> Floats:
        steps = (
            np.arange(len(self.data)) - np.repeat(self.bounds[:-1], np.diff(self.bounds))
            if drift
            else None
        )
        columns: list[Any] = [np.ones(len(self.data))] * mean + [steps] * drift
        return np.ascontiguousarray(
            np.column_stack([*columns, self.data]) if columns else self.data
        )
