"""Quantile regression."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, pairwise
from typing import Any

import numpy as np

from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError, counted, listing
from betahat.core.notes import Note
from betahat.core.threads import ordered_map
from betahat.data.source import Source
from betahat.design.rows import Rows
from betahat.design.spec import Spec, formula_spec
from betahat.design.weights import WeightType
from betahat.models.linear_fits import estimates_of, finish, solution_notes
from betahat.models.registry import Features, Impute, Model, fitting, on_rows, run
from betahat.models.resistant_problem import ResistantProblem, list_unsupported_notes, load_problem
from betahat.numerics.orthonormal import compute_leverages, find_unsupported_directions
from betahat.numerics.quantiles import (
    Quantile,
    check_loss,
    estimate_hessian,
    is_discrete,
    is_tied,
    quantile_fit,
)
from betahat.results.estimates import Covariance
from betahat.results.fit import Fit
from betahat.results.linear import hardly_cancels
from betahat.results.recipe import Recipe
from betahat.results.resistant import Quantiles
from betahat.results.single import SingleFit

_MOST_QUANTILES = 200


@fitting()
def quantile(
    formula: str,
    data: Any,
    *,
    tau: float | Sequence[float] = 0.5,
    weights: str | None = None,
    weight_type: WeightType | None = None,
    offset: str | None = None,
    level: float = 0.95,
    impute: Impute = None,
    features: Features = None,
    where: str | None = None,
    by: str | Sequence[str] | None = None,
) -> Fit:
    """Fit the median, or other quantiles, of the response.

    Args:
        tau: The share of the response that lies below the fit, or several such shares.
    """
    return run("quantile", **locals())


def _taus(recipe: Recipe) -> list[float]:
    taus = recipe["tau"] if isinstance(recipe["tau"], list) else [recipe["tau"]]
    if not all(isinstance(tau, float) and 0 < tau < 1 for tau in taus):
        raise BetahatError(f"tau must lie between 0 and 1, such as 0.9, not {recipe['tau']!r}.")
    if not 1 <= len(set(taus)) == len(taus) <= _MOST_QUANTILES:
        raise BetahatError(f"tau takes from 1 to {_MOST_QUANTILES} values, each once.")
    return taus


def _estimate_covariance(
    problem: ResistantProblem,
    q: Floats,
    fits: list[Quantile],
    taus: list[float],
    withheld: list[bool],
) -> Covariance | None:
    """Return Powell's sandwich, with NaN for the quantiles that are `withheld`."""
    if all(withheld):
        return None
    identity, solution = np.eye(len(q)), problem.solution
    leverages = compute_leverages(problem.q)
    hessians = [
        identity if skipped else estimate_hessian(q, fit.residuals, tau, leverages)
        for fit, tau, skipped in zip(fits, taus, withheld, strict=True)
    ]
    breads = np.linalg.pinv(hessians, hermitian=True).reshape(-1, len(q))
    middle = identity if q is problem.q else q @ q.T
    products = np.minimum.outer(taus, taus) - np.outer(taus, taus)
    products[withheld] = products[:, withheld] = np.nan
    meat = breads @ middle @ breads.T * np.kron(products, np.ones_like(middle))
    scales = np.full(len(taus), problem.unit)
    unknown = find_unsupported_directions(problem.q, leverages)
    return Covariance(solution.root, solution.covered, scales, np.eye(len(taus)), meat, unknown)


def _list_crossing_notes(
    problem: ResistantProblem, fits: list[Quantile], taus: list[float], resolutions: list[float]
) -> list[Note]:
    crossed, pairs = np.zeros(len(problem.y), bool), []
    for lower, upper in pairwise(np.argsort(taus)):
        # From the coordinates, since the residuals of a clipped response have lost digits.
        gaps = (fits[upper].coordinates - fits[lower].coordinates) @ problem.q
        if (own := gaps < -100 * max(resolutions[lower], resolutions[upper])).any():
            crossed |= own
            pairs.append((taus[lower], taus[upper]))
    if not pairs:
        return []
    numbers = problem.row_numbers[crossed].tolist()
    message = (
        f"The fitted quantiles cross: for tau {listing(pairs, 3)}, the lower is above the higher "
        f"in {counted(len(numbers), 'row')} ({listing(numbers)}, counting from 0). Use values of "
        "tau that are further apart, or sort each row of predictions."
    )
    return [Note("crossing", message, warning=True)]


def fit_rows(recipe: Recipe, rows: Rows) -> SingleFit:
    rows = rows.repeat_by_frequency()
    problem, taus = load_problem(rows, "quantile"), _taus(recipe)
    solution, q, y, unit, mean_root = problem.solution, problem.q, problem.y, problem.unit, 1.0
    notes = solution_notes(rows, solution, rows.design.coding.names)
    if (roots := problem.root_weights) is not None and recipe["weight_type"] != "precision":
        # The columns have the weights' roots, and a sampling weight multiplies the absolute loss.
        mean_root = float(roots.mean())
        q, y = q * (roots / mean_root), y * (roots / mean_root)
    fits = list(ordered_map(lambda tau: quantile_fit(q, y, tau), taus))
    resolutions, tied = [], []
    for fit, tau in zip(fits, taus, strict=True):
        problem.require_clipping_harmless(fit.residuals, f"the quantile tau={tau:g}")
        resolutions.append(problem.estimate_resolution(rows.sample(), fit.coordinates))
        tied.append(
            is_tied(fit.residuals, tau, len(q), 16 * resolutions[-1])
            or is_discrete(problem.response, fit.residuals, len(q))
        )
    if any(tied):
        message = (
            f"At tau {listing(list(compress(taus, tied)))}, many rows are tied on the fit or at "
            "the responses that define it, so there is no density there and the estimates have no "
            "standard errors. For a discrete response, use glm or classify."
        )
        notes.append(Note("perfect_fit", message, warning=True))
    # With hardly more rows beyond the fit than it passes through, it is the data's envelope.
    tails = [min(tau, 1 - tau) for tau in taus]
    sparse = [len(y) * tail <= len(q) * (3 if tail < 0.075 else 1) for tail in tails]
    if any(sparse):
        message = (
            f"At tau {listing(list(compress(taus, sparse)))}, too few of the {len(y):,} rows lie "
            f"beyond the fit for standard errors of {counted(len(q), 'term')}."
        )
        notes.append(Note("boundary", message))
    withheld = np.logical_or(tied, sparse).tolist()
    if flat := [tau for fit, tau in zip(fits, taus, strict=True) if not fit.unique]:
        message = (
            f"At tau {listing(flat)}, other estimates fit just as well; these are central ones."
        )
        notes.append(Note("not_unique", message))
    notes += _list_crossing_notes(problem, fits, taus, resolutions)
    coefficients = problem.compute_coefficients(np.array([fit.coordinates for fit in fits]))
    df = len(y) - len(q)
    estimates = estimates_of(
        replace(solution, coefficients=coefficients),
        rows.design.coding.names,
        covariance=_estimate_covariance(problem, q, fits, taus, withheld),
        df=df,
        level=recipe["level"],
        **({"key_name": "tau", "keys": taus} if len(taus) > 1 else {}),
    )
    notes += list_unsupported_notes(estimates)
    figures = [
        {
            "tau": tau,
            "objective": check_loss(own.residuals, tau).sum() * unit * mean_root
            + check_loss(problem.clipped_excess, tau).sum(),
        }
        | {"df_resid": df, "rank": len(q), "se": "kernel sandwich"}
        for own, tau in zip(fits, taus, strict=True)
    ]
    if roots is not None and recipe["weight_type"] is None:
        figures = [own | {"weight_type": "sampling"} for own in figures]
    predictor = Quantiles(
        *coefficients,
        np.array(taus),
        plain=hardly_cancels(coefficients.high, solution.sizes, 10 * unit),
    )
    result = finish(_title(recipe), recipe, rows, predictor, estimates, figures, notes)
    outputs = tuple(map(str, taus)) if len(taus) > 1 else ()
    return replace(result, design=replace(result.design, outputs=outputs))


def _title(recipe: Recipe) -> str:
    taus = _taus(recipe)
    return "Quantile regression" + f" (tau {taus[0]:g})" * (len(taus) == 1)


def _specify(recipe: Recipe, source: Source) -> Spec:
    _taus(recipe)
    return formula_spec(recipe.formula, recipe.options, source)


MODEL = Model(_specify, on_rows(fit_rows), _title)
