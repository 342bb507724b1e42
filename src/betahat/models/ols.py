"""Ordinary and weighted least squares."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from betahat.core.arrays import Floats, Ints
from betahat.core.limits import require_memory
from betahat.core.notes import Note
from betahat.data.source import Source
from betahat.design.rows import Rows
from betahat.design.spec import Spec, formula_spec
from betahat.design.weights import WeightType
from betahat.models.linear_fits import (
    estimates_of,
    finish,
    less_offset,
    require_solvable,
    solution_notes,
)
from betahat.models.registry import Features, Impute, Model, fitting, on_rows, run
from betahat.models.uncertainty import StandardErrors, check_error_options, uncertainty
from betahat.numerics.distributions import chi_squared_p_value, f_p_value
from betahat.numerics.least_squares import least_squares
from betahat.numerics.stacks import solve_groups
from betahat.results.estimates import Estimates
from betahat.results.fit import Fit
from betahat.results.linear import Linear, hardly_cancels
from betahat.results.recipe import Recipe
from betahat.results.single import SingleFit
from betahat.results.stacked import StackedFits


@fitting()
def ols(
    formula: str,
    data: Any,
    *,
    weights: str | None = None,
    weight_type: WeightType | None = None,
    offset: str | None = None,
    se: StandardErrors | None = None,
    lags: int | None = None,
    cluster: str | Sequence[str] | None = None,
    level: float = 0.95,
    impute: Impute = None,
    features: Features = None,
    where: str | None = None,
    by: str | Sequence[str] | None = None,
) -> Fit:
    """Fit a linear model by least squares."""
    return run("ols", **locals())


def gaussian_figures(
    count: Any, rank: Any, remainder: Floats, total: Floats, centred: bool, log_weights: Any
) -> dict[str, Any]:
    """The figures that follow from the roots of the residual and total sums of squares."""
    df, df_model = count - rank, rank - centred
    freedom = np.where(df > 0, df, np.nan)
    unexplained = np.where(total > 0, np.minimum(remainder / total, 1) ** 2, np.nan)
    unexplained = np.where((df_model == 0) & (total > 0), 1.0, unexplained)
    loglik = np.where(
        remainder > 0,
        0.5 * log_weights - count * (np.log(remainder) + 0.5 * np.log(2 * np.pi * np.e / count)),
        np.nan,
    )
    return {
        "df_model": df_model,
        "df_resid": df,
        "rank": rank,
        "r2": 1 - unexplained,
        "adj_r2": 1 - unexplained * (count - centred) / freedom,
        "r2_centred": centred,
        "sigma": remainder / np.sqrt(freedom),
        "rss": remainder**2,
        "deviance": remainder**2,
        "f": np.where(
            (df_model > 0) & (unexplained > 0), (1 / unexplained - 1) * freedom / df_model, np.nan
        ),
        "loglik": loglik,
        "aic": 2 * (rank + 1) - 2 * loglik,
        "bic": np.log(count) * (rank + 1) - 2 * loglik,
    }


def known_error_figures(
    count: int, rank: int, remainder: float, log_weights: float
) -> dict[str, Any]:
    """The figures that change when the errors' variances are known, and not only their ratios."""
    chi2, df = remainder**2, count - rank
    loglik = 0.5 * (log_weights - chi2 - count * np.log(2 * np.pi))
    return {
        "chi2": chi2,
        "chi2_p_value": chi_squared_p_value(chi2, df) if df else np.nan,
        "reduced_chi2": chi2 / df if df else np.nan,
        "sigma": np.nan,
        "loglik": loglik,
        "aic": 2 * rank - 2 * loglik,
        "bic": np.log(count) * rank - 2 * loglik,
        "se": "absolute",
    }


def _sandwich_f(rows: Rows, estimates: Estimates, key: int) -> float:
    """The Wald test that the model is only a constant, or nothing if it cannot be that."""
    covariance, constant = estimates.covariance, rows.design.coding.constant
    assert covariance is not None
    if len(covariance.covered) < len(estimates.names):
        return np.nan
    known = np.isfinite(estimates.values[key])
    hypotheses = np.eye(len(known))
    if constant is not None:
        hypotheses[constant.columns, constant.columns.start] -= 1
    hypotheses = hypotheses[known & hypotheses.any(axis=1)]
    if not len(hypotheses):
        return np.nan
    departures = hypotheses @ np.nan_to_num(estimates.values[key])
    return covariance.wald(covariance.coordinates(hypotheses), departures, key) / len(hypotheses)


def fit_rows(recipe: Recipe, rows: Rows) -> SingleFit:
    require_solvable(rows)
    design, passes = rows.design, less_offset(rows)
    solution = least_squares(passes, design.layout)
    names, responses, tally = design.coding.names, design.response_names, rows.tally
    count, notes = rows.observation_count, solution_notes(rows, solution, names)
    centred = design.coding.constant is not None
    totals = solution.centred_norms if centred else solution.response_norms
    shared = gaussian_figures(
        count, solution.rank, solution.residual_norms, totals, centred, tally.log_weights
    )
    if centred and not design.spec.intercept:
        # R reports these for any model without an intercept, even one that spans the constant.
        plain = gaussian_figures(
            count, solution.rank, solution.residual_norms, solution.response_norms, False, 0.0
        )
        shared |= {f"{name}_uncentred": plain[name] for name in ("r2", "adj_r2", "f")}
    # The residuals of a perfect fit are rounding errors, which say nothing about its variance.
    shared["f"] = np.where(solution.perfect, np.nan, shared["f"])
    errors = uncertainty(recipe, rows, passes, solution, shared["sigma"] * ~solution.perfect)
    keys = {"key_name": "response", "keys": responses} if len(responses) > 1 else {}
    estimates = estimates_of(
        solution, names, covariance=errors.covariance, df=errors.df, level=recipe["level"], **keys
    )
    noise = solution.residual_norms[0] / (solution.response_norms[0] or 1) * solution.response_size
    quick = len(responses) == 1 and hardly_cancels(
        solution.coefficients.high, solution.sizes, 10 * noise
    )
    figures = []
    for key, response in enumerate(responses):
        own = {
            name: value[key] if isinstance(value, np.ndarray) else value
            for name, value in shared.items()
        }
        if errors.covariance.meat is not None:
            own["f"] = _sandwich_f(rows, estimates, key)
        own |= {
            "f_p_value": f_p_value(own["f"], own["df_model"], errors.df),
            "df_test": errors.df,
            "se": errors.label,
        }
        own |= {"clusters": errors.clusters} if errors.clusters else {}
        figures.append(own | {"method": solution.method, "passes": solution.passes})
        if centred and not totals[key]:
            notes.append(
                Note(
                    "constant_response",
                    f"The response {response} is constant, so there is nothing to explain.",
                    warning=True,
                )
            )
        elif solution.perfect[key] and own["df_resid"]:
            message = (
                f"The fit to {response} is perfect to within rounding, so its variance is zero and "
                "it has no tests."
            )
            notes.append(Note("perfect_fit", message, warning=True))
    return finish(
        _title(recipe),
        recipe,
        rows,
        Linear(*solution.coefficients, plain=quick),
        estimates,
        figures,
        notes + errors.notes,
    )


def _title(recipe: Recipe) -> str:
    return "Least squares" if recipe["weights"] is None else "Weighted least squares"


def _stacked(recipe: Recipe, rows: Rows) -> tuple[Ints, StackedFits] | None:
    """Valid where every group has the same design, which learns nothing but levels."""
    design, layout = rows.design, rows.design.layout
    robust = recipe["se"] != "classical" or "cluster" in design.spec.keys
    centred = design.spec.intercept
    if (
        robust
        or design.states
        or design.spec.weight_type == "frequency"
        or layout.responses > 1
        or not 0 < layout.predictors <= 64
        or (design.coding.constant and not centred)
    ):
        return None
    groups = min(prod(rows.keys("by").values()), rows.source.size or 1 << 20)
    require_memory(
        64.0 * groups * len(layout.pick) ** 2,
        f"Fitting {groups:,} groups",
        "Use fewer groups or terms.",
    )
    stack = solve_groups(less_offset(rows), layout, rows.keys("by"), centred)
    figures = gaussian_figures(
        stack.counts,
        layout.predictors,
        stack.residual_norms,
        stack.total_norms,
        centred,
        stack.log_weights,
    )
    figures |= {
        "f_p_value": f_p_value(figures["f"], figures["df_model"], figures["df_resid"]),
        "df_test": figures["df_resid"],
    }
    stats = {"nobs": stack.counts} | {
        name: value for name, value in figures.items() if np.ndim(value)
    }
    shared = {name: value for name, value in figures.items() if not np.ndim(value)} | {
        "se": "classical",
        "method": "cholesky",
    }
    shared |= {"weight_type": "precision"} if "weights" in design.spec.numbers else {}
    return stack.keys, StackedFits(
        stack.solved,
        stack.coefficients,
        stack.corrections,
        stack.roots,
        stats,
        shared,
        rows.tally.span.ends,
    )


def _specify(recipe: Recipe, source: Source) -> Spec:
    check_error_options(recipe)
    return formula_spec(recipe.formula, recipe.options, source)


MODEL = Model(
    _specify,
    on_rows(fit_rows),
    _title,
    _stacked,
)
