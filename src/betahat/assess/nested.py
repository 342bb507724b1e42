"""Each of several nested fits against the one before it."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from betahat.assess.manova import MultivariateTest, hypothesis_rows, residual_whitener
from betahat.assess.nesting import require_nested
from betahat.core.errors import BetahatError
from betahat.numerics.distributions import chi_squared_p_value, f_p_value
from betahat.results.degeneracy import compute_wald_statistic, has_converged, warn_of_missing_test
from betahat.results.fit import Fit
from betahat.results.quantities import covariance_of
from betahat.results.single import SingleFit


def _comparable(fits: Sequence[Fit]) -> list[SingleFit]:
    singles = [
        fit
        for fit in fits
        if isinstance(fit, SingleFit)
        and "deviance" in fit.figures[0]
        and "df_resid" in fit.figures[0]
        and not fit.estimates.is_selected
    ]
    if len(singles) < len(fits):
        raise BetahatError(
            "anova compares least-squares, curve, GLM and logistic fits, without by=. For "
            "one group, use fit[key]."
        )
    first = singles[0]
    for fit in singles[1:]:
        if fit.design.response_names != first.design.response_names:
            raise BetahatError(
                "The fits have different responses, so one cannot be tested against the other."
            )
        if fit.fingerprint[1:3] != first.fingerprint[1:3]:
            raise BetahatError(
                f"The fits used different rows ({first.fingerprint[1]:,} and "
                f"{fit.fingerprint[1]:,}), perhaps because of missing values. Fit both to the "
                "same rows, with where=, for example '!is_missing(z)'."
            )
        if any(
            fit.recipe[option] != first.recipe[option]
            for option in ("weights", "weight_type", "sigma", "family", "trials", "power")
        ):
            raise BetahatError(
                "The fits have different weights or families, so their deviances cannot be "
                "compared."
            )
    return sorted(singles, key=lambda fit: -fit.figures[0]["df_resid"])


def _sandwich_statistic(small: SingleFit, big: SingleFit) -> float:
    """The Wald statistic for the terms that the larger fit adds."""
    estimates, covariance = big.estimates, covariance_of(big.estimates)
    known = {
        name
        for name, value in zip(small.estimates.names, small.estimates.values[0], strict=True)
        if np.isfinite(value)
    }
    added = [
        i
        for i, name in enumerate(estimates.names)
        if name not in known and np.isfinite(estimates.values[0, i])
    ]
    if (
        len(added) != small.figures[0]["df_resid"] - big.figures[0]["df_resid"]
        or small.recipe["offset"] != big.recipe["offset"]
    ):
        raise BetahatError(
            "With robust errors, the larger fit must have all the smaller one's terms. State "
            "the hypothesis with fit.test."
        )
    if not np.isin(added, covariance.covered).all():
        return np.nan
    coordinates = covariance.root[np.searchsorted(covariance.covered, added)]
    hypotheses = covariance.orthonormalize(coordinates, estimates.values[0, added])
    return compute_wald_statistic(covariance, hypotheses, big.recipe.text)


def _multivariate(fits: list[SingleFit], test: MultivariateTest | None) -> list[dict[str, Any]]:
    whitener, rows = residual_whitener(fits[-1]), []
    for small, big in itertools.pairwise(fits):
        dfs = [fit.figures[0]["df_resid"] for fit in (small, big, fits[-1])]
        gained = small.residual_cov * dfs[0] - big.residual_cov * dfs[1]
        roots = np.maximum(np.linalg.eigvalsh(whitener.T @ gained @ whitener), 0)
        rows += [
            {"model": big.recipe.text} | row
            for row in hypothesis_rows(roots, len(roots), dfs[0] - dfs[1], dfs[2], test)
        ]
    return rows


def deviance_test(gain: float, df: int, largest: SingleFit, label: str) -> tuple[float, float]:
    """The statistic and p-value for a drop in deviance: F if the dispersion was estimated."""
    dispersion, freedom = covariance_of(largest.estimates).scale[0] ** 2, largest.estimates.df
    if not df:
        return np.nan, np.nan
    if not dispersion > 0 or np.isnan(gain):
        reason = (
            "the fit is perfect" if dispersion == 0 else "a fit did not converge or is saturated"
        )
        warn_of_missing_test(label, reason)
        return np.nan, np.nan
    if np.isinf(freedom):
        return float(gain / dispersion), float(chi_squared_p_value(gain / dispersion, df))
    return float(gain / dispersion / df), float(f_p_value(gain / dispersion / df, df, freedom))


def _gain(small: SingleFit, big: SingleFit) -> float:
    a, b = small.figures[0], big.figures[0]
    if not (has_converged(a, small.estimates) and has_converged(b, big.estimates)):
        return np.nan
    # Deviances at different values of theta are on different scales.
    return max(
        float(2 * (b["loglik"] - a["loglik"]) if "theta" in a else a["deviance"] - b["deviance"]),
        0.0,
    )


def nested_rows(
    given: Sequence[Fit], test: MultivariateTest | None, data: Any
) -> list[dict[str, Any]]:
    fits = _comparable(given)
    for fit in fits if data is not None else ():
        fit.training_values(data, "fitted")
    for small, big in itertools.pairwise(fits):
        require_nested(small, big, data)
    if len(fits[0].figures) > 1:
        return _multivariate(fits, test)
    total, change = (
        ("rss", "sum_sq") if "rss" in fits[0].figures[0] else ("deviance", "deviance_change")
    )
    rows = []
    for earlier, big in zip([None, *fits], fits, strict=False):
        df, gain, statistic, p_value = None, np.nan, np.nan, np.nan
        if earlier is not None:
            small = earlier
            df, gain = small.figures[0]["df_resid"] - big.figures[0]["df_resid"], _gain(small, big)
            statistic, p_value = deviance_test(gain, df, fits[-1], big.recipe.text)
            if big.figures[0].get("se", "classical") not in ("classical", "absolute"):
                wald, freedom = _sandwich_statistic(small, big), big.estimates.df
                statistic, p_value = (
                    wald if np.isinf(freedom) else wald / df,
                    float(f_p_value(wald / df, df, freedom)),
                )
        own = {
            "model": big.recipe.text,
            "df_resid": big.figures[0]["df_resid"],
            total: float(big.figures[0]["deviance"]),
        }
        rows.append(own | {"df": df, change: gain, "statistic": statistic, "p_value": p_value})
    return rows
