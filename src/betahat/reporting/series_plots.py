"""A forecast's fan, and correlograms."""

from typing import cast

import numpy as np

from betahat.assess import series
from betahat.assess.held_out import used_rows
from betahat.assess.sampling import gathered
from betahat.core.errors import BetahatError
from betahat.data.clock import Clock, times_of
from betahat.data.columns import Batch
from betahat.design.new_rows import observed
from betahat.numerics.distributions import t_quantile
from betahat.reporting.canvas import GREY, Axes, colour, entry, label
from betahat.reporting.view import View
from betahat.results.arima import ArimaFit
from betahat.results.fit import Fit
from betahat.results.grouped import GroupedFit
from betahat.results.predictor import Request


def _can_forecast(fit: Fit) -> bool:
    """Whether every regressor's future follows from the clock."""
    known = set() if fit.recipe["irregular_time"] else {fit.recipe["time"]}
    return set(fit.design.spec.inputs) <= known


def _fan(ax: Axes, fit: ArimaFit, batch: Batch | None, title: object, shade: str) -> None:
    name, length = fit.recipe["time"], fit.predictor.length
    steps = int(np.clip(length // 5, max(5, 2 * fit.order.period * (fit.order.period < 50)), 100))
    can_forecast = _can_forecast(fit)
    clock = None if fit.predictor.clock is None else Clock(**fit.predictor.clock)
    if batch is not None:
        fitted, _, _, places = fit.filtered(batch, Request(refuse_unseen=False))
        order, actual = np.argsort(places)[-10 * steps :], observed(fit.design, batch)
        assert actual is not None
        x = places
        if clock is not None:
            x = clock.decode_times(name, times_of(name, batch.columns[name], batch.rows))
        ax.plot(x[order], actual[0, order], color="#111827" if title == "" else shade, lw=1)
        if not can_forecast:
            ax.plot(x[order], fitted[order], "--", color=shade, lw=1, **entry(title))
    if can_forecast:
        ahead = fit.forecast(steps)
        x = length - 1 + ahead["step"].to_numpy()
        if clock is not None:
            x = clock.decode_times(name, ahead[:, 1].to_numpy())
        y, errors = ahead["prediction"].to_numpy(), ahead["std_error"].to_numpy()
        ax.plot(x, y, color=shade, **entry(title))
        for level in (0.8, 0.95):
            margins = errors * t_quantile(level, np.inf)
            ax.fill_between(x, y - margins, y + margins, color=shade, alpha=0.18, lw=0)


def forecast(ax: Axes, view: View) -> None:
    """Of up to four series. Without the regressors' future values, only the one-step predictions
    can be drawn."""
    fit, name, batch = view.fit, view.fit.recipe["time"], None
    if fit.recipe.model != "arima":
        raise BetahatError("kind='forecast' is for a fit from arima.")
    can_forecast = _can_forecast(fit)
    if view.data is not None or fit.source is not None or not can_forecast:
        source = fit.training_source(view.data)
        batch = gathered(fit, source, used_rows(fit, source))
    if isinstance(fit, GroupedFit):
        for i, (group, own) in enumerate(list(fit.singles.items())[:4]):
            rows = (
                None
                if batch is None
                else batch.take(np.flatnonzero(fit.groups.of_rows(batch) == group))
            )
            _fan(ax, cast(ArimaFit, own), rows, fit.groups.labels[group], colour(i))
    else:
        _fan(ax, cast(ArimaFit, fit), batch, "", colour(0))
    title = "Forecast, with 80% and 95% intervals" if can_forecast else "Predictions one step ahead"
    label(ax, title, name if name and not fit.recipe["irregular_time"] else "step", view.response)


def _correlogram(ax: Axes, view: View, partial: bool) -> None:
    if isinstance(view.fit, ArimaFit) and not view.fit.predictor.shock_sd:
        label(ax, "Every residual is 0", "lag", "correlation")
        return
    own = series.series_of(view.fit, view.data)
    size = int(np.isfinite(own).sum())
    lags = min(
        max(24, 2 * view.fit.order.period if isinstance(view.fit, ArimaFit) else 0), size // 2
    )
    values = series.pacf(own, lags) if partial else series.acf(own, lags)[1:]
    ax.bar(np.arange(1, lags + 1), values, 0.4, color=colour(0))
    ax.axhspan(-1.96 / np.sqrt(size), 1.96 / np.sqrt(size), color=GREY, alpha=0.15, lw=0)
    ax.axhline(0, color=GREY, lw=1)
    label(
        ax,
        f"{'Partial a' if partial else 'A'}utocorrelation of the residuals",
        "lag",
        "correlation",
    )


def acf(ax: Axes, view: View) -> None:
    _correlogram(ax, view, partial=False)


def pacf(ax: Axes, view: View) -> None:
    _correlogram(ax, view, partial=True)
