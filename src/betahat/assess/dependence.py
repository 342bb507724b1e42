"""Why neighbouring rows' residuals are alike: time, a shared group, or only their sort order."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from betahat.assess.evidence import matters
from betahat.assess.sampling import gather_columns
from betahat.core.arrays import Array, Floats, Ints, Mask
from betahat.core.errors import BetahatError
from betahat.data.clock import times_of
from betahat.data.columns import Column, Labels, as_labels, gaps
from betahat.data.source import Source
from betahat.design.values import is_date
from betahat.numerics.block import row_numbers
from betahat.numerics.correlograms import sample_acf
from betahat.numerics.distributions import f_p_value
from betahat.results.fit import Fit

# The least correlation that matters, and the p-value that it must have.
_SERIAL = 0.2, 0.005
_INTRACLASS = 0.1, 0.005
# The value of `time` that declares the rows to be in time order, unless a column has this name.
ROW_ORDER = "row"
_MAX_ROWS = 200_000
_MAX_COLUMNS = 50
_MIN_GROUPS = 5
_MIN_TIMES = 10


class SerialCorrelation(NamedTuple):
    lag: int
    correlation: float
    p_value: float

    @property
    def matters(self) -> bool:
        return matters(abs(self.correlation), self.p_value, _SERIAL)


@dataclass(frozen=True)
class TimeDependence:
    # None for the order of the rows.
    column: str | None
    serial: SerialCorrelation
    is_sorted: bool = True
    # Newey-West lags, in rows, where several rows share a time.
    lags: int | None = None


@dataclass(frozen=True)
class GroupDependence:
    column: str
    correlation: float


def _clip_and_center(residuals: Floats) -> Floats:
    """So that a few outliers can neither make nor hide a correlation."""
    limit = 4 * residuals.std()
    clipped = np.clip(residuals, -limit, limit)
    return clipped - clipped.mean()


def measure_serial_correlation(residuals: Floats) -> SerialCorrelation:
    """At lag 1, or else at a seasonal lag if only that one matters."""
    series = _clip_and_center(residuals)[:_MAX_ROWS]
    acf = sample_acf(series, max(min(len(series) // 5, 24), 1))[1:]
    p_values = 2 * special.ndtr(-np.abs(acf + 1 / len(series)) * np.sqrt(len(series)))
    p_values[1:] *= 5 * len(acf)
    first, seasonal = (
        SerialCorrelation(index + 1, float(acf[index]), float(p_values[index]))
        for index in (0, int(acf.argmax()))
    )
    return seasonal if seasonal.matters and not first.matters else first


def _is_monotonic(values: Array) -> bool:
    return bool((values[1:] >= values[:-1]).all() or (values[1:] <= values[:-1]).all())


def _measure_in_time(name: str, times: Array, residuals: Floats) -> TimeDependence | None:
    """Rows that share a time are averaged, since their order among themselves means nothing."""
    _, indices, counts = np.unique(times, return_inverse=True, return_counts=True)
    if len(counts) < _MIN_TIMES:
        return None
    serial = measure_serial_correlation(np.bincount(indices, residuals) / counts)
    # Newey and West's (1994) rule of thumb, in times.
    lags = int((4 * (len(counts) / 100) ** (2 / 9) + 1) * counts.mean())
    return TimeDependence(name, serial, _is_monotonic(times), lags if counts.max() > 1 else None)


def _sample_columns(source: Source, names: list[str]) -> dict[str, Column]:
    """Without those that cannot be read: a column that the fit does not use may hold anything."""
    try:
        return source.select(names, dict.fromkeys(names, "kept")).sample().columns
    except BetahatError:
        halves = [names[: len(names) // 2], names[len(names) // 2 :]] if len(names) > 1 else []
        return {k: v for half in halves for k, v in _sample_columns(source, half).items()}


def _holds_dates(column: Column) -> bool:
    if isinstance(column, Labels) and len(column.levels):
        return bool(re.match(r"\d{4}-\d\d(-\d\d|$)", str(column.levels[0])))
    return is_date(column)


def _may_be_key(column: Column) -> bool:
    if isinstance(column, Labels):
        return True
    return column.ndim == 1 and (column.dtype.kind != "f" or bool((column % 1 == 0).all()))


def _read_candidates(
    fit: Fit, source: Source, rows: Mask, *, dates_only: bool
) -> tuple[dict[str, Array], dict[str, Ints], bool]:
    """The date columns, the codes of the columns whose groups are runs of rows, and whether the
    rows are sorted by the response."""
    responses = fit.design.spec.columns_of(fit.design.spec.responses)
    samples = _sample_columns(source, [name for name in source.names if name not in responses])
    is_candidate = _holds_dates if dates_only else _may_be_key
    names = [name for name, column in samples.items() if is_candidate(column)]
    if not names:
        return {}, {}, False
    names = sorted(names, key=lambda name: not _holds_dates(samples[name]))[:_MAX_COLUMNS]
    batch = gather_columns(
        source, names + responses, dict.fromkeys(names + responses, "kept"), rows
    )
    dates, groups = {}, {}
    for name in names:
        if gaps(column := batch.columns[name]) is not None:
            continue
        if _holds_dates(column):
            with suppress(BetahatError):  # Text that only begins like a date is a label.
                dates[name] = times_of(name, column, batch.rows)
        _, codes, counts = np.unique(
            as_labels(column).codes, return_inverse=True, return_counts=True
        )
        repeat_share = np.mean(codes[1:] == codes[:-1])
        chance_share = ((counts / batch.size) ** 2).sum()
        if len(counts) >= _MIN_GROUPS and repeat_share > 0.4 + 0.6 * chance_share:
            groups[name] = codes
    is_sorted = any(_is_monotonic(as_labels(batch.columns[name]).codes) for name in responses)
    return dates, groups, is_sorted


def _measure_in_groups(name: str, codes: Ints, residuals: Floats) -> GroupDependence | None:
    """The intraclass correlation by one-way analysis of variance, if it matters."""
    counts, residuals = np.bincount(codes), _clip_and_center(residuals)
    means = np.bincount(codes, residuals) / counts
    df_between, df_within = len(counts) - 1, len(codes) - len(counts)
    between = counts @ means**2 / df_between
    within = ((residuals - means[codes]) ** 2).sum() / df_within
    typical_count = (len(codes) - counts @ counts / len(codes)) / df_between
    correlation = float((between - within) / (between + (typical_count - 1) * within))
    p_value = float(f_p_value(between / within, df_between, df_within))
    return (
        GroupDependence(name, correlation) if matters(correlation, p_value, _INTRACLASS) else None
    )


def read_times(source: Source, time: object, used: Mask) -> Array | None:
    """The values of the column `time` in the `used` rows; None for the order of the rows."""
    if not isinstance(time, str):
        raise BetahatError(f"time must be a column's name or {ROW_ORDER!r}, not {time!r}.")
    if time == ROW_ORDER and time not in source.names:
        return None
    batch = gather_columns(source, [time], {}, used)
    times = times_of(time, batch.columns[time], row_numbers(batch.rows))
    if (count := len(np.unique(times))) < _MIN_TIMES:
        raise BetahatError(
            f"time={time!r} has {count} distinct values, and a test of autocorrelation requires at "
            f"least {_MIN_TIMES}. Leave time out."
        )
    return times


def find_dependence(
    fit: Fit, source: Source, used: Mask, residuals: Floats, declared: dict[str, Array]
) -> TimeDependence | GroupDependence | None:
    """What accounts for a correlation in the `used` rows' `residuals`, if any column does.

    `declared` holds the caller's time column, which replaces the data's date columns.
    """
    in_time = [_measure_in_time(name, times, residuals) for name, times in declared.items()]
    neighbors = measure_serial_correlation(residuals)
    residuals, rows = residuals[:_MAX_ROWS], used & (np.cumsum(used) <= _MAX_ROWS)
    dates: dict[str, Array] = {}
    if neighbors.matters and not any(own and own.is_sorted and not own.lags for own in in_time):
        dates, groups, is_sorted_by_response = _read_candidates(fit, source, rows, dates_only=False)
        for name, times in (declared or dates).items():
            times = times[:_MAX_ROWS]
            if not _is_monotonic(times):
                # In a panel, time runs forward within each group and then starts again.
                for group, codes in groups.items():
                    if (times[1:] > times[:-1])[codes[1:] == codes[:-1]].all():
                        return GroupDependence(group, neighbors.correlation)
            elif not declared:
                in_time.append(_measure_in_time(name, times, residuals))
        if not is_sorted_by_response and not any(own and own.serial.matters for own in in_time):
            found = (_measure_in_groups(name, codes, residuals) for name, codes in groups.items())
            if best := max(filter(None, found), key=lambda own: own.correlation, default=None):
                return best
    elif not declared:
        dates = _read_candidates(fit, source, rows, dates_only=True)[0]
    if not declared:
        # Shuffling the rows hides a correlation in time, but does not remove it.
        unsorted = {name: times for name, times in dates.items() if not _is_monotonic(times)}
        by_date = (_measure_in_time(name, times, residuals) for name, times in unsorted.items())
        in_time += [own for own in by_date if own and own.serial.matters]
    return max(filter(None, in_time), key=lambda own: own.serial.matters, default=None)
