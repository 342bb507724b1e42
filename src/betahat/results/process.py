"""The ARMA process itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy from scipy.linalg import solve_discrete_lyapunov
lazy from scipy.signal import lfilter

from betahat.core.arrays import Array, Floats
from betahat.core.errors import BetahatError, require_count
from betahat.core.limits import require_memory
from betahat.numerics.correlograms import partial_from


def _filtered(numerator: Any, denominator: Any, values: Floats, **start: Any) -> Any:
    return lfilter(numerator, denominator, values, **start)


def _count(name: str, value: int, least: int) -> int:
    require_memory(32.0 * require_count(name, value, least), f"{name}={value}", "Ask for fewer.")
    return int(value)


@dataclass(frozen=True)
class Arma:
    """`X[t] = constant + e[t] + sum(ar[i] * X[t-1-i]) + sum(ma[i] * e[t-1-i])`.

    Args:
        ar: The coefficients of earlier values.
        ma: The coefficients of earlier shocks, with a plus sign.
        constant: Of the recursion. It is the mean only if there is no AR part.
        variance: Of the shocks `e`. That of X itself is `process_variance`.
    """

    ar: Sequence[float] = ()
    ma: Sequence[float] = ()
    constant: float = 0.0
    variance: float = 1.0

    def __post_init__(self) -> None:
        for name in ("ar", "ma", "constant", "variance"):
            given, several = np.asarray(getattr(self, name)), name in ("ar", "ma")
            if (
                given.dtype.kind not in "fiu"
                or given.ndim > several
                or not np.isfinite(given).all()
            ):
                raise BetahatError(
                    f"{name} must be "
                    f"{'a list of finite numbers' if several else 'a finite number'}."
                )
            object.__setattr__(
                self, name, tuple(np.ravel(given * 1.0).tolist()) if several else float(given)
            )
        if self.variance <= 0:
            raise BetahatError(f"variance must be above 0, not {self.variance!r}.")

    @property
    def _phi(self) -> Floats:
        return np.append(1, np.negative(self.ar))

    @property
    def _theta(self) -> Floats:
        return np.append(1, self.ma)

    @property
    def ar_roots(self) -> Array:
        """Of `1 - ar[0]*z - ar[1]*z^2 - ...`."""
        return np.roots(self._phi[::-1])

    @property
    def ma_roots(self) -> Array:
        """Of `1 + ma[0]*z + ma[1]*z^2 + ...`."""
        return np.roots(self._theta[::-1])

    @property
    def is_stationary(self) -> bool:
        return bool((np.abs(self.ar_roots) > 1 + 1e-10).all())

    @property
    def is_invertible(self) -> bool:
        return bool((np.abs(self.ma_roots) > 1 + 1e-10).all())

    def _require_stationary(self, what: str) -> None:
        if not self.is_stationary:
            raise BetahatError(
                "The process is not stationary (an AR root has size "
                f"{np.abs(self.ar_roots).min():.4g}, "
                f"not above 1), so it has no {what}. Difference it."
            )

    @property
    def mean(self) -> float:
        self._require_stationary("mean")
        return float(self.constant / self._phi.sum())

    @property
    def process_variance(self) -> float:
        return float(self.autocovariance(0)[0])

    def psi(self, k: int) -> Floats:
        """The response to one shock, at lags 1 to k."""
        return _filtered(self._theta, self._phi, np.eye(1, _count("k", k, 0) + 1)[0])[1:]

    def autocovariance(self, k: int) -> Floats:
        """At lags 0 to k, exactly (Brockwell and Davis, 1991, section 3.3)."""
        self._require_stationary("variance or autocovariances")
        p, q = len(self.ar), len(self.ma)
        forcing = np.zeros(max(_count("k", k, 0), p, q) + 1)
        forcing[: q + 1] = np.correlate(self._theta, np.append(1, self.psi(q)), "full")[q:]
        system, lags = np.zeros((p + 1, p + 1)), np.arange(p + 1)
        np.add.at(
            system, (lags[:, None], np.abs(lags[:, None] - lags)), np.tile(self._phi, (p + 1, 1))
        )
        forcing[: p + 1] = np.convolve(self._phi, np.linalg.solve(system, forcing[: p + 1]))[
            : p + 1
        ]
        return self.variance * _filtered([1], self._phi, forcing)[: int(k) + 1]

    def acf(self, k: int) -> Floats:
        """At lags 0 to k."""
        covariances = self.autocovariance(k)
        return covariances / covariances[0]

    def pacf(self, k: int) -> Floats:
        """At lags 1 to k."""
        return partial_from(self.acf(k))

    def spectrum(self, frequencies: Any) -> Floats:
        """The density at these cycles for each step. From -1/2 to 1/2 it integrates to the
        process's variance."""
        self._require_stationary("spectrum")
        z = np.exp(-2j * np.pi * np.asarray(frequencies, float))
        return (
            self.variance
            * np.abs(np.polyval(self._theta[::-1], z) / np.polyval(self._phi[::-1], z)) ** 2
        )

    def simulate(self, n: int, *, seed: int = 0) -> Floats:
        """With normal shocks. It starts in its stationary distribution or, if it has none, at 0."""
        random = np.random.default_rng(require_count("seed", seed, 0))
        shocks = np.sqrt(self.variance) * random.normal(size=_count("n", n, 1))
        side = max(len(self.ar), len(self.ma))
        if not side or not self.is_stationary:
            return _filtered(self._theta, self._phi, shocks) + _filtered(
                [1], self._phi, np.full(int(n), self.constant)
            )
        ar, ma = (np.append(own, np.zeros(side - len(own))) for own in (self.ar, self.ma))
        transition = np.eye(side, k=1)
        transition[:, 0] = ar
        covariance = solve_discrete_lyapunov(transition, self.variance * np.outer(ar + ma, ar + ma))
        start = random.multivariate_normal(np.zeros(side), covariance, check_valid="ignore")
        return self.mean + _filtered(self._theta, self._phi, shocks, zi=start)[0]
