"""Estimates and their covariance: all that tables, tests and derived quantities need."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from betahat.core.arrays import Floats, Ints
from betahat.numerics.cholesky import row_norms
from betahat.numerics.distributions import compute_wald_size, t_p_value, t_quantile
from betahat.results.plain import fields_of

_UNKNOWN_SHARE = 1e-7
# A nominal 5% test that rejects a true hypothesis more often than this is withheld.
_MAX_WALD_SIZE = 0.15


@dataclass(frozen=True, eq=False)
class Covariance:
    """The estimates for key k are `scale[k] * root` times coordinates whose covariance is `core`.

    Kept in this form it does not overflow, and a variance such as that of a prediction far from
    the origin is a sum of squares, not a difference of large numbers.
    """

    root: Floats
    # The terms that the root has rows for.
    covered: Ints
    scale: Floats
    correlation: Floats
    # A row for each key and coordinate. Without it, coordinates are independent within a key.
    meat: Floats | None = None
    # Columns: directions among the coordinates in which the variance is not known.
    unknown: Floats | None = None
    # A variance of the meat at or below this is zero but for rounding, and so no estimate.
    variance_floor: float = 0.0
    # The number of clusters, which limits how many hypotheses one test can have.
    cluster_count: int | None = None

    @property
    def core(self) -> Floats:
        return (
            np.kron(self.correlation, np.eye(self.root.shape[1]))
            if self.meat is None
            else self.meat
        )

    def own_core(self, key: int) -> Floats | None:
        own = slice(key * self.root.shape[1], (key + 1) * self.root.shape[1])
        return None if self.meat is None else self.meat[own, own]

    def coordinates(self, gradients: Floats) -> Floats:
        """Rows of weights on the terms as rows of weights on the coordinates."""
        result = gradients[:, self.covered] @ self.root
        result[np.delete(gradients, self.covered, axis=1).any(axis=1)] = np.nan
        return result

    def errors(self, coordinates: Floats, key: int = 0) -> Floats:
        """The standard error of each row of weights on one key's coordinates."""
        lengths, core = row_norms(coordinates), self.own_core(key)
        if core is None and self.unknown is None:
            return lengths * self.scale[key]
        unit = coordinates / np.where(lengths > 0, lengths, 1)[:, None]
        variances = np.ones(len(unit)) if core is None else np.einsum("ij,ij->i", unit @ core, unit)
        variances[(variances <= self.variance_floor) & (lengths > 0)] = np.nan
        if self.unknown is not None:
            variances[row_norms(unit @ self.unknown) > _UNKNOWN_SHARE] = np.nan
        return lengths * np.sqrt(variances) * self.scale[key]

    def orthonormalize(
        self, coordinates: Floats, departures: Floats
    ) -> tuple[Floats, Floats] | None:
        """Independent hypotheses as orthonormal columns and the effects along them; None if they
        involve a term that is not covered."""
        lengths = row_norms(coordinates)
        if not (np.isfinite(lengths) & (lengths > 0)).all():
            return None
        basis, triangle = np.linalg.qr((coordinates / lengths[:, None]).T)
        if len(triangle) < len(coordinates) or not triangle.diagonal().all():
            return None
        return basis, np.linalg.solve(triangle.T, departures / lengths)

    def wald(self, coordinates: Floats, departures: Floats, key: int = 0) -> float:
        """The chi-squared statistic for independent hypotheses; NaN if it does not exist."""
        hypotheses = self.orthonormalize(coordinates, departures)
        return np.nan if hypotheses is None else self.quadratic(*hypotheses, key)

    def quadratic(self, basis: Floats, effects: Floats, key: int = 0) -> float:
        """The chi-squared statistic of the effects along some orthonormal columns of
        coordinates."""
        if self.explain_missing_test(basis, key):
            return np.nan
        effects, core = effects / self.scale[key], self.own_core(key)
        if core is None:
            return float(effects @ effects)
        return float(effects @ np.linalg.solve(basis.T @ core @ basis, effects))

    def explain_missing_test(self, basis: Floats, key: int = 0) -> str | None:
        """Why no test exists along these orthonormal columns of coordinates; None if one does."""
        if np.isnan(self.scale[key]):
            return "the fit did not converge, or has no estimate of its variance"
        if self.scale[key] == 0:
            return "the fit is perfect, so its variance is zero"
        if self.unknown is not None and (np.abs(basis.T @ self.unknown) > _UNKNOWN_SHARE).any():
            return "its variance depends on a single cluster or row, or on a mean on the boundary"
        if (core := self.own_core(key)) is None:
            return None
        count, clusters = basis.shape[1], self.cluster_count
        if clusters and count > 1 and not compute_wald_size(count, clusters) <= _MAX_WALD_SIZE:
            return f"{clusters:,} clusters are too few to test {count:,} hypotheses at once"
        own = basis.T @ core @ basis
        variances = np.linalg.eigvalsh(own) if np.isfinite(own).all() else np.zeros(1)
        if variances[0] <= max(1e-12 * variances[-1], self.variance_floor):
            return "its estimated variance is zero, negative or rank-deficient"
        return None


@dataclass(frozen=True, eq=False)
class Estimates:
    names: list[str]
    # A row for each key, with NaN where there is no estimate.
    values: Floats
    covariance: Covariance | None = None
    # Of t statistics; infinite for z.
    df: float = np.inf
    level: float = 0.95
    # Where there are several sets of estimates: "response" or "class", and which they are.
    key_name: str | None = None
    keys: list[Any] = field(default_factory=lambda: [None])
    # A row for each direction in which the estimates can move and fit as well; and each column's
    # typical size, by which to judge those rows' entries.
    null: Floats | None = None
    sizes: Floats | None = None
    # The lower and upper ends of the intervals, where they are not Wald's.
    intervals: Floats | None = None
    # False where the covariance serves predictions, but would mislead about the terms.
    testable: bool = True
    # Whether the same rows chose the terms, so that the errors are too small for any test.
    is_selected: bool = False
    # Each term's own degrees of freedom, where they differ from `df`.
    term_df: Floats | None = None
    # Under separation, a row for each direction in which the coefficients diverge.
    divergent: Floats | None = None

    @cached_property
    def errors(self) -> Floats:
        errors = np.full(self.values.shape, np.nan)
        if (covariance := self.covariance) is not None and self.testable:
            for key, own in enumerate(errors):
                own[covariance.covered] = covariance.errors(covariance.root, key)
        errors[np.isnan(self.values)] = np.nan
        return errors

    @property
    def test_df(self) -> Floats:
        """Each term's degrees of freedom for `inference`; NaN where no test is valid."""
        if self.term_df is not None and not self.is_selected:
            return self.term_df
        return np.full(len(self.names), np.nan if self.is_selected else self.df)

    def get_df(self, gradients: Floats) -> float:
        """The degrees of freedom for these rows of weights on the terms: the least of theirs."""
        if self.term_df is None:
            return self.df
        return float(self.term_df[gradients.any(axis=0)].min(initial=np.inf))

    def matrix(self) -> Floats:
        """The covariance of all the estimates, key after key."""
        full = np.full((self.values.size,) * 2, np.nan)
        if (covariance := self.covariance) is not None:
            root = np.kron(np.diag(covariance.scale), covariance.root)
            places = (
                np.arange(len(self.values))[:, None] * len(self.names) + covariance.covered
            ).ravel()
            full[np.ix_(places, places)] = root @ np.nan_to_num(covariance.core) @ root.T
        unknown = np.isnan(self.errors).ravel()
        full[unknown] = full[:, unknown] = np.nan
        return (full + full.T) / 2

    def to_plain(self) -> dict[str, Any]:
        return fields_of(self) | {"covariance": self.covariance and fields_of(self.covariance)}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Estimates:
        return replace(
            cls(**plain), covariance=plain["covariance"] and Covariance(**plain["covariance"])
        )


def inference(values: Floats, errors: Floats, df: Any, level: float) -> dict[str, Floats]:
    """The columns that follow an estimate in every table."""
    with np.errstate(all="ignore"):
        statistics = np.where((errors > 0) & ~np.isnan(df), values / errors, np.nan)
        margins = np.where(errors > 0, errors, np.nan) * t_quantile(level, df)
        return {
            "estimate": values.ravel(),
            "std_error": errors.ravel(),
            "statistic": statistics.ravel(),
            "p_value": t_p_value(statistics, df).ravel(),
            "conf_low": (values - margins).ravel(),
            "conf_high": (values + margins).ravel(),
        }
