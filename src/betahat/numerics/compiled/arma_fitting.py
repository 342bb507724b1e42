"""Exact maximum likelihood for regression with ARIMA noise.

A `problem` is the data (a row for each time, the response last), the shape, the differencing
weights if the filter is to apply them, the count of usable times, and room for the filter.
The shape has two more entries: the number of leading columns that are indicators of missing
values, which are integrated out (de Jong, 1991), and the fitting method.
"""

import numpy as np

from betahat.core.arrays import Floats, Ints
from betahat.numerics.arima import CONDITIONAL, MULTISTART, SINGLE_START
from betahat.numerics.compiled.arma import constrain, expand, state_side, step_up
from betahat.numerics.compiled.filtering import (
    filter_conditional,
    filter_lanes,
    lane_room,
    run_filter,
    stationary_start,
)
from betahat.numerics.compiled.jit import kernel
from betahat.numerics.compiled.loops import add_scaled, dot
from betahat.numerics.compiled.vectors import LANES

type Problem = tuple[Floats, Ints, Floats, int, Floats]
# Other starts are tried on this much of a long series.
_PROBE = 600
# The first partial autocorrelations, free, of the AR and MA parts at the other starts. A mixed
# model's likelihood has a ridge where the two cancel, and often a peak near each end of it.
_STARTS = ((0.0, 0.0), (1.8, 1.1), (-1.8, -1.1), (2.3, 1.5))


@kernel
def whiten(
    data: Floats, parameters: Floats, shape: Ints, delta: Floats, products: Floats, record: Floats
) -> tuple[float, Floats, Floats]:
    """Run the general filter from the start. The first values only begin the differencing."""
    side, lost = state_side(shape), len(delta)
    phi, theta = np.empty(side), np.empty(side)
    expand(parameters, shape, phi, theta)
    states, covariance = (
        np.zeros((data.shape[1], side + lost)),
        np.empty((side + lost, side + lost)),
    )
    products[:] = 0.0
    if not stationary_start(phi, theta, shape, covariance):
        return np.inf, states, covariance
    for c in range(len(states)):
        for i in range(lost):
            states[c, side + i] = data[lost - 1 - i, c]
    return (
        run_filter(data[lost:], phi, theta, delta, states, covariance, products, record),
        states,
        covariance,
    )


@kernel
def _objectives(problem: Problem, points: Floats, products: Floats, values: Floats) -> None:
    """Minus the log-likelihood for each usable time, with the variance and the regression solved
    for. Each matrix of products is left as the triangle of its elimination."""
    data, shape, delta, usable, room = problem
    for i in range(0, len(points) if len(room) else 0, LANES):
        if shape[6] == CONDITIONAL:
            values[i : i + LANES] = 0.0
            filter_conditional(data, points[i : i + LANES], shape, room, products[i:])
        else:
            filter_lanes(data, points[i : i + LANES], shape, room, products[i:], values[i:])
    for i in range(len(points)):
        own, last = products[i], data.shape[1] - 1
        if not len(room):
            values[i] = whiten(data, points[i], shape, delta, own, np.empty((0, 2)))[0]
        for j in range(last):
            values[i] += np.log(own[j, j]) if j < shape[5] else 0.0
            for a in range(j + 1, last + 1):
                for b in range(a, last + 1):
                    own[a, b] -= own[j, a] * own[j, b] / own[j, j]
        value = (np.log(own[last, last] / usable) + values[i] / usable) / 2
        values[i] = value if np.isfinite(value) else np.inf


@kernel
def _descend(problem: Problem, free: Floats, tolerance: float) -> tuple[float, bool]:
    """BFGS, in place. Differences are central where the lanes are free or the tolerance is
    tight."""
    size, count, shape = len(free), problem[0].shape[1], problem[1]
    central = 2 * size < LANES or tolerance < 1e-5
    width, points = 1e-5 if central else 1e-7, np.empty(((1 + central) * size + 1, size))
    products, values = np.empty((len(points), count, count)), np.empty(len(points))
    inverse, vectors = np.eye(size), np.zeros((5, size))
    gradient, step, trial, change, image = (
        vectors[0],
        vectors[1],
        vectors[2],
        vectors[3],
        vectors[4],
    )
    value, share, slope, used = np.inf, 0.0, 0.0, 0
    for _ in range(400):
        for j in range(size):
            trial[j] = free[j] + share * step[j]
        for i in range(len(points)):
            j, nudge = (i - 1) % size, 0.0 if i == 0 else width if i <= size else -width
            kept = trial[j]
            trial[j] += nudge
            constrain(trial, shape, points[i])
            trial[j] = kept
        _objectives(problem, points, products, values)
        if not (np.isfinite(values.sum()) and values[0] <= value + 1e-4 * share * slope):
            if not used or -share * slope < 1e-14:
                return value, used > 0 and -slope * problem[3] < 1e-2
            curved = -slope * share / (2 * (values[0] - value - share * slope))
            share *= min(max(curved, 0.1), 0.5) if np.isfinite(curved) else 0.2
            continue
        for j in range(size):
            own = (
                (values[1 + j] - values[1 + size + j]) / 2 if central else values[1 + j] - values[0]
            )
            change[j], gradient[j] = own / width - gradient[j], own / width
            step[j], free[j] = trial[j] - free[j], trial[j]
        bend, gain, value = dot(step, change), value - values[0], values[0]
        if used and bend > 0:
            for j in range(size):
                image[j] = dot(inverse[j], change)
            stretch = (1 + dot(change, image) / bend) / bend
            for j in range(size):
                add_scaled(inverse[j], stretch * step[j] - image[j] / bend, step)
                add_scaled(inverse[j], -step[j] / bend, image)
        elif used:
            inverse *= 3.0
        longest, used = 0.0, used + 1
        for j in range(size):
            step[j] = -dot(inverse[j], gradient)
            longest = max(longest, abs(step[j]))
        slope, share = dot(step, gradient), min(1.0, 0.7 / longest) if longest else 0.0
        if -slope * problem[3] < tolerance and (gain * problem[3] < 30 * tolerance or not longest):
            return value, True
    return value, False


@kernel
def _maximise(problem: Problem, guess: Floats) -> tuple[Floats, bool]:
    data, shape, delta, usable, room = problem
    free, size = guess.copy(), len(guess)
    if not size:
        return free, True
    short, thorough = problem, shape[6] == MULTISTART
    if len(room) and not shape[5] and len(data) > 3 * _PROBE + 10 * state_side(shape):
        short = data[: len(data) // 8 + _PROBE], shape, delta, len(data) // 8 + _PROBE, room
    least = _descend(short, free, 1e-3)[0]
    first, mixed = free.copy(), shape[0] > 0 and shape[1] > 0
    for k in range(len(_STARTS) if thorough and shape[1] + shape[3] else 0):
        other = np.zeros(size)
        if mixed:
            other[0], other[shape[0]] = _STARTS[k]
        elif k > 1:
            break
        elif k:
            other[shape[0] if shape[1] else size - shape[3]] = 1.3
        value = _descend(short, other, 1e-3)[0]
        if value < least - 1e-4 / usable:
            free, least = other, value
    # Second-order terms can also cancel, at any frequency.
    for k in range(5 if thorough and min(shape[0], shape[1]) > 1 and usable < 3 * _PROBE else 0):
        other = np.zeros(size)
        angle = np.cos((k + 0.5) * np.pi / 5)
        other[0], other[1] = np.arctanh(angle), -1.4
        other[shape[0]], other[shape[0] + 1] = np.arcsin(angle), -1.0
        value = _descend(short, other, 1e-3)[0]
        if value < least - 1e-4 / usable:
            free, least = other, value
    value, converged = _descend(problem, free, 1e-9 if shape[6] >= SINGLE_START else 1e-3)
    if thorough and len(short[0]) < len(data) and np.abs(first - free).max() > 0.3:
        other_value, other_converged = _descend(problem, first, 1e-9)
        if other_value < value:
            return first, other_converged
    return free, converged


@kernel
def _guess(series: Floats, shape: Ints) -> Floats:
    """The sample's partial autocorrelations (Durbin, 1960) for the AR part, and zero for the
    rest."""
    free, p = np.zeros(shape[:4].sum()), shape[0]
    gamma, phi = np.zeros(p + 1), np.zeros(p)
    for lag in range(min(p + 1, len(series))):
        gamma[lag] = dot(series[lag:], series[: len(series) - lag])
    variance = gamma[0]
    for k in range(p):
        partial = gamma[k + 1]
        for j in range(k):
            partial -= phi[j] * gamma[k - j]
        partial = min(max(partial / variance, -0.99), 0.99)
        step_up(phi, 0, k, partial)
        variance, free[k] = variance * (1 - partial * partial), np.arctanh(partial)
    return free


@kernel
def _solved(triangle: Floats, found: Floats) -> None:
    last = len(triangle) - 1
    for j in range(last - 1, -1, -1):
        found[j] = (
            triangle[j, last] - dot(triangle[j, j + 1 : last], found[j + 1 : last])
        ) / triangle[j, j]


@kernel
def fit_series(
    data: Floats,
    noise: Floats,
    shape: Ints,
    delta: Floats,
    usable: int,
    complete: bool,
) -> tuple[Floats, Floats, float, bool, Floats, Floats, Floats, Floats]:
    """The ARMA parameters; the regression's; the objective; whether it converged; the negative
    log-likelihood's gradient and Hessian; the regression's derivatives in the ARMA parameters; and
    the triangle at the maximum.

    `noise` is a rough idea of the ARMA noise, with no gaps.
    """
    count, size, thorough = data.shape[1], shape[:4].sum(), shape[6] >= SINGLE_START
    problem = data, shape, delta, usable, lane_room(shape, count) if complete else np.empty(0)
    free, converged = _maximise(problem, _guess(noise, shape))
    points = np.empty((1 + size * (size + 1) * thorough, size))
    constrain(free, shape, points[0])
    # The steps must stay inside the stationary region.
    width = 1e-4
    for j in range(size):
        if j < shape[0] or 0 <= j - shape[0] - shape[1] < shape[2]:
            width = min(width, 0.02 * (1 - abs(np.tanh(free[j]))))
    at = 1
    for a in range(size * thorough):
        for b in range(a + 1):
            for sign in (1.0, -1.0):
                for j in range(size):
                    points[at, j] = points[0, j] + sign * width * (j in (a, b))
                at += 1
    products, values = np.empty((len(points), count, count)), np.empty(len(points))
    _objectives(problem, points, products, values)
    slopes, other = np.empty(count - 1), np.empty(count - 1)
    hessian, derivatives = np.zeros((size, size)), np.zeros((size, count - 1))
    gradient = np.zeros(size)
    _solved(products[0], slopes)
    for a in range(size * thorough):
        gradient[a] = (values[1 + a * (a + 3)] - values[2 + a * (a + 3)]) / (2 * width) * usable
        for b in range(a, -1, -1):
            at = 1 + a * (a + 1) + 2 * b
            bend = (values[at] + values[at + 1] - 2 * values[0]) / width**2 * usable
            hessian[a, b] = hessian[b, a] = (
                bend if a == b else (bend - hessian[a, a] - hessian[b, b]) / 2
            )
        _solved(products[1 + a * (a + 3)], derivatives[a])
        _solved(products[2 + a * (a + 3)], other)
        for j in range(count - 1):
            derivatives[a, j] = (derivatives[a, j] - other[j]) / (2 * width)
    return points[0], slopes, values[0], converged, gradient, hessian, derivatives, products[0]
