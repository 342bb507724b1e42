"""ARIMA models on plain arrays. `data` has a row for each time: the regressors, then the response,
which is NaN at a gap."""

from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from betahat.core.arrays import Array, Floats, Ints, Mask
from betahat.core.threads import ordered_map, thread_count
lazy from betahat.numerics.compiled.arma_fitting import whiten
lazy from betahat.numerics.compiled.filtering import run_filter
lazy from betahat.numerics.compiled.series import fit_many

# The status of a series' fit. EXACT: its residuals are zero but for rounding.
CONVERGED, STOPPED, EXACT, SHORT = range(4)
# The fields of a series' figures.
STATUS, USABLE, LOGLIK, SIGMA = range(4)
# Fitting methods: conditional least squares, then exact likelihood at a loose tolerance, at a tight
# one, and from several starts. The first two give only figures and values.
CONDITIONAL, SCREENING, SINGLE_START, MULTISTART = range(4)


@dataclass(frozen=True)
class Order:
    p: int
    d: int
    q: int
    seasonal_p: int = 0
    seasonal_d: int = 0
    seasonal_q: int = 0
    period: int = 1

    @cached_property
    def shape(self) -> Ints:
        return np.array([self.p, self.q, self.seasonal_p, self.seasonal_q, self.period])

    @cached_property
    def names(self) -> list[str]:
        parts = zip(("ar", "ma", "sar", "sma"), self.shape.tolist(), strict=False)
        return [f"{part}{i + 1}" for part, count in parts for i in range(count)]

    @cached_property
    def delta(self) -> Floats:
        """The weights on the latest values that undo the differencing."""
        factors = [[1.0, -1.0]] * self.d + [
            np.r_[1.0, np.zeros(self.period - 1), -1]
        ] * self.seasonal_d
        return -reduce(np.convolve, factors, np.ones(1))[1:]

    @property
    def differencing(self) -> Order:
        """The order with the same differences and no AR or MA terms."""
        return Order(0, self.d, 0, 0, self.seasonal_d, 0, self.period)

    @property
    def side(self) -> int:
        return max(
            self.p + self.seasonal_p * self.period, self.q + self.seasonal_q * self.period + 1
        )

    def polynomials(self, parameters: Floats) -> tuple[Floats, Floats]:
        """The AR and MA coefficients, with the seasonal parts multiplied in."""
        parts, found = [parameters[columns] for columns in self.slices], []
        for sign, plain, seasonal in ((-1, parts[0], parts[2]), (1, parts[1], parts[3])):
            spread = np.zeros(len(seasonal) * self.period + 1)
            spread[0], spread[self.period :: self.period] = 1, sign * seasonal
            found.append(sign * np.convolve(np.append(1, sign * plain), spread)[1:])
        return found[0], found[1]

    @cached_property
    def slices(self) -> list[slice]:
        """Of the parameters: the AR, MA, seasonal AR and seasonal MA polynomials."""
        bounds = accumulate(self.shape[:4].tolist(), initial=0)
        return [slice(start, stop) for start, stop in pairwise(bounds)]

    def compute_inverse_roots(self, parameters: Floats) -> list[Array]:
        """Return each polynomial's inverse roots, with a row for each row of `parameters`. Those of
        a seasonal polynomial are in the seasonal lag."""
        roots = []
        for sign, columns in zip((1, -1, 1, -1), self.slices, strict=True):
            coefficients = sign * parameters[:, columns]
            if (degree := coefficients.shape[1]) > 1:
                companions = np.tile(np.eye(degree, k=-1), (len(parameters), 1, 1))
                companions[:, 0] = coefficients
                coefficients = np.linalg.eigvals(companions)
            roots.append(coefficients)
        return roots

    def __str__(self) -> str:
        seasonal = f"({self.seasonal_p},{self.seasonal_d},{self.seasonal_q})[{self.period}]"
        return f"({self.p},{self.d},{self.q})" + seasonal * (not seasonal.startswith("(0,0,0)"))


class Fits(NamedTuple):
    """The first axis is the series. See `compiled.series.fit_one`."""

    figures: Floats
    values: Floats
    roots: Floats
    ends: Floats


def fit_all(data: Floats, bounds: Ints, order: Order, method: int = MULTISTART) -> Fits:
    """Series i has the rows from `bounds[i]` to `bounds[i + 1]`."""
    thorough = method >= SINGLE_START
    count, size = len(bounds) - 1, len(order.names) + data.shape[1] - 1
    side = (order.side + len(order.delta)) * thorough
    shapes = (4,), (size,), (size, size), (side + thorough, side)
    found = Fits(*(np.zeros((count, *shape)) for shape in shapes))
    step = -(-count // (8 * thread_count()))

    def run(i: int) -> None:
        own = (each[i : i + step] for each in found)
        fit_many(data, bounds[i : i + step + 1], order.shape, order.delta, method, *own)

    list(ordered_map(run, range(0, count, step)))
    return found


def compute_aicc(loglik: Floats, parameter_count: Floats, row_count: Floats) -> Floats:
    """Return AICc (Hurvich and Tsai, 1989); NaN unless `row_count > parameter_count + 1`."""
    df = np.where(row_count > parameter_count + 1, row_count - parameter_count - 1, np.nan)
    return 2 * parameter_count * row_count / df - 2 * loglik


def find_first_run(series: Floats, length: int) -> int | None:
    """Return the index at which the first `length` consecutive finite values start."""
    known = np.append(0, np.cumsum(np.isfinite(series)))
    starts = np.flatnonzero(known[length:] - known[: max(len(known) - length, 0)] == length)
    return int(starts[0]) if len(starts) else None


def has_unobserved_season(series: Floats, period: int) -> bool:
    """Whether `series` is NaN throughout one of the seasons, so that a seasonal difference leaves
    that season's level undetermined."""
    return not np.bincount(np.flatnonzero(np.isfinite(series)) % period, minlength=period).all()


def extrapolate(values: Floats, is_observed: Mask, order: Order, state: Floats | None) -> Floats:
    """Return the sequence whose differences under `order` are 0. It continues from the filter's
    `state` or, if that is None, from the first consecutive `values` that are observed."""
    order, start = order.differencing, np.full(len(values), np.nan)
    if state is not None:
        end = np.vstack([state, np.zeros((len(state), len(state)))])
        return predictions(start, order, np.zeros(0), end)[0]
    first = find_first_run(np.where(is_observed, values, np.nan), len(order.delta)) or 0
    start[first : first + len(order.delta)] = values[first : first + len(order.delta)]
    return predictions(start, order, np.zeros(0), None)[0]


def predictions(
    noise: Floats, order: Order, parameters: Floats, end: Floats | None
) -> tuple[Floats, Floats]:
    """Each value's prediction from those before it, and its variance over that of a shock.

    They go on from the `end` of a fit or else start afresh, when the differencing has begun.
    """
    record, products, delta = np.full((len(noise), 2), np.nan), np.zeros((1, 1)), order.delta
    data, lost = np.array(noise[:, None], order="C"), len(delta)
    if end is not None:
        ar, ma = order.polynomials(parameters)
        phi, theta = (
            np.append(own, np.zeros(order.side - len(own))) for own in (ar, np.append(1, ma))
        )
        run_filter(data, phi, theta, delta, end[:1].copy(), end[1:].copy(), products, record)
    elif (first := find_first_run(noise, lost)) is not None:
        whiten(
            data[first:], np.array(parameters), order.shape, delta, products, record[first + lost :]
        )
    return record[:, 0], record[:, 1]
