"""Where an ARIMA fit's Wald standard errors do not hold, and the notes that say so."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from betahat.core.arrays import Array, Floats, Mask
from betahat.core.errors import listing
from betahat.core.notes import Note
from betahat.models.arima_series import Series, Structure
from betahat.numerics.arima import EXACT, LOGLIK, SCREENING, STATUS, STOPPED, USABLE, Fits, fit_all

# A root at a distance c/n from the unit circle is local to unity for small c, and its estimate is
# then far from normal (Phillips, 1987).
_MIN_LOCAL_DISTANCE = 4
_BOUNDARY_MODULUS = 0.999
# An AR and an MA factor whose removal would raise the deviance by less than this may both be
# spurious. Their common root is then not identified (Andrews and Ploberger, 1996).
_MIN_FACTOR_DEVIANCE = 12
_MIN_VALUES_PER_PARAMETER = 5
_MIN_EFFECTIVE_LENGTH = 10
# Wald tests are verified by refitting if the series is this short, or a factor's deviance this low.
_MAX_REFIT_LENGTH = 150
_MAX_REFIT_DEVIANCE = 80


def _has_root_near_circle(roots: Array, row_counts: Floats, min_modulus: float) -> Mask:
    moduli = np.abs(roots).max(axis=1, initial=0)
    return (moduli > min_modulus) & ((1 - moduli) * row_counts < _MIN_LOCAL_DISTANCE)


def _estimate_factor_deviance(ar_roots: Array, ma_roots: Array, row_counts: Floats) -> Floats:
    """Return, to first order, the least rise in deviance from removing an AR and an MA factor."""
    ar, ma = ar_roots[:, :, None], ma_roots[:, None, :]
    distances = np.abs(ar - ma) ** 2 / (np.abs(1 - ar * ma.conj()) + 1e-16)
    return np.maximum(row_counts, 1) * distances.min(axis=(1, 2), initial=np.inf)


def _has_inflated_wald_test(series: Series, structure: Structure, fits: Fits, skip: Mask) -> Mask:
    """Return a mask of the series, other than `skip`, in which an AR or MA term is highly
    significant by its Wald test but not by the likelihood ratio against a smaller order."""
    order, is_inflated = structure.order, np.zeros(len(skip), bool)
    if not order.q or skip.all():
        return is_inflated
    size = order.p + order.q
    statistics = fits.values[:, :size] ** 2 / (fits.roots[:, :size] ** 2).sum(axis=2)
    tests = [(replace(order, q=order.q - 1), statistics[:, -1])]
    if order.p:
        tests.append((replace(order, p=order.p - 1), statistics[:, order.p - 1]))
        # A spurious common factor can inflate any of the terms.
        tests.append((replace(order, p=order.p - 1, q=order.q - 1), statistics.max(axis=1)))
    for reduced_order, wald in tests:
        if (is_significant := (wald > _MIN_FACTOR_DEVIANCE) & ~skip).any():
            data = series.with_trend(structure.mean, structure.drift)
            reduced = fit_all(data, series.bounds, reduced_order, SCREENING)
            deviances = 2 * (fits.figures[:, LOGLIK] - reduced.figures[:, LOGLIK])
            is_inflated |= is_significant & (deviances < np.minimum(wald / 2, _MIN_FACTOR_DEVIANCE))
    return is_inflated


def compute_term_df(structure: Structure, fits: Fits) -> Floats:
    """Return each term's degrees of freedom, with a row for each series.

    The error of a mean or drift is proportional to the long-run standard deviation, whose own
    uncertainty gives Satterthwaite's (1946) degrees of freedom.
    """
    order, values = structure.order, np.nan_to_num(fits.values)
    size, residual_df = len(order.names), np.maximum(fits.figures[:, USABLE] - values.shape[1], 1)
    gradients = np.zeros((len(values), size))
    for own, sign in zip(order.slices, (-1, 1, -1, 1), strict=True):
        gradients[:, own] = 1 / (1 + sign * values[:, own].sum(axis=1, keepdims=True))
    log_variances = (np.einsum("si,sij->sj", gradients, fits.roots[:, :size]) ** 2).sum(axis=1)
    trend_df = np.fmax(1 / (1 / residual_df + 2 * log_variances), 1)
    result = np.repeat(residual_df[:, None], values.shape[1], axis=1)
    result[:, size : size + len(structure.trend_names)] = trend_df[:, None]
    return result


def assess_fits(
    series: Series, structure: Structure, names: list[str], fits: Fits, is_selected: bool
) -> tuple[dict[int, list[Note]], Mask]:
    """Return each series' notes, and a mask of the terms that have a standard error, with a row for
    each series. `is_selected` says that a search chose the order."""
    order, notes = structure.order, defaultdict[int, list[Note]](list)
    status, row_counts = fits.figures[:, STATUS], fits.figures[:, USABLE]
    has_noise, has_error = status < EXACT, np.ones(fits.values.shape, bool)

    def add_note(mask: Mask, kind: str, message: str, warning: bool = True) -> None:
        for index in np.flatnonzero(mask).tolist():
            notes[index].append(Note(kind, message, warning))

    add_note(
        status == EXACT,
        "exact_fit",
        "The series is constant after any differencing and regressors, so its variance is 0: there "
        "are no tests, and forecast intervals have zero width.",
    )
    add_note(status == STOPPED, "not_converged", "The fit did not converge. Try a smaller order.")
    size, roots = len(order.names), order.compute_inverse_roots(np.nan_to_num(fits.values))
    lag_counts = [row_counts] * 2 + [row_counts / order.period] * 2
    on_boundary = [
        _has_root_near_circle(own, counts, _BOUNDARY_MODULUS)
        for own, counts in zip(roots, lag_counts, strict=True)
    ]
    for k in (0, 2):
        # A root on the boundary also distorts the polynomial that could cancel it.
        mask = on_boundary[k] | on_boundary[k + 1]
        has_error[mask, order.slices[k].start : order.slices[k + 1].stop] = False
        has_error[mask, size : size + structure.mean + structure.drift] = False
    # In a short series, an MA root is often estimated there by chance, which flatters a regressor.
    has_error[(on_boundary[1] | on_boundary[3]) & (row_counts <= _MAX_REFIT_LENGTH), size:] = False
    ar_on_boundary = on_boundary[0] | on_boundary[2]
    consequence = "so the terms that it distorts have no standard errors"
    add_note(
        ar_on_boundary,
        "unit_root",
        f"An AR root is on the unit circle, {consequence}. The series may be non-stationary: try "
        "differencing it.",
    )
    near_ar, near_seasonal_ar = (
        _has_root_near_circle(roots[k], lag_counts[k], 0.9) for k in (0, 2)
    )
    add_note(
        (near_ar | near_seasonal_ar) & ~ar_on_boundary,
        "unit_root",
        "An AR root is close to 1, so the series may be non-stationary. Try differencing it.",
    )
    add_note(
        on_boundary[1] | on_boundary[3],
        "not_invertible",
        f"An MA root is on the unit circle, {consequence}. The series may be over-differenced.",
        warning=False,
    )
    for k, part in ((0, "AR and MA"), (2, "seasonal AR and MA")):
        deviances = _estimate_factor_deviance(roots[k], roots[k + 1], row_counts)
        mask = has_noise & (deviances < _MIN_FACTOR_DEVIANCE)
        if not k:
            skip = (mask & is_selected) | ~has_noise | on_boundary[0] | on_boundary[1]
            skip |= (row_counts > _MAX_REFIT_LENGTH) & (deviances > _MAX_REFIT_DEVIANCE)
            is_inflated = _has_inflated_wald_test(series, structure, fits, skip)
            has_error[is_inflated, : order.p + order.q] = False
            mask |= is_inflated
        message = f"The {part} terms are weakly identified, as when their roots nearly cancel, so "
        if is_selected:
            # The search favours such terms by chance. They are harmless in a forecast.
            has_error[mask, order.slices[k].start : order.slices[k + 1].stop] = False
            add_note(mask, "weakly_identified", message + "they have no standard errors.", False)
        else:
            message += (
                "their standard errors are withheld or may be far too small. Try a smaller order."
            )
            add_note(mask, "weakly_identified", message)
    if structure.trend_names:
        # The number of independent values that would estimate a mean as well as an AR(1) does.
        persistence = np.where(roots[0].imag == 0, roots[0].real, 0).max(axis=1, initial=0)
        effective_lengths = row_counts * (1 - persistence) / (1 + persistence)
        add_note(
            (persistence > 0) & (effective_lengths < _MIN_EFFECTIVE_LENGTH) & ~near_ar,
            "persistent_series",
            f"Autocorrelation leaves fewer than {_MIN_EFFECTIVE_LENGTH} effective values, so the "
            f"interval for {' and '.join(structure.trend_names)} may be too narrow.",
            warning=False,
        )
    add_note(
        np.isnan(fits.roots).any(axis=(1, 2)),
        "flat_likelihood",
        "The likelihood is flat here, as when AR and MA terms cancel, so there are no standard "
        "errors. Try a smaller order.",
    )
    add_note(
        has_noise & (row_counts < _MIN_VALUES_PER_PARAMETER * (len(names) + 1)),
        "short_series",
        f"The series has fewer than {_MIN_VALUES_PER_PARAMETER} values for each parameter, so "
        "standard errors and intervals may be too small.",
    )
    is_aliased = np.isnan(fits.values[:, size:])
    for index in np.flatnonzero(is_aliased.any(axis=1)).tolist():
        aliased_names = [names[size + j] for j in np.flatnonzero(is_aliased[index])]
        message = (
            f"No estimate for {listing(aliased_names)}: after any differencing, it is zero or "
            "collinear with other terms."
        )
        notes[index].append(Note("aliased", message, warning=True))
    return notes, has_error
