"""Robust regression."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from betahat.core.arrays import Floats, Ints
from betahat.core.errors import BetahatError, counted, listing, require_choice, require_count
from betahat.core.notes import Note
from betahat.data.source import Source
from betahat.design.rows import Rows
from betahat.design.spec import Spec, formula_spec
from betahat.design.weights import WeightType
from betahat.models.extreme_rows import screen_extreme_rows
from betahat.models.linear_fits import estimates_of, finish, less_offset, solution_notes
from betahat.models.registry import Features, Impute, Model, fitting, on_rows, run
from betahat.models.resistant_problem import ResistantProblem, list_unsupported_notes, load_problem
from betahat.numerics import resistant
from betahat.numerics.block import row_numbers
from betahat.numerics.orthonormal import compute_leverages, find_unsupported_directions, gram
from betahat.numerics.resistant import LEAST_SCALE, OUTLIER_CUTOFF, PSI, Estimate
from betahat.numerics.trimmed_scale import (
    compute_consistency_factor,
    compute_small_sample_factor,
    compute_variance_inflation,
)
from betahat.results.estimates import Covariance
from betahat.results.fit import Fit
from betahat.results.linear import hardly_cancels
from betahat.results.recipe import Recipe
from betahat.results.resistant import TRIMMING_CUT, Robust
from betahat.results.single import SingleFit

Method = Literal["mm", "huber", "bisquare", "lts"]
_NAMES = {"mm": "MM", "huber": "Huber", "bisquare": "bisquare", "lts": "least trimmed squares"}


@fitting()
def robust(
    formula: str,
    data: Any,
    *,
    method: Method = "mm",
    coverage: float | None = None,
    seed: int = 0,
    weights: str | None = None,
    weight_type: WeightType | None = None,
    offset: str | None = None,
    level: float = 0.95,
    impute: Impute = None,
    features: Features = None,
    where: str | None = None,
    by: str | Sequence[str] | None = None,
) -> Fit:
    """Fit a line that outliers cannot drag. `fit.weights` says how much each row counted.

    Args:
        method: mm and lts withstand nearly half the rows being wrong, even in the predictors;
            huber and bisquare withstand outliers in the response.
        coverage: For lts, the share of the rows to fit; by default just over half.
    """
    return run("robust", **locals())


class _RobustEstimate(NamedTuple):
    final: Estimate
    # The high-breakdown first stage, if the method has one.
    initial: Estimate | None
    # The covariance of the coordinates over the squared scale, and its degrees of freedom.
    core: Floats
    df: float
    statistics: dict[str, Any]


def _fit_lts(
    problem: ResistantProblem, coverage: float, intercept: bool, seed: int
) -> _RobustEstimate:
    """Least squares on the rows that the trimmed fit does not reject (Rousseeuw and Leroy,
    1987)."""
    q, y = problem.q, problem.y
    (rank, row_count), half = q.shape, (sum(q.shape) + 1) // 2
    kept_count = int(2 * half - row_count + 2 * (row_count - half) * coverage)
    raw = resistant.trimmed_estimate(q, y, kept_count, seed)
    statistics = {
        "objective": kept_count * np.square(raw.scale * problem.unit),
        "trimmed_to": kept_count,
    }
    compute_factor = partial(
        compute_small_sample_factor, row_count, rank - intercept, coverage, intercept=intercept
    )
    factor = compute_consistency_factor(kept_count / row_count) * compute_factor(reweighted=False)
    if kept_count == row_count:
        factor = np.sqrt(row_count / (row_count - rank))
    raw = raw._replace(scale=raw.scale * factor)
    inliers = np.abs(raw.residuals) <= TRIMMING_CUT * raw.scale
    inverse = np.linalg.pinv(gram(q, inliers), hermitian=True)
    coordinates = raw.coordinates + inverse @ (q @ (inliers * raw.residuals))
    residuals, inlier_count = y - coordinates @ q, int(inliers.sum())
    factor = compute_consistency_factor(inlier_count / row_count)
    if not inliers.all():
        factor *= compute_factor(reweighted=True)
    scale = max(np.sqrt(residuals**2 @ inliers / (inlier_count - 1)) * factor, LEAST_SCALE)
    df = max(inlier_count - rank, 1)
    # The fit chose its rows. The small-sample factor and the halved df are set by simulation.
    inflation = compute_variance_inflation(kept_count / row_count, TRIMMING_CUT)
    core = inverse * (inlier_count - 1) / df * inflation * compute_factor(reweighted=False) ** 2
    return _RobustEstimate(
        Estimate(coordinates, residuals, scale), raw, core, max(df / 2, 1), statistics
    )


def _fit_mm(problem: ResistantProblem, seed: int) -> _RobustEstimate:
    q, y = problem.q, problem.y
    initial = resistant.s_estimate(q, y, seed)
    final = resistant.mm_estimate(q, y, initial)
    core = np.eye(len(q))
    if initial.scale > 1e3 * LEAST_SCALE:
        variance = resistant.m_variance(final, PSI["mm"], len(q))
        sandwich = resistant.mm_covariance(q, final, initial)
        core = resistant.floor_sandwich(sandwich, q, compute_leverages(q), variance)
    # Satterthwaite's degrees of freedom for a sandwich whose predictors have a normal's kurtosis.
    return _RobustEstimate(final, initial, core, max((len(y) - len(q)) / 3, 1), {})


def _fit_m(problem: ResistantProblem, method: str) -> _RobustEstimate:
    q, y, start = problem.q, problem.y, np.zeros(len(problem.q))
    if problem.winsorized and method != "huber":
        # This reference does not fit a level whose responses are all extreme.
        start = resistant.m_estimate(q, y, start, PSI["huber"], resistant.median_scale).coordinates
    final = resistant.m_estimate(q, y, start, PSI[method], resistant.median_scale)
    core = resistant.m_variance(final, PSI[method], len(q)) * np.eye(len(q))
    # A redescending fit can lower its own scale by rejecting rows. The half is set by simulation.
    df = (len(y) - len(q)) / (1 if method == "huber" else 2)
    return _RobustEstimate(final, None, core, df, {})


def _estimate(recipe: Recipe, rows: Rows) -> tuple[ResistantProblem, _RobustEstimate, Ints]:
    """Return the problem, its estimate, and the numbers of the rows that the problem omits."""
    problem, method, seed = load_problem(rows, "robust"), recipe["method"], int(recipe["seed"])
    numbers, coverage = problem.row_numbers, recipe["coverage"] or 0.5
    if method in ("huber", "bisquare"):
        return problem, _fit_m(problem, method), numbers[:0]
    problem = screen_extreme_rows(
        less_offset(rows), rows.design.layout, problem, 1 - coverage, seed
    )
    omitted = (
        numbers[:0]
        if len(problem.y) == len(numbers)
        else np.setdiff1d(numbers, problem.row_numbers)
    )
    if method == "mm":
        return problem, _fit_mm(problem, seed), omitted
    return problem, _fit_lts(problem, coverage, rows.design.spec.intercept, seed), omitted


def _list_notes(method: str, outliers: list[int], exact: bool, converged: bool) -> list[Note]:
    notes = []
    if outliers:
        message = (
            f"{counted(len(outliers), 'row')} had little or no weight ({listing(outliers)}, "
            "counting from 0)."
        )
        notes.append(Note("outliers", message))
    if exact:
        message = (
            f"{'Most' if outliers else 'All'} rows lie exactly on the fit, so the scale is zero "
            "and there are no standard errors."
        )
        notes.append(Note("perfect_fit", message, warning=True))
    elif not converged:
        message = "The fit did not converge. Try another method."
        notes.append(Note("not_converged", message, warning=True))
    elif method == "lts":
        message = (
            "The standard errors and p-values are approximate: they are those of least squares on "
            "the accepted rows, widened because the fit chose the rows. For tests, prefer "
            "method='mm'."
        )
        notes.append(Note("approximate_inference", message))
    return notes


def fit_rows(recipe: Recipe, rows: Rows) -> SingleFit:
    rows = rows.repeat_by_frequency()
    problem, (final, initial, core, df, statistics), omitted = _estimate(recipe, rows)
    problem.require_clipping_harmless(final.residuals, "the fit")
    solution, unit, method = problem.solution, problem.unit, recipe["method"]
    names, layout = rows.design.coding.names, rows.design.layout
    # The estimate whose residuals set the rows' weights.
    weighting = initial if initial is not None and method == "lts" else final
    resolution = problem.estimate_resolution(rows.sample(), final.coordinates)
    rank, row_count = problem.q.shape
    # With just half of the other rows on the fit, the scale only creeps toward zero.
    on_fit = np.count_nonzero(np.abs(final.residuals) <= resolution)
    exact = final.scale <= resolution or (final.scale < 1e-6 and 2 * on_fit >= row_count + rank)
    # The fit can pass through `rank` rows, which would then set the median residual.
    has_scale = initial is not None or 2 * rank < row_count
    coefficients = problem.compute_coefficients(final.coordinates[None])
    predictor = Robust(
        *coefficients,
        method,
        np.array(
            coefficients if exact else problem.compute_coefficients(weighting.coordinates[None])
        ),
        (resolution if exact else weighting.scale) * unit,
        plain=hardly_cancels(coefficients.high, solution.sizes, 10 * unit),
        exact=exact,
    )
    if exact:
        outliers = rows.reduce(
            lambda block: row_numbers(block.rows)[
                predictor.compute_weights(block, layout)[0] == 0
            ].tolist()
        )
        outliers = sorted(set(outliers))
    else:
        cutoff = (TRIMMING_CUT if method == "lts" else OUTLIER_CUTOFF) * weighting.scale
        outliers = np.union1d(
            problem.row_numbers[np.abs(weighting.residuals) > cutoff], omitted
        ).tolist()
    scale = 0.0 if exact else final.scale * unit
    unknown = find_unsupported_directions(problem.q, compute_leverages(problem.q))
    covariance = Covariance(
        solution.root, solution.covered, np.array([scale]), np.eye(1), core, unknown
    )
    estimates = estimates_of(
        replace(solution, coefficients=coefficients),
        names,
        covariance=covariance if has_scale and not exact else None,
        df=df,
        level=recipe["level"],
    )
    statistics |= {
        "df_resid": len(problem.y) - solution.rank,
        "rank": solution.rank,
        "sigma": scale,
    }
    statistics |= {"outliers": len(outliers), "converged": final.converged or exact}
    notes = solution_notes(rows, solution, names) + _list_notes(
        method, outliers, exact, final.converged
    )
    notes += list_unsupported_notes(estimates)
    if not has_scale:
        message = (
            f"With {rank} terms for {row_count} rows, the median residual is no estimate of the "
            "scale, so there are no standard errors. Use fewer terms, or method='mm'."
        )
        notes.append(Note("saturated", message, warning=True))
    if initial is None:
        return finish(_title(recipe), recipe, rows, predictor, estimates, [statistics], notes)
    statistics["initial_sigma"] = 0.0 if exact else initial.scale * unit
    fit = finish(_title(recipe), recipe, rows, predictor, estimates, [statistics], notes)
    first = problem.compute_coefficients(initial.coordinates[None]).high[0].tolist()
    return replace(fit, tables={"initial": {"term": names, "estimate": first}})


def _title(recipe: Recipe) -> str:
    return f"Robust regression ({_NAMES[recipe['method']]})"


def _specify(recipe: Recipe, source: Source) -> Spec:
    if recipe["weight_type"] == "sampling":
        raise BetahatError(
            "weight_type='sampling' does not apply to robust, whose weights scale the residuals. "
            "Use quantile, or erm with loss='huber'."
        )
    require_choice("method", recipe["method"], get_args(Method))
    require_count("seed", recipe["seed"], 0)
    if (coverage := recipe["coverage"]) is not None:
        if recipe["method"] != "lts":
            raise BetahatError(f"coverage requires method='lts', got method={recipe['method']!r}.")
        if type(coverage) is bool or not (
            isinstance(coverage, int | float) and 0.5 <= coverage <= 1
        ):
            raise BetahatError(f"coverage must be in [0.5, 1], got {coverage!r}.")
    return formula_spec(recipe.formula, recipe.options, source)


MODEL = Model(_specify, on_rows(fit_rows), _title)
