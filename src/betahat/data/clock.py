"""A time column as whole steps: of a number, a duration, working days or calendar months."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from betahat.core.arrays import Array, Ints
from betahat.core.errors import BetahatError
from betahat.data.columns import Column, Labels, gaps
from betahat.data.date_codes import (
    MAX_YEAR,
    MIN_YEAR,
    decode_dates,
    encode_dates,
    infer_date_format,
)

_EPOCH = np.datetime64("1970-01-01")
# A change of the clocks moves a daily time by less than this.
_LEEWAY = np.timedelta64(2, "h")
_MICROSECONDS_PER_DAY = 86_400_000_000


def times_of(name: str, column: Column, rows: Any) -> Array:
    if (missing := gaps(column)) is not None:
        raise BetahatError(
            f"time={name!r} is missing in row {rows[int(missing.argmax())]} (counting from 0)."
        )
    if isinstance(column, Labels):
        column = column.levels[column.codes]
        if column.dtype == object:
            # NumPy would parse "202401" as a year.
            if all(text.isdecimal() and 4 < len(text) < 19 for text in column):
                return column.astype(np.int64)
            try:
                return column.astype("M8")
            except ValueError:
                raise BetahatError(
                    f"time={name!r} is text, such as {column[0]!r}. Convert it to dates or numbers."
                ) from None
    if getattr(column, "ndim", 0) != 1 or column.dtype.kind not in "fiuM" or np.isinf(column).any():
        raise BetahatError(f"time={name!r} must be a column of dates or finite numbers.")
    return column.astype(np.int64) if column.dtype.kind in "iu" else column


def _get_month_ends(months: Array) -> Array:
    return (months + np.timedelta64(1, "M")).astype("M8[D]") - np.timedelta64(1, "D")


def _days(times: Array, last: Any) -> Array:
    """Each time's date, if it is at about the same time of day as the last."""
    return (times - (last - last.astype("M8[D]")) + _LEEWAY).astype("M8[D]")


def _calendar(times: Array) -> dict[str, Any]:
    """The fields of a `Clock` that say what it counts."""
    if times.dtype.kind != "M":
        return {"unit": "number"}
    days = _days(times, times[-1])
    if np.ptp(times - days) > _LEEWAY or len(np.unique(days)) < len(days):
        return {"unit": "moment"}
    months, few = days.astype("M8[M]"), np.timedelta64(3, "D")
    to_end = _get_month_ends(months) - days
    if len(np.unique(months)) == len(days) and min(np.ptp(days - months), to_end.max()) <= few:
        return {
            "unit": "month",
            "month_end": bool(to_end.max() <= few and np.ptp(to_end) < np.ptp(days - months)),
        }
    used = np.bincount((days - _EPOCH).astype(int) % 7, minlength=7) > 0
    daily = len(days) > 10 and np.median(np.diff(days).astype(int)) == 1
    # The epoch was a Thursday.
    return {"unit": "day", "weekdays": np.roll(used | (not daily), 3).tolist()}


@dataclass(frozen=True)
class Clock:
    # "number", "moment", "day" or "month"; or "row", where irregular dates only order the rows.
    unit: str
    # The last time: a number, or a date as text.
    written: Any
    step: Any = 1
    month_end: bool = False
    # From Monday, the days that count.
    weekdays: Any = None
    # For dates that are written as numbers, a format such as "YYYYMM".
    date_format: str | None = None

    @classmethod
    def of(cls, name: str, times: Array) -> Clock:
        """From sorted times. The step is the smallest difference."""
        if len(repeats := np.flatnonzero(times[1:] == times[:-1])):
            raise BetahatError(
                f"time={name!r} has {times[repeats[0]]} more than once. For several series, use "
                "by=; "
                "otherwise combine those rows."
            )
        if times.dtype.kind != "M" and (date_format := infer_date_format(name, times)):
            return replace(cls.of(name, decode_dates(times, date_format)), date_format=date_format)
        written = str(times[-1]) if times.dtype.kind == "M" else times[-1].item()
        clock = cls(written=written, **_calendar(times))
        if not len(steps := np.diff(clock._ticks(times))):
            return clock
        step = steps.min().item()
        if isinstance(step, float):
            # Steps such as 1/12 are often written rounded.
            step = float(steps.sum() / np.round(steps / np.median(steps[steps < 1.5 * step])).sum())
        return replace(clock, step=step)

    @property
    def period(self) -> int:
        """The number of steps in the shortest calendar cycle (a day, week or year); 1 if the step
        does not divide one."""
        if self.unit == "number":
            # Years with fractions, as R writes the times of a series.
            periods = (2, 4, 12, 52) if MIN_YEAR <= self.written <= MAX_YEAR else ()
            return next((k for k in periods if abs(k * self.step - 1) < 0.01), 1)
        if self.unit == "row":
            return 1
        if self.unit == "day":
            return {1: sum(self.weekdays), 7: 52, 14: 26}.get(self.step, 1)
        cycle = 12 if self.unit == "month" else _MICROSECONDS_PER_DAY
        return 1 if cycle % self.step else cycle // self.step

    def decode_times(self, name: str, times: Array) -> Array:
        """Return `times`, as dates if they are numbers in `date_format`."""
        if self.date_format is None or times.dtype.kind == "M":
            return times
        dates = decode_dates(times, self.date_format)
        if (invalid := np.isnat(dates)).any():
            raise BetahatError(
                f"time={name!r} was dates as {self.date_format} in the fit, and "
                f"{times[invalid.argmax()]} is not such a date."
            )
        return dates

    def _ticks(self, times: Array) -> Array:
        """Since the last time."""
        if self.unit == "number":
            return times - self.written
        last = np.datetime64(self.written)
        if self.unit == "row":
            return np.argsort(np.argsort(times)) + 1 - np.count_nonzero(times <= last)
        if self.unit == "moment":
            return (times - last).astype("m8[us]").astype(np.int64)
        days, day = _days(times, last), last.astype("M8[D]")
        if self.unit == "month":
            return (days.astype("M8[M]") - day.astype("M8[M]")).astype(np.int64)
        return np.busday_count(day, days, self.weekdays)

    def places(self, name: str, times: Array) -> Ints:
        """In steps after the last time."""
        times = self.decode_times(name, times)
        if (times.dtype.kind == "M") == (self.unit == "number"):
            raise BetahatError(
                f"time={name!r} must be {'numbers' if self.unit == 'number' else 'dates'}, as in "
                "the fit."
            )
        exact = self._ticks(times) / self.step
        if (off := np.abs(exact - np.round(exact)) > 0.1).any() or np.abs(exact).max(
            initial=0
        ) > 1e15:
            raise BetahatError(
                f"time={name!r} is not evenly spaced: {times[off.argmax()]} falls between steps. "
                "Round the times, or sort the rows oldest first and leave time= out."
            )
        return np.round(exact).astype(np.int64)

    def after(self, count: int) -> Array:
        if self.date_format is not None:
            return encode_dates(replace(self, date_format=None).after(count), self.date_format)
        steps = self.step * np.arange(1, count + 1)
        if self.unit == "number":
            return self.written + steps
        last = np.datetime64(self.written)
        day, month = last.astype("M8[D]"), last.astype("M8[M]")
        if self.unit == "moment":
            return last.astype("M8[us]") + steps.astype("m8[us]")
        if self.unit == "day":
            days = np.busday_offset(day, steps, weekmask=self.weekdays)
        else:
            months = month + steps.astype("m8[M]")
            ends, same = _get_month_ends(months), months.astype("M8[D]") + (day - month)
            days = ends if self.month_end else np.minimum(same, ends)
        return (days + (last - day)).astype("M8[D]" if len(self.written) <= 10 else "M8[us]")
