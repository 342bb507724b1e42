"""`check` for an ARIMA fit: are its one-step errors the white noise that it assumes?"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from betahat.assess.evidence import OUTLYING_SHARE, SPREAD, matters
from betahat.assess.findings import Finding, Outcome
from betahat.assess.remedies import Trials, best_first
from betahat.assess.sampling import as_table
from betahat.assess.series import ljung_box, rolling_plan
from betahat.core import limits
from betahat.core.arrays import Floats
from betahat.core.errors import counted, listing
from betahat.data.clock import Clock
from betahat.design.new_rows import observed
from betahat.formula.tree import Name
from betahat.numerics import faults
from betahat.numerics.block import row_numbers
from betahat.numerics.correlograms import sample_acf
from betahat.numerics.resistant import median_scale
from betahat.numerics.seasonality import STRONG_SEASONALITY, compute_seasonal_strength
from betahat.results.arima import ArimaFit

_TRIAL_STEPS = 3000


class SeriesChecker:
    def __init__(self, fit: ArimaFit, data: Any) -> None:
        self.fit, self.data = fit, data
        self.batch, self.places, self.fitted, self.residuals = fit.in_order(data)
        self.known = np.isfinite(self.residuals)
        self.is_exact, sigma = not fit.predictor.shock_sd, fit.predictor.shock_sd or 1.0
        # In the response's own units, their squares can overflow.
        self.residuals, self.fitted = self.residuals / sigma, self.fitted / sigma

    @cached_property
    def trials(self) -> Trials:
        latest = self.batch.take(np.argsort(self.places)[-_TRIAL_STEPS:])
        source = as_table(latest, self.fit.training_source(self.data))
        trials = Trials(self.fit, source, 0)
        trials.plan = rolling_plan(
            self.fit, source, trials.used, 10, max(min(source.size // 30, 6), 1)
        )
        return trials

    @cached_property
    def _calendar_period(self) -> int:
        clock = self.fit.predictor.clock
        return 1 if clock is None else Clock(**clock).period

    def _suggest_period(self, acf: Floats) -> int:
        """Return the period that the dates imply, unless the series is strongly seasonal at a peak
        of `acf`, which starts at lag 1, and not at that period. Return 1 if there is neither."""
        actual = observed(self.fit.design, self.batch)
        assert actual is not None
        series, implied = np.full(self.places.max() + 1, np.nan), self._calendar_period
        series[self.places] = actual[0]
        peak = 4 + int(acf[3:].argmax()) if len(acf) > 3 and acf[3:].max() > 0 else 1
        if implied == 1 or implied > limits.ARIMA_STATE // 4 or self.known.sum() <= 2 * implied:
            return peak
        is_other_season = peak > 1 and (
            compute_seasonal_strength(series, peak)
            > STRONG_SEASONALITY
            >= compute_seasonal_strength(series, implied)
        )
        return peak if is_other_season else implied

    def autocorrelation(self) -> Iterator[Outcome]:
        if self.is_exact:
            yield "autocorrelation", "every residual is 0."
            return
        lags, statistic, _, p_value = ljung_box(self.fit, data=self.data).row(0)
        series = self.fit.residual_series(self.data)
        acf = sample_acf(series, min(max(lags, 24), max(int(self.known.sum()) // 3, 1)))[1:]
        lag, test = (
            int(np.abs(acf).argmax()) + 1,
            f"Ljung-Box {statistic:.1f} over {lags} lags, p {p_value or 0:.2g}",
        )
        if p_value is None or p_value >= 0.02 or np.abs(acf).max() < 0.1:
            yield "autocorrelation", f"the residuals look like white noise ({test})."
            return
        trials, period = self.trials, self.fit.order.period
        remedies, season = [], self._suggest_period(acf) if period == 1 else 1
        if season > 1:
            remedies += trials.predicting(
                f"A season of {season}", lambda: trials.recipe(order="auto", seasonal=season)
            )
        # By default an automatic order takes the calendar's period, which may just have been tried.
        if self.fit.recipe["order"] != "auto" and not 1 < season == self._calendar_period:
            seasonal = period if period > 1 else None
            remedies += trials.predicting(
                "An automatic order", lambda: trials.recipe(order="auto", seasonal=seasonal)
            )
        message = (
            f"The residuals are still correlated ({test}), most at lag {lag} "
            f"({acf[lag - 1]:.2f}), so the "
            "model misses a pattern and its forecasts could be better."
        )
        yield Finding("autocorrelation", float(acf[lag - 1]), message, (), (), best_first(remedies))

    def outliers(self) -> Iterator[Outcome]:
        if self.is_exact:
            yield "outliers", "every residual is 0."
            return
        residuals, size = self.residuals[self.known], int(self.known.sum())
        scores = np.abs(residuals) / max(median_scale(residuals), 0.6 * residuals.std())
        wild = np.flatnonzero(scores > -special.stdtrit(size / 3, 0.005 / size))
        if (share := float((scores[wild] ** 2).sum() / (scores @ scores))) < OUTLYING_SHARE:
            yield "outliers", "no shock is too large to be chance."
            return
        rows = row_numbers(self.batch.rows)[self.known][wild[np.argsort(-scores[wild])]].tolist()
        message = (
            f"{counted(len(rows), 'row')} ({listing(rows)}, counting from 0) had shocks of up to "
            f"{scores.max():.0f} standard deviations. Blank any that is a mistake, or add a "
            "regressor for the event."
        )
        yield Finding("outliers", share, message, (), tuple(rows))

    def heteroscedasticity(self) -> Iterator[Outcome]:
        if self.is_exact:
            yield "heteroscedasticity", "every residual is 0."
            return
        residuals, along = (
            self.residuals[self.known],
            {"time": self.places * 1.0, "the level": self.fitted},
        )
        numbers = {
            key: (x[self.known], faults.shares_below(x[self.known])) for key, x in along.items()
        }
        limit = 5 * median_scale(residuals)
        spread = faults.spreads(np.clip(residuals, -limit, limit), numbers, {}, None)
        if spread is None or not matters(spread.size, 2 * spread.p_value, SPREAD):
            yield "heteroscedasticity", "the shocks are about the same size throughout."
            return
        trials, response = self.trials, self.fit.design.spec.responses[0]
        logged = replace(trials.recipe(), formula=trials.formula(response=f"log({response.text})"))
        remedies = (
            trials.predicting(f"A log of {response.label}", lambda: logged, "log-likelihood")
            if isinstance(response, Name)
            else []
        )
        message = (
            f"The shocks change about {spread.size:.1f}-fold with {spread.key}, so forecast "
            "intervals are not to be trusted."
        )
        yield Finding("heteroscedasticity", spread.size, message, (), (), best_first(remedies))
