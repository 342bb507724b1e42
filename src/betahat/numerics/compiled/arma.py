"""An ARMA process's polynomials and stationary covariances.

A `shape` is (p, q, P, Q, period), and parameters come in that order. The state has `side` entries
(Harvey, 1989): `phi` is the first column of its transition, and `theta`, which starts with 1, is
how a shock enters it. Shocks have a variance of 1.
"""

import numpy as np

from betahat.core.arrays import Floats, Ints
from betahat.numerics.compiled.jit import inlined, kernel


@kernel
def state_side(shape: Ints) -> int:
    return max(shape[0] + shape[2] * shape[4], shape[1] + shape[3] * shape[4] + 1)


@inlined
def step_up(phi: Floats, first: int, k: int, partial: float) -> None:
    """Levinson's step from k coefficients, which start at `first`, to one more."""
    for j in range((k + 1) // 2):
        a, b = phi[first + j], phi[first + k - 1 - j]
        phi[first + j], phi[first + k - 1 - j] = a - partial * b, b - partial * a
    phi[first + k] = partial


@kernel
def constrain(free: Floats, shape: Ints, parameters: Floats) -> None:
    """Any numbers as stationary and invertible polynomials, through their partial
    autocorrelations (Jones, 1980). Unlike tanh, a sine can reach an MA's boundary."""
    first = 0
    for part in range(4):
        sign = -1.0 if part % 2 else 1.0
        for k in range(shape[part]):
            partial = np.sin(free[first + k]) if part % 2 else np.tanh(free[first + k])
            step_up(parameters, first, k, partial)
        for k in range(shape[part]):
            parameters[first + k] *= sign
        first += shape[part]


@kernel
def expand(parameters: Floats, shape: Ints, phi: Floats, theta: Floats) -> None:
    """Multiply out the seasonal polynomials."""
    p, q, period = shape[0], shape[1], shape[4]
    for i in range(len(phi)):
        phi[i] = parameters[i] if i < p else 0.0
        theta[i] = 1.0 if i == 0 else parameters[p + i - 1] if i <= q else 0.0
    for k in range(shape[2]):
        seasonal, lag = parameters[p + q + k], (k + 1) * period
        phi[lag - 1] += seasonal
        for i in range(p):
            phi[lag + i] -= seasonal * parameters[i]
    for k in range(shape[3]):
        seasonal, lag = parameters[p + q + shape[2] + k], (k + 1) * period
        theta[lag] += seasonal
        for i in range(q):
            theta[lag + i + 1] += seasonal * parameters[p + i]


@kernel
def first_covariances(phi: Floats, theta: Floats, shape: Ints, work: Floats, found: Floats) -> bool:
    """Of the state with the observation, or False if the process is not stationary.

    Levinson's recursion, down and then up, gives the autocovariances of the AR part, which the MA
    part then smooths. `work` has four rows of twice the side and one more.
    """
    side, p, q = len(phi), shape[0] + shape[2] * shape[4], shape[1] + shape[3] * shape[4]
    own, pure, gamma, psi = work[0], work[1], work[2], work[3]
    for i in range(p):
        own[i] = phi[i]
    variance = 1.0
    for k in range(p - 1, -1, -1):
        partial = own[k]
        rest = 1 - partial * partial
        if not rest > 1e-12:
            return False
        variance /= rest
        for j in range((k + 1) // 2):
            a, b = own[j], own[k - 1 - j]
            own[j], own[k - 1 - j] = (a + partial * b) / rest, (b + partial * a) / rest
    pure[0] = variance
    for k in range(p + q):
        if k < p:
            step_up(own, 0, k, own[k])
        pure[k + 1] = 0.0
        for j in range(min(k + 1, p)):
            pure[k + 1] += own[j] * pure[k - j]
    for k in range(p + 1):
        gamma[k] = 0.0
    for lag in range(q + 1):
        overlap = 0.0
        for j in range(q + 1 - lag):
            overlap += theta[j] * theta[j + lag]
        for k in range(p + 1 if overlap else 0):
            gamma[k] += overlap * (pure[k + lag] + (pure[abs(k - lag)] if lag else 0.0))
    for k in range(q + 1):
        psi[k] = theta[k]
        for j in range(min(k, p)):
            psi[k] += phi[j] * psi[k - 1 - j]
    for i in range(side):
        total = 0.0
        for j in range(p - i):
            total += phi[i + j] * gamma[j + 1]
        for j in range(q + 1 - i):
            total += theta[i + j] * psi[j]
        found[i] = total
    return True
