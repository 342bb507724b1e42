"""Inference of the time column when `time=` is not given."""

import re
from contextlib import suppress
from typing import Any

import numpy as np

from betahat.core.arrays import Array
from betahat.core.errors import BetahatError
from betahat.data.clock import Clock, times_of
from betahat.data.columns import Batch, Column, Labels, gaps
from betahat.data.date_codes import infer_date_format
from betahat.data.source import Source
from betahat.design.evaluation import Evaluator
from betahat.design.levels import labels_of
from betahat.design.screening import selected
from betahat.design.spec import formula_spec, row_spec
from betahat.design.survey import column_kind
from betahat.design.values import as_number
from betahat.results.groups import runs

_ISO_DATE_PREFIX = re.compile(r"\d{4}-(0[1-9]|1[0-2])(-|$)")
_MIN_OBSERVED_SHARE = 0.8


def _holds_dates(column: Column) -> bool:
    """Whether `column` has a date type, or is text that starts like an ISO date."""
    if isinstance(column, Labels) and column_kind(column) == "text":
        return any(_ISO_DATE_PREFIX.match(str(level)) for level in column.levels[:1])
    return column_kind(column) == "date"


def _holds_date_codes(name: str, batch: Batch) -> bool:
    """Whether every value of the column `name` is a valid date as YYYYMM or YYYYMMDD."""
    with suppress(BetahatError):
        values = times_of(name, batch.columns[name], batch.rows)
        if len(values) and values.dtype.kind != "M":
            return infer_date_format(name, np.sort(values)) in ("YYYYMM", "YYYYMMDD")
    return False


def _read_sample(source: Source) -> dict[str, Batch]:
    """Return a sample that holds each readable column, by name. An unused column may be invalid."""
    with suppress(BetahatError):
        return dict.fromkeys((sample := source.sample()).columns, sample)
    samples = {}
    for name in source.names:
        with suppress(BetahatError):
            samples[name] = source.select([name]).sample()
    return samples


def _read_times(name: str, source: Source, options: dict[str, Any]) -> list[Array]:
    """Return the sorted times of each series. Raise if one is missing, invalid or repeated."""
    spec = row_spec(options | {"time": name}, source).resolved(source)
    batch = source.select(spec.columns, spec.label_columns).gather(
        lambda batch: selected(spec, batch), "arima"
    )
    evaluate = Evaluator(batch.columns, {})
    codes = np.array(
        [np.zeros(batch.size), *(labels_of(evaluate(node)).codes for node in spec.key_nodes)]
    )
    if not len(keyed_rows := np.flatnonzero((codes >= 0).all(axis=0))):
        return []
    batch, codes = batch.take(keyed_rows), codes[:, keyed_rows]
    subject = f"The only date column, {name!r}, orders the rows, but"
    alternative = "or sort the rows of one series oldest first and remove the column."
    if (is_missing := gaps(batch.columns[name])) is not None:
        raise BetahatError(
            f"{subject} is missing in row {batch.rows[int(is_missing.argmax())]} (counting from "
            f"0). Fill in that date or remove the row; {alternative}"
        )
    times = times_of(name, batch.columns[name], batch.rows)
    members = np.unique(codes, axis=1, return_inverse=True)[1]
    series_times = [np.sort(times[indices]) for _, indices in runs(members)]
    for own in series_times:
        if len(repeats := own[1:][own[1:] == own[:-1]]):
            raise BetahatError(
                f"{subject} has {str(repeats[0]).partition('T00:00:00.000')[0]} more than once. "
                "For several series, name the columns that identify them in by=; for one, remove "
                f"the duplicate rows; {alternative}"
            )
    return series_times


def _is_regular(name: str, series_times: list[Array]) -> bool:
    """Whether each series has a fixed step, and enough of all the steps have a row."""
    with suppress(BetahatError):
        step_count = sum(1 - Clock.of(name, own).places(name, own)[0] for own in series_times)
        return bool(sum(map(len, series_times)) >= _MIN_OBSERVED_SHARE * step_count)
    return False


def _require_not_newest_first(dates: dict[str, Any]) -> None:
    """Rows that no one date column orders are taken as they come, which must not be backwards."""
    directions = {}
    for name, column in dates.items():
        if isinstance(column, Labels):
            # ISO dates sort as text.
            column = column.mapped(np.argsort(np.argsort(column.levels)) * 1.0, np.nan)
        steps = np.diff(as_number(column))
        signs = np.sign(steps[np.abs(steps) > 0])
        directions[name] = signs.sum() / max(len(signs), 1)
    descending = [name for name, direction in directions.items() if direction < -0.5]
    if descending and not any(direction > 0.5 for direction in directions.values()):
        raise BetahatError(
            f"The data has several date columns, and its rows are newest first by "
            f"{descending[0]!r}. Name the time column in time=, or sort the rows oldest first."
        )


def infer_time_options(formula: str, source: Source, where: Any, by: Any) -> dict[str, Any]:
    """Return the recipe options for the only date column or, with none, for the only column of
    regular date codes. With "irregular_time", the dates only order the rows."""
    options, samples = {"where": where, "by": by}, _read_sample(source)
    key_names = {name for node in row_spec(options, source).key_nodes for name in node.names}
    samples = {name: sample for name, sample in samples.items() if name not in key_names}
    names = [name for name, sample in samples.items() if _holds_dates(sample.columns[name])]
    if len(names) == 1:
        is_regular = _is_regular(names[0], _read_times(names[0], source, options))
        return {"time": names[0]} | ({} if is_regular else {"irregular_time": True})
    if names:
        _require_not_newest_first({name: samples[name].columns[name] for name in names})
        return {}
    if names := [name for name, sample in samples.items() if _holds_date_codes(name, sample)]:
        spec = formula_spec(formula, options, source)
        names = [name for name in names if name not in spec.columns_of(spec.nodes)]
    # Numbers that fail any check may be identifiers, so they raise no error.
    with suppress(BetahatError):
        if len(names) == 1:
            series_times = _read_times(names[0], source, options)
            has_codes = all(infer_date_format(names[0], own) for own in series_times)
            if has_codes and _is_regular(names[0], series_times):
                return {"time": names[0]}
    return {}
