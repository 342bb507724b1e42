"""Choosing an ARIMA model by the stepwise algorithm of Hyndman and Khandakar (2008)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from betahat.core.arrays import Floats
from betahat.models.arima_series import Series, Structure
from betahat.numerics.arima import (
    CONDITIONAL,
    CONVERGED,
    EXACT,
    LOGLIK,
    MULTISTART,
    SCREENING,
    SINGLE_START,
    STATUS,
    STOPPED,
    USABLE,
    Fits,
    Order,
    compute_aicc,
    fit_all,
    has_unobserved_season,
)
from betahat.numerics.correlograms import wanders
from betahat.numerics.seasonality import STRONG_SEASONALITY, compute_seasonal_strength

_MAX_TERMS = 5
_MAX_SEASONAL_TERMS = 2
_MAX_CANDIDATES = 94
_MIN_ROOT_MODULUS = 1.01
# On fewer values, AICc's correction outweighs a mean that is far from 0.
_MIN_LENGTH_FOR_ZERO_MEAN = 10
# With a higher share of gaps, too few differences are complete for conditional least squares.
MAX_GAP_SHARE = 0.25
# Changes to (p, q, P, Q), in the order in which they are tried.
_PAIR_MOVES = ((-1, 0), (0, -1), (1, 0), (0, 1), *product((-1, 1), repeat=2))
_MOVES = [(0, 0, *move) for move in _PAIR_MOVES] + [(*move, 0, 0) for move in _PAIR_MOVES]


def _is_constant(series: Floats) -> bool:
    """Up to rounding, for a series in units of the response's largest magnitude."""
    known = series[np.isfinite(series)]
    return len(known) > 2 and np.ptp(known) <= 1e-14


def _remove_regressors(data: Floats) -> Floats:
    """Return the least-squares residuals of the last column, in units of its largest magnitude."""
    known = np.isfinite(data[:, -1])
    sizes = np.abs(data[known]).max(axis=0, initial=0)
    scaled = data / np.where(sizes > 0, sizes, 1)
    if not 1 < data.shape[1] < known.sum():
        return scaled[:, -1]
    scaled -= scaled[known].mean(axis=0)
    x, y = scaled[:, :-1], scaled[:, -1]
    return y - x @ np.linalg.lstsq(x[known], y[known])[0]


def choose_differencing(data: Floats, order: Order, is_seasonal: bool, has_drift: bool) -> Order:
    """Return `order` with `d` chosen by KPSS tests on the regression residuals. If `is_seasonal`,
    choose `seasonal_d` first, from the seasonal strength. If `has_drift`, difference at most
    once, since a second difference removes the drift."""
    series, period = _remove_regressors(data), order.period
    if (
        is_seasonal
        and not _is_constant(np.diff(series, 2))
        and not has_unobserved_season(series, period)
    ):
        is_strong = compute_seasonal_strength(series, period) > STRONG_SEASONALITY
        order = replace(order, seasonal_d=int(is_strong))
    for _ in range(order.seasonal_d):
        series = series[period:] - series[:-period]
    max_d = 1 - order.seasonal_d if has_drift else 2
    while order.d < max_d and not _is_constant(series):
        differences = np.diff(series)
        if not (wanders(series) or _is_constant(differences)):
            break
        order, series = replace(order, d=order.d + 1), differences
    return order


class Selection(NamedTuple):
    structure: Structure
    fits: Fits
    # The AICc of each candidate, the selected one first; NaN for one that was rejected.
    ranking: dict[Structure, float]
    is_approximate: bool


@dataclass
class StepwiseSearch:
    """A search among the models of one series that have the differencing of `base`."""

    series: Series
    base: Order
    # Whether P and Q are searched; otherwise they are those of `base`.
    is_seasonal: bool
    has_intercept: bool
    # None if it is to be chosen.
    drift: bool | None

    @cached_property
    def _gap_share(self) -> float:
        return float(np.isnan(self.series.data[:, -1]).mean())

    def _fit(self, structure: Structure, method: int) -> Fits:
        data = self.series.with_trend(structure.mean, structure.drift)
        return fit_all(data, self.series.bounds, structure.order, method)

    def _list_null_models(self) -> list[Structure]:
        """Return the models with no AR or MA term to choose from, the one with a constant first."""
        difference_count = self.base.d + self.base.seasonal_d
        mean = self.has_intercept and not difference_count
        default = Structure(self.base, mean, bool(self.drift))
        # With regressors, a model with no intercept would depend on their origins.
        if mean and not self.drift and self.series.data.shape[1] == 1:
            is_long = np.isfinite(self.series.data).sum() >= _MIN_LENGTH_FOR_ZERO_MEAN
            return [default, default._replace(mean=False)] if is_long else [default]
        if self.has_intercept and difference_count == 1 and self.drift is None:
            models = [default._replace(drift=True), default]
            # A regressor may span the drift, and the series may be too short for it.
            with_drift, without = (self._fit(model, SCREENING) for model in models)
            if with_drift.figures[0, STATUS] <= EXACT != without.figures[0, STATUS] and (
                np.isnan(with_drift.values).sum() == np.isnan(without.values).sum()
            ):
                return models
        return [default]

    def _has_admissible_roots(self, order: Order, fits: Fits) -> bool:
        roots = order.compute_inverse_roots(fits.values)
        lags = (1, 1, order.period, order.period) if self.is_seasonal else (1, 1)
        return all(
            np.abs(own).max(initial=0) < _MIN_ROOT_MODULUS**-lag
            for own, lag in zip(roots, lags, strict=False)
        )

    def _score(self, structure: Structure, method: int) -> float:
        fits = self._fit(structure, method)
        if fits.figures[0, STATUS] > STOPPED or not np.isfinite(fits.figures[0, LOGLIK]):
            return np.inf
        aicc = _get_aicc(fits)
        is_valid = np.isfinite(aicc) and self._has_admissible_roots(structure.order, fits)
        return aicc if is_valid else np.inf

    @cached_property
    def _max_terms(self) -> tuple[int, ...]:
        length, period = len(self.series.data), self.base.period
        max_seasonal = min(_MAX_SEASONAL_TERMS, length // (3 * period)) * self.is_seasonal
        # A lag of a whole period belongs to the seasonal polynomial.
        max_plain = min(_MAX_TERMS, length // 3, period - 1 if max_seasonal else _MAX_TERMS)
        return max_plain, max_plain, max_seasonal, max_seasonal

    def _with_terms(self, structure: Structure, terms: list[int]) -> Structure:
        """Return `structure` with (p, q, P, Q) from `terms`, each clipped to its maximum."""
        names = ("p", "q", "seasonal_p", "seasonal_q")[: 4 if self.is_seasonal else 2]
        counts = {name: min(terms[k], self._max_terms[k]) for k, name in enumerate(names)}
        return structure._replace(order=replace(self.base, **counts))

    def _iterate_neighbours(
        self, structure: Structure, null_models: list[Structure]
    ) -> Iterator[Structure]:
        current = structure.order.shape[:4].tolist()
        for move in _MOVES if self.is_seasonal else _MOVES[len(_PAIR_MOVES) :]:
            terms = [count + change for count, change in zip(current, move, strict=True)]
            if min(terms) >= 0:
                yield self._with_terms(structure, terms)
        yield from (model._replace(order=structure.order) for model in null_models)

    def _search(self, null_models: list[Structure], method: int) -> dict[Structure, float]:
        """Return each visited model's AICc. A step goes to the first better neighbour."""
        starts = [[2, 2, 1, 1], [0, 0, 0, 0], [1, 0, 1, 0], [0, 1, 0, 1]]
        initial = [self._with_terms(null_models[0], terms) for terms in starts] + null_models
        scores = {model: self._score(model, method) for model in dict.fromkeys(initial)}
        best = min(scores, key=scores.__getitem__)
        while len(scores) < _MAX_CANDIDATES:
            for model in self._iterate_neighbours(best, null_models):
                if model not in scores:
                    scores[model] = self._score(model, method)
                    if scores[model] < scores[best]:
                        best = model
                        break
            else:
                break
        return scores

    def _refit(self, structure: Structure) -> Fits | None:
        """Return the exact fit, or None unless it converges to an interior maximum. The highest
        peak may be on the unit circle where the peak that the search found is not."""
        is_expensive = self._gap_share > 0 and self.base.period > 12
        for method in (SINGLE_START,) if is_expensive else (MULTISTART, SINGLE_START):
            fits = self._fit(structure, method)
            if (
                fits.figures[0, STATUS] == CONVERGED
                and np.isfinite(fits.roots).all()
                and self._has_admissible_roots(structure.order, fits)
            ):
                return fits
        return None

    def select_model(self) -> Selection:
        null_models = self._list_null_models()
        default = null_models[0]
        default_fits = self._fit(default, SINGLE_START)
        # No AICc exists for a series with no noise, or with too few values.
        if np.isfinite(_get_aicc(default_fits)) and default_fits.figures[0, STATUS] <= STOPPED:
            is_large = len(self.series.data) > 150 or self.base.period > 12
            is_approximate = is_large and self._gap_share < MAX_GAP_SHARE
            scores = self._search(null_models, CONDITIONAL if is_approximate else SCREENING)
            ranked = sorted((m for m in scores if scores[m] < np.inf), key=scores.__getitem__)
            for index, model in enumerate(ranked):
                if (fits := self._refit(model)) is not None:
                    # Conditional least squares gives only differences of AICc.
                    offset = _get_aicc(fits) - scores[model] if is_approximate else 0.0
                    ranking = {other: scores[other] + offset for other in ranked[index:]}
                    ranking |= {other: np.nan for other in scores if other not in ranking}
                    ranking[model] = _get_aicc(fits)
                    return Selection(model, fits, ranking, is_approximate)
        return Selection(default, default_fits, {default: _get_aicc(default_fits)}, False)


def _get_aicc(fits: Fits) -> float:
    (figures,), parameter_count = fits.figures, np.isfinite(fits.values).sum() + 1
    return float(compute_aicc(figures[LOGLIK], parameter_count, figures[USABLE]))
