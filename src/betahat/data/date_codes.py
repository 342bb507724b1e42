"""Dates that are written as numbers, such as 202401 and 20240131."""

import numpy as np

from betahat.core.arrays import Array, Ints
from betahat.core.errors import BetahatError

_QUARTER_FORMATS = ("YYYYQ", "YYYYQQ")
_FORMATS = (*_QUARTER_FORMATS, "YYYYMM", "YYYYMMDD", "YYYYMMDDhh", "YYYYMMDDhhmm", "YYYYMMDDhhmmss")
MIN_YEAR, MAX_YEAR = 1600, 2399


def encode_dates(dates: Array, date_format: str) -> Ints:
    months, days = dates.astype("M8[M]"), dates.astype("M8[D]")
    years, month_indices = np.divmod(months.astype(np.int64) + 12 * 1970, 12)
    if date_format in _QUARTER_FORMATS:
        return years * 10 ** (len(date_format) - 4) + month_indices // 3 + 1
    minutes, seconds = np.divmod((dates - days).astype("m8[s]").astype(np.int64), 60)
    day_indices, codes = (days - months).astype(np.int64), years
    for field in (month_indices + 1, day_indices + 1, minutes // 60, minutes % 60, seconds):
        codes = 100 * codes + field
    return codes // 10 ** (14 - len(date_format))


def decode_dates(values: Array, date_format: str) -> Array:
    """Return the date that each value encodes, or NaT if it is not a valid date."""
    codes = values.clip(0, 10 ** len(date_format)).astype(np.int64)
    years, remainders = np.divmod(codes, 10 ** (len(date_format) - 4))
    padded = codes * 10 ** (14 - len(date_format))
    month, day, hour, minute, second = (padded // 100**k % 100 for k in range(4, -1, -1))
    if date_format in _QUARTER_FORMATS:
        month = 3 * remainders - 2
    dates = (12 * (years - 1970) + month - 1).astype("M8[M]").astype("M8[D]")
    if "DD" in date_format:
        dates = dates + (day - 1).astype("m8[D]")
    if "hh" in date_format:
        dates = dates + (3600 * hour + 60 * minute + second).astype("m8[s]")
    dates[encode_dates(dates, date_format) != values] = "NaT"
    return dates


def _has_year_prefix(values: Array, digit_count: int) -> bool:
    unit = 10 ** (digit_count - 4)
    return bool(MIN_YEAR * unit <= values[0].item() and values[-1].item() < (MAX_YEAR + 1) * unit)


def _reject_other_calendars(name: str, values: Array) -> None:
    """Raise for codes such as YYYYWW, YYYYDDD or YYYY.MM, whose last field restarts each cycle. As
    plain numbers, they would have a false gap at each restart."""
    codes = np.round(100 * values, 6) if _has_year_prefix(values, 4) else values
    for digit_count, base, max_field in ((6, 100, 53), (7, 1000, 366), (8, 100, 31)):
        if not _has_year_prefix(codes, digit_count) or (codes % 1).any():
            continue
        steps, restarts = np.diff(codes), np.flatnonzero(np.diff(codes // base))
        if len(restarts) and (codes % base).max() <= max_field and np.median(steps) <= 10:
            raise BetahatError(
                f"time={name!r} jumps from {values[restarts[0]]} to {values[restarts[0] + 1]} like "
                "a calendar code, but not all its values are valid dates as YYYYQ, YYYYMM or "
                "YYYYMMDD. Convert it to dates or to consecutive step numbers."
            )


def infer_date_format(name: str, values: Array) -> str | None:
    """Return the format in which all the sorted `values` are dates; None for plain numbers."""
    for date_format in _FORMATS:
        if not _has_year_prefix(values, len(date_format)):
            continue
        if np.isnat(dates := decode_dates(values, date_format)).any():
            continue
        # Within one year, quarters cannot be distinguished from months or from step numbers.
        if date_format in _QUARTER_FORMATS:
            if np.ptp(values) < 4 or len(np.unique(dates.astype("M8[M]").astype(int) % 12)) < 4:
                continue
        return date_format
    _reject_other_calendars(name, values)
    return None
