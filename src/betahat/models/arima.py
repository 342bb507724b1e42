"""Regression with ARIMA noise, by exact Gaussian maximum likelihood."""

from collections.abc import Sequence
from dataclasses import astuple, replace
from itertools import pairwise
from typing import Any, Literal, cast

import numpy as np

from betahat.core import limits
from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError, counted, listing, require_count
from betahat.core.notes import Note
from betahat.data.clock import Clock
from betahat.data.columns import Batch
from betahat.data.inputs import as_source
from betahat.data.source import Source, retry_on_type_change
from betahat.design.design import Design
from betahat.design.rows import Rows
from betahat.design.screening import selected
from betahat.design.spec import Spec, formula_spec
from betahat.models.arima_order import MAX_GAP_SHARE, StepwiseSearch, choose_differencing
from betahat.models.arima_series import Series, Structure
from betahat.models.arima_time import infer_time_options
from betahat.models.arima_validity import assess_fits, compute_term_df
from betahat.models.likelihood import require_one_response
from betahat.models.registry import Impute, Model, fitting, on_rows, run
from betahat.numerics.arima import (
    EXACT,
    SHORT,
    STOPPED,
    Fits,
    Order,
    compute_aicc,
    fit_all,
    has_unobserved_season,
)
from betahat.results.arima import Arima, ArimaFit
from betahat.results.degeneracy import withhold_invalid_statistics
from betahat.results.estimates import Covariance, Estimates
from betahat.results.groups import Groups
from betahat.results.recipe import Recipe
from betahat.results.single import SingleFit

# The cost of a fit grows with the square of the period, so a longer one must be given.
_MAX_INFERRED_PERIOD = 96


@fitting()
def arima(
    formula: str,
    data: Any,
    *,
    order: Sequence[int] | Literal["auto"] = "auto",
    seasonal: Sequence[int] | int | None = None,
    time: str | None = None,
    irregular_time: bool = False,
    drift: bool | None = None,
    level: float = 0.95,
    impute: Impute = None,
    where: str | None = None,
    by: str | Sequence[str] | None = None,
) -> ArimaFit:
    """Fit a time series. `fit.forecast(h)` goes on from its end.

    Args:
        formula: The series and any regressors, such as "sales ~ 1" or "log(sales) ~ price".
        order: (p, d, q): the AR terms, the differences and the MA terms; or auto to choose them.
        seasonal: (P, D, Q, period); or, with an automatic order, the period alone to choose the
            rest. By default an automatic order takes the period from the dates; 1 is no season.
        time: A column of dates or numbers to order by; by default the only date column. Steps
            that it skips are missing values.
        irregular_time: Whether the dates only sort the rows, which are then consecutive steps.
            Without `time`, this is set if the date column is not evenly spaced.
        drift: Whether to add a straight-line trend, which is the mean of a series differenced
            once. By default an automatic order chooses, and a given order has none.
        by: One or more columns; each of their groups is a series of its own.
    """
    arguments = locals()
    if time is None and isinstance(formula, str):
        source = arguments["data"] = as_source(data)
        arguments |= retry_on_type_change(lambda: infer_time_options(formula, source, where, by))
    return cast(ArimaFit, run("arima", **arguments))


def _order(recipe: Recipe) -> tuple[Order, bool]:
    """As far as it is given, and whether the seasonal part is to be chosen."""
    order, seasonal = recipe["order"], recipe["seasonal"]
    if order != "auto" and not (isinstance(order, list) and len(order) == 3):
        raise BetahatError(f"order must be (p, d, q) or 'auto', not {order!r}.")
    if not isinstance(seasonal, list):
        seasonal = [1 if seasonal is None else seasonal]
    if len(seasonal) == 1 and require_count("The period", seasonal[0]) == 1:
        seasonal = [0, 0, 0, 1]
    if (chosen := len(seasonal) == 1 and order == "auto") or len(seasonal) == 4:
        seasonal = [0, 0, 0, *seasonal][-4:]
    else:
        raise BetahatError("seasonal must be (P, D, Q, period) or, with order='auto', the period.")
    plain = [
        require_count("Each part of order", n, 0, 50)
        for n in ([0] * 3 if order == "auto" else order)
    ]
    more = [require_count("Each part of seasonal", n, 0, 10) for n in seasonal[:3]]
    period = require_count("The period", seasonal[3], 1 + any(more), limits.ARIMA_STATE)
    found = Order(*[*plain, *more, period])
    if (
        size := found.side + found.d + found.seasonal_d * period + 3 * period * chosen
    ) > limits.ARIMA_STATE:
        raise BetahatError(
            f"The model reaches back {size:,} steps; the limit is {limits.ARIMA_STATE:,}. For a "
            "long "
            "season, use a regressor such as fourier(t, 3, period=365.25)."
        )
    return found, chosen


def _get_term_names(design: Design, structure: Structure) -> list[str]:
    own = [*structure.order.names, *structure.trend_names]
    regressor_names = design.coding.names[design.spec.intercept :]
    if not set(own).isdisjoint(regressor_names):
        raise BetahatError(f"A regressor has the name of one of {listing(own)}. Rename it.")
    return [*own, *regressor_names]


def _find_aliases(data: Floats, structure: Structure, values: Floats) -> list[dict[str, Any]]:
    """Return `Arima.aliases` for one series. `values` has a coefficient for each regressor in
    `data`, and each regressor with NaN is regressed on the others."""
    aliases, kept = [], np.flatnonzero(np.isfinite(values))
    # `Arima` always has a mean and a drift, which the data may have no columns for.
    indices = np.flatnonzero([structure.mean, structure.drift, *[True] * len(values)])
    for column in np.flatnonzero(np.isnan(values)):
        own = np.ascontiguousarray(data[:, [*kept, column]])
        fits = fit_all(own, np.array([0, len(own)]), structure.order.differencing)
        weights = np.zeros(len(values) + 2 - len(structure.trend_names))
        weights[indices[kept]], weights[indices[column]] = -np.nan_to_num(fits.values[0]), 1
        magnitude = np.nanmax(np.abs(own[:, -1]))
        tolerance = 1e-9 * 2.0 ** np.frexp(magnitude)[1] if magnitude else 0.0
        aliases.append({"weights": weights, "state": fits.ends[0, 0], "tolerance": tolerance})
    return aliases


def _find_failures(series: Series, order: Order, fits: Fits) -> dict[int, str]:
    failures, (status, usable, loglik, _) = dict[int, str](), fits.figures.T
    has_noise, sizes = status < EXACT, np.abs(fits.roots).max(axis=2, initial=0)
    is_out_of_range = np.isinf(fits.values) | np.isinf(sizes)
    is_out_of_range |= has_noise[:, None] & np.isfinite(fits.values) & (sizes < 1e-300)
    for i in np.flatnonzero(is_out_of_range.any(axis=1)).tolist():
        failures[i] = (
            "A coefficient is outside float64's range. Rescale the response or regressors."
        )
    for i in np.flatnonzero(has_noise & ~np.isfinite(loglik)).tolist():
        failures[i] = f"The likelihood of ARIMA{order} is not finite. Try a smaller order."
    has_gaps = usable + len(order.delta) < np.diff(series.bounds)
    for i in np.flatnonzero(has_gaps).tolist() if order.seasonal_d else ():
        response = series.data[series.bounds[i] : series.bounds[i + 1], -1]
        if has_unobserved_season(response, order.period):
            failures[i] = (
                f"One of the {order.period} seasons has no observed value, so a seasonal "
                "difference is undefined. Set D to 0 in seasonal=."
            )
    for i in np.flatnonzero(status == SHORT).tolist():
        failures[i] = (
            f"The series is too short for ARIMA{order}: it has "
            f"{counted(max(int(usable[i]), 0), 'usable value')} after differencing, and needs "
            f"{fits.values.shape[1] + 2}. Use fewer terms or a longer series."
        )
    return failures | series.failures


def _compute_stats(series: Series, structure: Structure, fits: Fits) -> list[dict[str, Any]]:
    (status, usable, loglik, sigma), order = fits.figures.T, structure.order
    parameter_counts = np.isfinite(fits.values).sum(axis=1) + 1
    is_representable = (sigma == 0) | ((sigma > 1e-150) & (sigma < 1e150))
    stats = {
        "nobs": usable.astype(int),
        "dropped": np.diff(series.bounds) - len(order.delta) - usable.astype(int),
        "sigma2": np.where(is_representable, sigma, np.nan) ** 2,
        "sigma": sigma,
        "loglik": loglik,
        "aic": 2 * parameter_counts - 2 * loglik,
        "aicc": compute_aicc(loglik, parameter_counts, usable),
        "bic": np.log(usable) * parameter_counts - 2 * loglik,
        "converged": status != STOPPED,
    }
    if structure.trend_names:
        values = np.nan_to_num(fits.values)
        ar_sums, seasonal_ar_sums = (values[:, order.slices[k]].sum(axis=1) for k in (0, 2))
        centres = values[:, len(order.names)]
        if not structure.mean:
            centres = centres * order.period**order.seasonal_d * bool(len(order.delta))
        stats["constant"] = centres * (1 - ar_sums) * (1 - seasonal_ar_sums)
    stats["order"] = np.full(len(status), str(order))
    return [
        dict(zip(stats, row, strict=True))
        for row in zip(*(own.tolist() for own in stats.values()), strict=True)
    ]


def _build_results(
    recipe: Recipe, design: Design, series: Series, structure: Structure, fits: Fits
) -> tuple[dict[int, SingleFit], dict[int, str]]:
    """Return the fit of each series that has one, and the error message of each of the others."""
    order, names = structure.order, _get_term_names(design, structure)
    failures, stats = _find_failures(series, order, fits), _compute_stats(series, structure, fits)
    notes, has_error = assess_fits(series, structure, names, fits, recipe["order"] == "auto")
    size, known = len(order.names), np.nan_to_num(fits.values)
    means, drifts = (
        known[:, index] if used else np.zeros(len(known))
        for index, used in ((size, structure.mean), (size + structure.mean, structure.drift))
    )
    is_aliased, has_all_errors = np.isnan(fits.values[:, size:]).any(axis=1), has_error.all(axis=1)
    data = series.with_trend(structure.mean, structure.drift) if is_aliased.any() else series.data
    results, title, plain = dict[int, SingleFit](), f"ARIMA{order}", list(astuple(order))
    term_df = compute_term_df(structure, fits)
    all_terms, unit_scale = np.arange(len(names)), (np.ones(1), np.eye(1))
    for i, (start, stop) in enumerate(pairwise(series.bounds.tolist())):
        if i in failures:
            continue
        own_notes, values, root, covered = notes[i], fits.values[i], fits.roots[i], all_terms
        if gap_count := stats[i]["dropped"]:
            message = (
                f"The series has {counted(gap_count, 'missing value')}, which the likelihood "
                "allows for."
            )
            own_notes.insert(0, Note("missing", message))
        clock, row_clock = series.clocks[i], None
        if recipe["irregular_time"]:
            clock, row_clock = None, clock
            message = (
                f"{recipe['time']!r} is not evenly spaced, so the rows are sorted by it and taken "
                "as consecutive steps."
            )
            own_notes.insert(0, Note("irregular_time", message))
        if not has_all_errors[i]:
            root, covered = root[has_error[i]], all_terms[has_error[i]]
        predictor = Arima(
            plain,
            known[i, :size],
            means[i],
            drifts[i],
            known[i, size + len(structure.trend_names) :],
            stats[i]["sigma2"],
            stop - start,
            fits.ends[i],
            clock,
            stats[i]["sigma"],
            _find_aliases(data[start:stop], structure, values[size:]) if is_aliased[i] else [],
            row_clock,
        )
        covariance = Covariance(root, covered, *unit_scale)
        estimates = Estimates(
            names, values[None], covariance, level=recipe["level"], term_df=term_df[i]
        )
        estimates, own_notes = withhold_invalid_statistics(estimates, [stats[i]], own_notes)
        results[i] = ArimaFit(
            title, recipe, design, tuple(own_notes), None, [], predictor, estimates, [stats[i]]
        )
    return results, failures


def _fit_given_order(
    recipe: Recipe, design: Design, series: Series
) -> tuple[dict[int, SingleFit], dict[int, str]]:
    order, count = _order(recipe)[0], len(series.bounds) - 1
    structure = Structure(
        order, design.spec.intercept and not len(order.delta), bool(recipe["drift"])
    )
    side = order.side + len(order.delta)
    limits.require_memory(
        8.0 * count * side**2, f"Keeping {count:,} series' states", "Fit fewer at once."
    )
    fits = fit_all(series.with_trend(structure.mean, structure.drift), series.bounds, order)
    return _build_results(recipe, design, series, structure, fits)


def _infer_period(series: Series) -> int:
    period = 1 if series.clocks[0] is None else Clock(**series.clocks[0]).period
    is_too_sparse = period > 12 and np.isnan(series.data[:, -1]).mean() >= MAX_GAP_SHARE
    return 1 if period > _MAX_INFERRED_PERIOD or is_too_sparse else period


def _fit_automatic_order(
    recipe: Recipe, design: Design, series: Series
) -> tuple[dict[int, SingleFit], dict[int, str]]:
    (base, is_seasonal), drift, notes = _order(recipe), recipe["drift"], []
    if recipe["seasonal"] is None and (period := _infer_period(series)) > 1:
        base, is_seasonal = replace(base, period=period), True
    if is_seasonal and np.isfinite(series.data[:, -1]).sum() <= 2 * base.period:
        message = (
            f"No season of period {base.period} was fitted, since that needs more than "
            f"{2 * base.period} values."
        )
        notes.append(Note("season_not_fitted", message, warning=recipe["seasonal"] is not None))
        base, is_seasonal = replace(base, period=1), False
    if drift is None and "drift" in design.coding.names:
        drift = False
    base = choose_differencing(series.data, base, is_seasonal, bool(drift))
    selection = StepwiseSearch(
        series, base, is_seasonal, design.spec.intercept, drift
    ).select_model()
    results, failures = _build_results(recipe, design, series, selection.structure, selection.fits)
    ranking = {
        "order": [str(structure.order) for structure in selection.ranking],
        "constant": [" and ".join(own.trend_names) or "none" for own in selection.ranking],
        "aicc": list(selection.ranking.values()),
    }
    message = (
        f"Tests chose the differencing{f', with period {base.period}' * is_seasonal}, and "
        f"{'an approximate ' * selection.is_approximate}AICc chose among "
        f"{counted(len(selection.ranking), 'model')}. Standard errors ignore this selection."
    )
    if len(selection.ranking) == 1:
        message = "Tests chose the differencing. No AR or MA term could be selected."
    notes.insert(0, Note("auto", message))
    return {
        i: replace(fit, notes=(*notes, *fit.notes), tables={"ranking": ranking})
        for i, fit in results.items()
    }, failures


def _loaded(rows: Rows) -> Batch:
    require_one_response(rows, "arima")
    if rows.design.layout.predictors > limits.ARIMA_REGRESSORS:
        raise BetahatError(
            f"arima takes at most {limits.ARIMA_REGRESSORS} regressors. Most come from "
            f"{rows.design.coding.widest}."
        )
    spec = rows.design.spec
    return rows.source.gather(lambda batch: selected(spec, batch), "arima")


def fit_rows(recipe: Recipe, rows: Rows) -> SingleFit:
    batch, design = _loaded(rows), rows.design
    notes = [note for note in rows.notes() if note.kind != "missing"]
    series = Series.of(recipe, design, batch, np.zeros(batch.size, np.int8), 1)
    if series.failures:
        raise BetahatError(series.failures[0])
    fit_series = _fit_automatic_order if recipe["order"] == "auto" else _fit_given_order
    results, failures = fit_series(recipe, design, series)
    if failures:
        raise BetahatError(failures[0])
    fit = results[0]
    return replace(fit, notes=(*notes, *fit.notes), fingerprint=rows.tally.fingerprint)


def _together(
    recipe: Recipe, rows: Rows, groups: Groups
) -> tuple[dict[int, SingleFit], dict[int, str]] | None:
    """Every series in one call, where they have one order and a design that learns nothing."""
    if recipe["order"] == "auto" or rows.design.states or rows.design.factors:
        return None
    batch = _loaded(rows)
    if (members := groups.of_rows(batch)).min() < 0:
        batch, members = batch.take(np.flatnonzero(members >= 0)), members[members >= 0]
    design, own = rows.design.ungrouped, replace(recipe, options=recipe.options | {"by": None})
    return _fit_given_order(own, design, Series.of(own, design, batch, members, len(groups)))


def _title(recipe: Recipe) -> str:
    return "ARIMA" + ("" if recipe["order"] == "auto" else str(_order(recipe)[0]))


def _specify(recipe: Recipe, source: Source) -> Spec:
    order, drift = _order(recipe)[0], recipe["drift"]
    if not isinstance(drift, bool | None):
        raise BetahatError(f"drift must be True, False or None, got {drift!r}.")
    if recipe["irregular_time"] and recipe["time"] is None:
        raise BetahatError("irregular_time=True needs a date column. Name it in time=.")
    if drift and order.d + order.seasonal_d > 1:
        raise BetahatError("Differencing twice removes a drift. Leave drift= out.")
    spec = formula_spec(recipe.formula, recipe.options, source)
    if spec.offsets:
        raise BetahatError("arima cannot use an offset. Subtract it, as in 'I(y - z) ~ 1'.")
    return spec


MODEL = Model(_specify, on_rows(fit_rows), _title, together=_together, threaded=True)
