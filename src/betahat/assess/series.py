"""What is particular to judging a time series: correlograms, and folds with a rolling origin."""

from typing import Any

import numpy as np
import polars as pl

from betahat.assess.folding import Plan, plan_folds
from betahat.assess.sampling import gathered
from betahat.core.arrays import Floats, Mask
from betahat.core.errors import BetahatError, require_count
from betahat.core.threads import computing
from betahat.data.clock import times_of
from betahat.data.inputs import as_source
from betahat.data.source import Source
from betahat.design.values import as_number
from betahat.numerics import correlograms
from betahat.numerics.distributions import chi_squared_p_value
from betahat.results.arima import ArimaFit
from betahat.results.fit import Fit
from betahat.results.grouped import GroupedFit
from betahat.results.groups import runs
from betahat.results.tables import table_of_rows


def series_of(given: Any, data: Any = None) -> Floats:
    if isinstance(given, ArimaFit):
        series = given.residual_series(data)
    elif isinstance(given, Fit):
        series = given.residuals_of("response", data)
    else:
        series = as_number(
            as_source({"x": given}).gather(lambda batch: batch, "A series").columns["x"]
        )
    if (
        series.ndim != 1
        or np.isinf(series).any()
        or len(np.unique(series[np.isfinite(series)])) < 2
    ):
        raise BetahatError(
            "Autocorrelations need one series of finite numbers that is not constant."
        )
    return series


def _lags(lags: int | None, series: Floats, default: int) -> int:
    most = int(np.isfinite(series).sum()) - 1
    return min(default, most) if lags is None else require_count("lags", lags, 1, most)


def acf(series: Any, lags: int | None = None, *, data: Any = None) -> Floats:
    """The sample autocorrelations at lags 0 to `lags`, of a series or of a fit's residuals."""
    with computing():
        series = series_of(series, data)
        return correlograms.sample_acf(series, _lags(lags, series, int(10 * np.log10(len(series)))))


def pacf(series: Any, lags: int | None = None, *, data: Any = None) -> Floats:
    """The sample partial autocorrelations at lags 1 to `lags`."""
    return correlograms.partial_from(acf(series, lags, data=data))


def ljung_box(series: Any, lags: int | None = None, *, data: Any = None) -> pl.DataFrame:
    """Test that a series, or a fit's residuals, are uncorrelated up to a lag.

    That is by default 10, or two seasons. An ARIMA fit's ARMA terms come off the degrees of
    freedom.
    """
    order = series.order if isinstance(series, ArimaFit) else None
    fitted, period = (len(order.names), order.period) if order else (0, 1)
    with computing():
        series = series_of(series, data)
        lags = _lags(lags, series, max(min(max(10, 2 * period), len(series) // 4), fitted + 3))
        statistic, df = correlograms.ljung_box_statistic(series, lags), lags - fitted
        p_value = float(chi_squared_p_value(statistic, df)) if df > 0 else np.nan
    return table_of_rows([{"lags": lags, "statistic": statistic, "df": df, "p_value": p_value}])


def rolling_plan(fit: Fit, source: Source, used: Mask, folds: Any, horizon: int | None) -> Plan:
    """The last rows of each series in stretches, each to be forecast from all that came before.
    By default the stretches take up the last half."""
    count, batch = require_count("For a series, folds", folds), gathered(fit, source, used)
    name = fit.recipe["time"]
    times = (
        np.arange(batch.size) if name is None else times_of(name, batch.columns[name], batch.rows)
    )
    members = (
        fit.groups.of_rows(batch) if isinstance(fit, GroupedFit) else np.zeros(batch.size, int)
    )
    found = np.zeros(batch.size, np.int64)
    for _, places in runs(members):
        steps = (
            max(len(places) // (2 * count), 1)
            if horizon is None
            else require_count("horizon", horizon)
        )
        back = np.arange(len(places))[::-1] // steps
        found[places[np.argsort(times[places], kind="stable")]] = np.maximum(count - back, 0)
    if found.all():
        raise BetahatError("The series is too short for so many folds of that horizon. Use fewer.")
    return Plan(
        found, np.arange(count + 1), f"Forecasts from {count} rolling origins", ordered=True
    )


def plan_for(
    fit: Fit,
    source: Source,
    used: Mask,
    strata: Any,
    folds: Any,
    groups: Any,
    time: Any,
    seed: int,
    horizon: int | None = None,
) -> Plan:
    """Random folds would let a series see its own future."""
    if fit.recipe.model != "arima":
        if horizon is not None:
            raise BetahatError("horizon= is for arima. For other models in time, use time=.")
        return plan_folds(source, used, strata, folds, groups, time, seed)
    if groups is not None or time not in (None, fit.recipe["time"]):
        raise BetahatError(
            "An ARIMA fit is validated in its own order of time. Leave groups= and time= out."
        )
    return rolling_plan(fit, source, used, folds, horizon)
