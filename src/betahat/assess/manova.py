"""The four tests of the general linear model, with their usual F approximations.

The formulas are those of Rencher (2002), Methods of Multivariate Analysis.
"""

from collections.abc import Iterable
from typing import Any, Literal, get_args

import numpy as np

from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError, require_choice
from betahat.design.coding import CodedTerm
from betahat.numerics.distributions import f_p_value
from betahat.results.quantities import covariance_of
from betahat.results.single import SingleFit

MultivariateTest = Literal["pillai", "wilks", "hotelling_lawley", "roy"]


def _approximate(
    test: str, roots: Floats, p: int, q: int, df: int
) -> tuple[float, float, float, float]:
    """The statistic, the ratio that is F times df_num / df_den, and those degrees of freedom."""
    s, m, n = min(p, q), (abs(p - q) - 1) / 2, (df - p - 1) / 2
    if test == "pillai":
        trace = (roots / (1 + roots)).sum()
        return trace, trace / (s - trace), s * (2 * m + s + 1), s * (2 * n + s + 1)
    if test == "wilks":
        t = np.sqrt(((p * q) ** 2 - 4) / (p**2 + q**2 - 5)) if p**2 + q**2 > 5 else 1.0
        logarithm = np.log1p(roots).sum()
        return (
            np.exp(-logarithm),
            np.expm1(logarithm / t),
            p * q,
            (df - (p - q + 1) / 2) * t - (p * q - 2) / 2,
        )
    if test == "hotelling_lawley":
        return roots.sum(), roots.sum() / s, s * (2 * m + s + 1), 2 * (s * n + 1)
    return roots.max(), roots.max(), max(p, q), df - max(p, q) + q


def hypothesis_rows(
    roots: Floats, p: int, q: int, df: int, test: MultivariateTest | None
) -> list[dict[str, Any]]:
    """For p responses and a hypothesis of q degrees of freedom, from the roots of E^-1 H."""
    require_choice("test", test, (*get_args(MultivariateTest), None))
    rows = []
    for name in [test] if test else get_args(MultivariateTest):
        statistic, ratio, upper, lower = map(
            float, _approximate(name, roots, p, q, df) if q else [np.nan] * 4
        )
        f = ratio * lower / upper if lower > 0 else np.nan
        figures = {"statistic": statistic, "f": f, "df_num": upper, "df_den": lower}
        rows.append(
            {"test": name, "df": q} | figures | {"p_value": float(f_p_value(f, upper, lower))}
        )
    return rows


def residual_whitener(fit: SingleFit) -> Floats:
    """W for which W'EW is the identity, E being the residuals' sums of squares and products."""
    covariance = covariance_of(fit.estimates)
    if covariance.meat is not None:
        raise BetahatError(
            "MANOVA needs classical errors. Fit without se= and cluster=, or use fit.test "
            "for each response."
        )
    variances, directions = np.linalg.eigh(covariance.correlation)
    if not (covariance.scale > 0).all() or variances[0] < 1e-12:
        raise BetahatError(
            "The responses' residuals are linearly dependent, so MANOVA is undefined. Drop a "
            "response."
        )
    return directions / np.sqrt(variances * fit.figures[0]["df_resid"]) / covariance.scale[:, None]


def multivariate_rows(
    fit: SingleFit,
    effects: Floats,
    hypotheses: Iterable[tuple[CodedTerm, Floats | None]],
    test: MultivariateTest | None,
) -> list[dict[str, Any]]:
    whitened, rows = effects @ residual_whitener(fit), []
    for term, basis in hypotheses:
        own = whitened[:0] if basis is None else basis.T @ whitened
        roots = np.linalg.svd(own, compute_uv=False) ** 2
        found = hypothesis_rows(roots, effects.shape[1], len(own), fit.figures[0]["df_resid"], test)
        rows += [{"term": term.label} | row for row in found]
    if not rows:
        raise BetahatError("The model has no terms to test.")
    return rows
