"""Kalman filters for ARMA noise. Each whitens several columns at once, and adds up the products of
their innovations, so that regression coefficients can be solved for exactly (Harvey and Phillips,
1979). Time is linear in the length, and memory does not depend on it."""

import numpy as np

from betahat.core.arrays import Floats, Ints
from betahat.numerics.compiled.arma import expand, first_covariances, state_side
from betahat.numerics.compiled.jit import kernel
from betahat.numerics.compiled.vectors import (
    LANES,
    divide,
    fma,
    load,
    multiply,
    splat,
    store,
    subtract,
)


@kernel
def stationary_start(phi: Floats, theta: Floats, shape: Ints, covariance: Floats) -> bool:
    side = len(phi)
    first = np.zeros(side + 1)
    covariance[:] = 0.0
    if not first_covariances(phi, theta, shape, np.empty((4, 2 * side + 1)), first):
        return False
    for i in range(side - 1, -1, -1):
        for j in range(side - 1, i - 1, -1):
            later = covariance[i + 1, j + 1] if j + 1 < side else 0.0
            later += phi[i] * (phi[j] * first[0] + first[j + 1]) + phi[j] * first[i + 1]
            covariance[i, j] = covariance[j, i] = later + theta[i] * theta[j]
    return True


@kernel
def _observe(vector: Floats, side: int, delta: Floats) -> float:
    total = vector[0]
    for i in range(len(delta)):
        total += delta[i] * vector[side + i]
    return total


@kernel
def _advance(vector: Floats, phi: Floats, delta: Floats) -> None:
    side, first = len(phi), vector[0]
    if len(delta):
        level = _observe(vector, side, delta)
        for i in range(len(vector) - 1, side, -1):
            vector[i] = vector[i - 1]
        vector[side] = level
    for i in range(side - 1):
        vector[i] = phi[i] * first + vector[i + 1]
    vector[side - 1] = phi[side - 1] * first


@kernel
def run_filter(
    data: Floats,
    phi: Floats,
    theta: Floats,
    delta: Floats,
    states: Floats,
    covariance: Floats,
    products: Floats,
    record: Floats,
) -> float:
    """The general filter, for gaps and for forecasts. Returns the sum of the log variances.

    `data` has a row for each time, and a gap is NaN in its last column. After the ARMA's state come
    the latest values, which `delta` weights to undo the differencing. If `record` has room, it gets
    the last column's prediction and its variance at each time.
    """
    count, size, side = len(states), len(covariance), len(phi)
    gain, earlier, errors = np.zeros(size), np.zeros(size), np.empty(count)
    total, variance, logarithm, calm = 0.0, 1.0, 0.0, 0
    for t in range(len(data)):
        seen = not np.isnan(data[t, count - 1])
        calm = calm if seen else 0
        # Once the covariance has stopped changing, only the states need updating.
        steady = calm > size + 2
        if not steady:
            moved = 0.0
            for i in range(size):
                earlier[i], gain[i] = gain[i], _observe(covariance[i], side, delta)
                moved += abs(gain[i] - earlier[i])
            variance = max(_observe(gain, side, delta), 1.0)
            logarithm, calm = np.log(variance), calm + 1 if seen and moved < 1e-14 else 0
        if len(record):
            record[t, 0], record[t, 1] = _observe(states[count - 1], side, delta), variance
        for c in range(count):
            if seen:
                errors[c] = data[t, c] - _observe(states[c], side, delta)
                scaled = errors[c] / variance
                for i in range(size):
                    states[c, i] += gain[i] * scaled
                for b in range(c + 1):
                    products[b, c] += errors[b] * scaled
            _advance(states[c], phi, delta)
        total += logarithm * seen
        if steady:
            continue
        for i in range(size):
            for j in range(size if seen else 0):
                covariance[i, j] -= gain[i] * gain[j] / variance
            _advance(covariance[i], phi, delta)
        for i in range(size):
            for j in range(i):
                covariance[i, j], covariance[j, i] = covariance[j, i], covariance[i, j]
        for i in range(size):
            _advance(covariance[i], phi, delta)
            for j in range(side if i < side else 0):
                covariance[i, j] += theta[i] * theta[j]
    return total


@kernel
def lane_room(shape: Ints, count: int) -> Floats:
    side = state_side(shape)
    return np.empty(((3 + count) * (side + 1) + count * (count + 1) + 3) * LANES + 11 * side + 5)


@kernel
def _unpack_products(sums: Floats, column_count: int, factor: float, products: Floats) -> None:
    for lane in range(len(products)):
        for c in range(column_count):
            for b in range(c + 1):
                products[lane, b, c] = factor * sums[(b * column_count + c) * LANES + lane]


@kernel
def filter_lanes(
    data: Floats, points: Floats, shape: Ints, room: Floats, products: Floats, logs: Floats
) -> None:
    """For a complete, stationary series: the products and summed log variances for each of up to
    `LANES` rows of parameters at once, so that a gradient costs one pass.

    Chandrasekhar's recursions (Morf, Sidhu and Kailath, 1974) follow only the covariance's change,
    which has rank one.
    """
    count, side = data.shape[1], state_side(shape)
    step = (side + 1) * LANES
    gains, changes, states = step, 2 * step, 3 * step
    sums = states + count * step
    errors = sums + count * count * LANES
    scalars = errors + count * LANES
    spare = room[scalars + 3 * LANES :]
    phi, theta, first = spare[:side], spare[side : 2 * side], spare[2 * side : 3 * side + 1]
    work = spare[3 * side + 1 :].reshape(4, 2 * side + 1)
    room[:scalars], first[side] = 0.0, 0.0
    for lane in range(LANES):
        room[scalars + lane] = 1.0
        if lane < len(points):
            expand(points[lane], shape, phi, theta)
            logs[lane] = 0.0 if first_covariances(phi, theta, shape, work, first) else np.inf
            for i in range(side if logs[lane] == 0 else 0):
                room[i * LANES + lane] = phi[i]
                room[gains + i * LANES + lane] = phi[i] * first[0] + first[i + 1]
                room[changes + i * LANES + lane] = room[gains + i * LANES + lane]
                room[scalars + lane] = first[0]
    one, zero, variance = splat(1.0), splat(0.0), load(room, scalars)
    inverse, product, steady = divide(one, variance), one, False
    sign = subtract(zero, inverse)
    for t in range(len(data)):
        for c in range(count):
            at = states + c * step
            predicted = load(room, at)
            error = subtract(splat(data[t, c]), predicted)
            scaled = multiply(error, inverse)
            store(room, errors + c * LANES, error)
            for i in range(0, side * LANES, LANES):
                carried = fma(load(room, i), predicted, load(room, at + i + LANES))
                store(room, at + i, fma(load(room, gains + i), scaled, carried))
            for b in range(c + 1):
                place = sums + (b * count + c) * LANES
                store(room, place, fma(load(room, errors + b * LANES), scaled, load(room, place)))
        if steady:
            continue
        product, lead = multiply(product, variance), load(room, changes)
        push, pull, size = multiply(sign, lead), subtract(zero, multiply(lead, inverse)), zero
        for i in range(0, side * LANES, LANES):
            moved, gain = (
                fma(load(room, i), lead, load(room, changes + i + LANES)),
                load(room, gains + i),
            )
            change = fma(gain, pull, moved)
            store(room, gains + i, fma(moved, push, gain))
            store(room, changes + i, change)
            size = fma(change, change, size)
        earlier, variance = variance, fma(push, lead, variance)
        inverse = divide(one, variance)
        sign = multiply(multiply(sign, earlier), inverse)
        if t % 16 == 15 or t == len(data) - 1:
            store(room, scalars, variance)
            store(room, scalars + LANES, product)
            store(room, scalars + 2 * LANES, multiply(size, sign))
            steady, settle = True, t == len(data) - 1
            for lane in range(len(points)):
                steady = steady and abs(room[scalars + 2 * LANES + lane]) < 1e-17
                settle = settle or not room[scalars + LANES + lane] < 1e100
            for lane in range(len(points) if steady or settle else 0):
                # No variance is under 1, unless rounding has ruined it.
                logs[lane] += (
                    np.log(room[scalars + LANES + lane]) if room[scalars + lane] > 0.999 else np.inf
                )
                logs[lane] += (len(data) - 1 - t) * np.log(room[scalars + lane]) if steady else 0.0
            product = one if settle else product
    _unpack_products(room[sums:], count, 1.0, products[: len(points)])


@kernel
def filter_conditional(
    data: Floats, points: Floats, shape: Ints, room: Floats, products: Floats
) -> None:
    """Approximate `filter_lanes` by conditional least squares (Box and Jenkins, 1970).

    The innovation is 0 in the rows that start the AR recursion and where the last column is NaN.
    `products` is scaled up to `len(data)` rows, so that different orders are comparable.
    """
    count, side = data.shape[1], state_side(shape)
    step = (side + 1) * LANES
    gains, states = step, 3 * step
    sums = states + count * step
    errors = sums + count * count * LANES
    room[:errors] = 0.0
    phi, theta = np.empty(side), np.zeros(side + 1)
    for lane in range(len(points)):
        expand(points[lane], shape, phi, theta)
        for i in range(side):
            room[i * LANES + lane], room[gains + i * LANES + lane] = phi[i], theta[i + 1]
    first_row, row_count = shape[0] + shape[2] * shape[4], 0
    for t in range(len(data)):
        is_observed = not np.isnan(data[t, count - 1])
        is_used = is_observed and t >= first_row
        row_count += is_used
        for c in range(count):
            offset = states + c * step
            value = splat(data[t, c]) if is_observed else load(room, offset)
            error = subtract(value, load(room, offset) if is_used else value)
            store(room, errors + c * LANES, error)
            for i in range(0, side * LANES, LANES):
                shifted = fma(load(room, i), value, load(room, offset + i + LANES))
                store(room, offset + i, fma(load(room, gains + i), error, shifted))
            for b in range(c + 1):
                index = sums + (b * count + c) * LANES
                store(room, index, fma(load(room, errors + b * LANES), error, load(room, index)))
    _unpack_products(room[sums:], count, len(data) / row_count, products[: len(points)])
