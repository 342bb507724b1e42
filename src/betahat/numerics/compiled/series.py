"""From many series, each with its regressors, to their ARIMA estimates."""

import numpy as np

from betahat.core.arrays import Floats, Ints, Mask
from betahat.numerics.arima import (
    CONDITIONAL,
    CONVERGED,
    EXACT,
    LOGLIK,
    SHORT,
    SIGMA,
    STATUS,
    STOPPED,
    USABLE,
)
from betahat.numerics.compiled.arma import state_side
from betahat.numerics.compiled.arma_fitting import fit_series, whiten
from betahat.numerics.compiled.jit import kernel
from betahat.numerics.compiled.loops import add_scaled, dot

# A Newton step from a converged fit gains less than half of this in log-likelihood.
_MAX_NEWTON_DECREMENT = 0.05


@kernel
def _differenced(columns: Floats, delta: Floats) -> Floats:
    found = columns[:, len(delta) :].copy()
    for c in range(len(columns)):
        for i in range(len(delta)):
            if delta[i]:
                add_scaled(found[c], -delta[i], columns[c, len(delta) - 1 - i :])
    return found


@kernel
def _bridged(data: Floats, unknown: Ints) -> Floats:
    """A row for each column, with straight lines across the gaps. In front is an indicator for each
    of the times `unknown`."""
    count = data.shape[1]
    columns = np.zeros((len(unknown) + count, len(data)))
    for k in range(len(unknown)):
        columns[k, unknown[k]] = 1.0
    last = -1
    for t in range(len(data) + 1):
        if t == len(data) or not np.isnan(data[t, -1]):
            a, b = last if last >= 0 else t, t if t < len(data) else last
            for s in range(last + 1, min(t + 1, len(data))):
                share = (s - a) / (b - a) if b > a and s < b else 1.0
                for c in range(count):
                    columns[len(unknown) + c, s] = data[b, c] + (1 - share) * (
                        data[a, c] - data[b, c]
                    )
            last = t
    return columns


@kernel
def _orthonormalise(columns: Floats, sizes: Floats) -> tuple[Floats, Ints]:
    """Gram-Schmidt in place, so that units and offsets cannot matter. Returns each new column's
    coefficients on the old, and those that are more than the rounding of their `sizes`."""
    count = len(columns)
    mixes, lengths = np.eye(count), np.zeros(count)
    for c in range(count):
        if sizes[c]:
            columns[c] /= sizes[c]
            mixes[c] /= sizes[c]
        for _ in range(2):
            for b in range(c):
                share = dot(columns[b], columns[c]) if lengths[b] else 0.0
                add_scaled(columns[c], -share, columns[b])
                add_scaled(mixes[c], -share, mixes[b])
        length = np.sqrt(dot(columns[c], columns[c]) / columns.shape[1])
        if length > 1e-14 * dot(np.abs(mixes[c]), sizes):
            lengths[c] = length * np.sqrt(columns.shape[1])
            columns[c] /= lengths[c]
            mixes[c] /= lengths[c]
    return mixes, np.flatnonzero(lengths)


@kernel
def _inverse_root(matrix: Floats) -> Floats:
    """R with R R' the inverse, by Cholesky's method; NaN if that does not exist."""
    root = np.eye(len(matrix))
    for j in range(len(matrix)):
        for i in range(j):
            add_scaled(root[j], -dot(root[i], matrix[j]), root[i])
        pivot = 0.0
        for i in range(j + 1):
            pivot += root[j, i] * dot(matrix[i], root[j])
        root[j] *= 1 / np.sqrt(pivot) if pivot > 0 else np.nan
    return root.T.copy()


@kernel
def _select_indicator_times(gaps: Mask, shape: Ints, lost: int) -> Ints:
    """Return the gaps that get an indicator column, which costs far less than the general filter
    unless there are many. A gap among the first `lost` values always needs one."""
    times = np.flatnonzero(gaps)
    is_cheaper = len(times) <= max(2 * (state_side(shape) + lost), 40)
    return times if is_cheaper and len(times) * len(gaps) < 10_000_000 else times[times < lost]


@kernel
def _store_end_state(
    levels: Floats,
    gaps: Mask,
    coefficients: Floats,
    parameters: Floats,
    shape: Ints,
    delta: Floats,
    end: Floats,
) -> None:
    noise = levels[-1].copy()
    for c in range(len(coefficients)):
        add_scaled(noise, -coefficients[c], levels[c])
    for t in range(len(delta), len(noise)):
        noise[t] = np.nan if gaps[t] else noise[t]
    _, states, covariance = whiten(
        noise.reshape(-1, 1), parameters, shape, delta, np.empty((1, 1)), np.empty((0, 2))
    )
    for j in range(len(covariance)):
        end[0, j] = states[0, j]
        for i in range(len(covariance)):
            end[1 + i, j] = covariance[i, j]


@kernel
def fit_one(
    data: Floats,
    shape: Ints,
    delta: Floats,
    method: int,
    figures: Floats,
    values: Floats,
    root: Floats,
    end: Floats,
) -> None:
    """`values` are the ARMA parameters and then the regression's, and `root` times its transpose is
    their covariance. `end` gets the last state and then its covariance, if it has room."""
    lost, size, regressors = len(delta), shape[:4].sum(), data.shape[1] - 1
    data = data[np.argmin(np.isnan(data[:, -1])) :] if len(data) else data
    gaps = np.isnan(data[:, -1])
    usable = len(data) - lost - gaps.sum()
    figures[STATUS], figures[USABLE] = SHORT, usable
    if usable < size + regressors + 2:
        return
    times = _select_indicator_times(gaps, shape, lost)
    complete = method == CONDITIONAL or len(times) == gaps.sum()
    levels = _bridged(data, times[:0] if method == CONDITIONAL else times)
    columns, unknown = _differenced(levels, delta), len(levels) - 1 - regressors
    # The conditional method omits each difference that involves a gap.
    omitted = times[:0]
    if method == CONDITIONAL and gaps.any():
        omitted = np.flatnonzero(_differenced((gaps * 1.0).reshape(1, -1), -np.abs(delta))[0])
    for t in omitted:
        columns[:, t] = 0.0
    sizes = np.array([np.abs(own).max() for own in levels])
    mixes, kept = _orthonormalise(columns, sizes)
    unit, last = 1 / mixes[-1, -1], len(kept) - 1
    coefficients = -mixes[-1, :-1] * unit
    values[:], root[:] = np.nan, 0.0
    if not len(kept) or kept[-1] != len(levels) - 1:
        figures[STATUS], figures[LOGLIK], figures[SIGMA] = EXACT, np.nan, 0.0
        for k in kept[kept >= unknown]:
            values[size + k - unknown] = coefficients[k]
        if len(end):
            _store_end_state(levels, gaps, coefficients, np.zeros(size), shape, delta, end)
        return
    working = np.zeros((columns.shape[1] if complete else len(data), len(kept)))
    for k in range(len(kept)):
        for t in range(len(working)):
            if complete:
                working[t, k] = columns[kept[k], t]
            else:
                for c in range(kept[k] + 1):
                    working[t, k] += mixes[kept[k], c] * levels[c, t]
                working[t, k] = np.nan if gaps[t] and t >= lost else working[t, k]
    for t in omitted:
        working[t, last] = np.nan
    extended_shape = np.append(np.append(shape, (kept < unknown).sum()), method)
    parameters, slopes, value, converged, gradient, hessian, derivatives, triangle = fit_series(
        working, columns[-1], extended_shape, delta, usable, complete
    )
    variance = triangle[last, last] / usable
    # Unlike sigma, its square can overflow or underflow in the response's units.
    figures[STATUS], figures[SIGMA] = CONVERGED if converged else STOPPED, np.sqrt(variance) * unit
    figures[LOGLIK] = -usable * (value + np.log(unit) + (1 + np.log(2 * np.pi)) / 2)
    for k in kept:
        figures[LOGLIK] += np.log(mixes[k, k]) if k < unknown else 0.0
    for k in range(last):
        add_scaled(coefficients, slopes[k] * unit, mixes[kept[k], :-1])
    for j in range(size):
        values[j] = parameters[j]
    for k in range(last):
        if kept[k] >= unknown:
            values[size + kept[k] - unknown] = coefficients[kept[k]]
    if not len(end):
        return
    # The regression's error is its own, at these ARMA parameters, and what theirs passes on.
    own, working_root = _inverse_root(hessian), np.zeros((last, root.shape[1]))
    # BFGS stops on its own approximation to the Hessian, in transformed parameters.
    scaled_gradient = np.zeros(size)
    for a in range(size):
        add_scaled(scaled_gradient, gradient[a], own[a])
    if dot(scaled_gradient, scaled_gradient) > _MAX_NEWTON_DECREMENT:
        figures[STATUS] = STOPPED
    for a in range(size):
        for b in range(size):
            root[a, b] = own[a, b]
            for k in range(last):
                working_root[k, b] += derivatives[a, k] * own[a, b]
    extra = np.zeros((last, last))
    for k in range(last - 1, -1, -1):
        extra[k, k] = np.sqrt(variance / triangle[k, k])
        for j in range(k + 1, last):
            add_scaled(extra[k], -triangle[k, j] / triangle[k, k], extra[j])
        for j in range(last):
            if kept[j] >= unknown:
                working_root[k, size + kept[j] - unknown] = extra[k, j]
        for c in range(regressors):
            add_scaled(root[size + c], unit * mixes[kept[k], unknown + c], working_root[k])
    _store_end_state(levels, gaps, coefficients, parameters, shape, delta, end)


@kernel
def fit_many(
    data: Floats,
    bounds: Ints,
    shape: Ints,
    delta: Floats,
    method: int,
    figures: Floats,
    values: Floats,
    roots: Floats,
    ends: Floats,
) -> None:
    for i in range(len(bounds) - 1):
        fit_one(
            data[bounds[i] : bounds[i + 1]],
            shape,
            delta,
            method,
            figures[i],
            values[i],
            roots[i],
            ends[i],
        )
