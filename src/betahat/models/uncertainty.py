"""The covariance of a least-squares solution, in the kind that the options ask for."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from betahat.core.arrays import Floats, Mask
from betahat.core.errors import BetahatError, counted, listing, require_choice, require_count
from betahat.core.notes import Note
from betahat.design.rows import Rows
from betahat.numerics import sandwich
from betahat.numerics.block import Passes
from betahat.numerics.cholesky import row_norms
from betahat.numerics.combinations import extract_columns
from betahat.numerics.fixed_effects import CountingPasses, FixedEffects
from betahat.numerics.sandwich_validity import (
    approximate_coverage,
    find_isolated_directions,
    predict_coverage,
)
from betahat.numerics.solution import Solution
from betahat.results.estimates import Covariance
from betahat.results.recipe import Recipe

StandardErrors = Literal["classical", "HC0", "HC1", "HC2", "HC3", "newey_west"]
_LEVERAGE_POWERS = {"HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}
_FEW_CLUSTERS = 10
_MIN_COVERAGE = 0.88
# An approximate coverage below this is computed exactly, if the problem is small enough.
_SCREENING_COVERAGE = 0.93
# Predicting the coverage takes rows x columns^2 operations on the dense design.
_MAX_COVERAGE_WORK = 1 << 22
_MAX_APPROXIMATED_TERMS = 8


def check_error_options(recipe: Recipe) -> None:
    require_choice("se", recipe["se"], ("classical", *_LEVERAGE_POWERS, "newey_west"))
    if recipe["se"] == "classical" and recipe["weight_type"] == "sampling":
        raise BetahatError(
            "se='classical' is not valid with weight_type='sampling'. Leave se out for HC1."
        )
    if recipe["lags"] is not None:
        require_count("lags", recipe["lags"], 0)
        if recipe["se"] != "newey_west":
            raise BetahatError("lags= applies only to se='newey_west'.")
    if recipe["cluster"] and recipe["se"] not in ("classical", "HC0", "HC1"):
        raise BetahatError(
            f"cluster= cannot be combined with se={recipe['se']!r}. Leave se out for the "
            "usual CR1 errors."
        )
    if isinstance(recipe["cluster"], list) and len(recipe["cluster"]) > 3:
        raise BetahatError(f"cluster accepts at most 3 columns, got {listing(recipe['cluster'])}.")
    if recipe["se"] == "newey_west" and recipe["weight_type"] == "frequency":
        raise BetahatError(
            "se='newey_west' needs one observation in each row, so weight_type='frequency' does "
            "not apply."
        )


@dataclass(frozen=True)
class Uncertainty:
    covariance: Covariance
    label: str
    # The degrees of freedom of tests, if the dispersion is estimated.
    df: int
    notes: list[Note] = field(default_factory=list)
    clusters: int | None = None


@dataclass(frozen=True)
class _Sandwich:
    meat: Floats
    label: str
    df: int
    # For each way in which rows form independent units: its keys, its own meat, and the
    # small-sample factor in that meat. Without keys, a unit is a row.
    parts: list[tuple[dict[str, int], Floats, float]]
    notes: list[Note] = field(default_factory=list)
    cluster_count: int | None = None


@dataclass(frozen=True)
class _Problem:
    recipe: Recipe
    rows: Rows
    passes: Passes
    solution: Solution
    scores: sandwich.Scores

    @property
    def df(self) -> int:
        return self.rows.observation_count - self.solution.rank

    def count_effective(self, passes: CountingPasses) -> tuple[FixedEffects, int, int, list[Note]]:
        """The singletons; and n and k for a small-sample factor, with a note if they differ from
        the number of observations and the rank."""
        total, rank = self.rows.observation_count, self.solution.rank
        effects, counts = passes.effects.remove_singletons(self.passes, passes.counts)
        count = int(counts[0].counts.sum()) if counts else total
        parameters = effects.count_parameters(self.solution, counts, total - count)
        omitted = [
            counted(number, noun) + qualifier
            for number, noun, qualifier in (
                (total - count, "singleton row", ""),
                (rank - (total - count) - parameters, "level", " nested in the clusters"),
            )
            if number > 0
        ]
        message = f"The standard errors' small-sample factor leaves out {' and '.join(omitted)}."
        return effects, count, parameters, [Note("absorbed", message)] * bool(omitted)


def _build_clustered(problem: _Problem, clusters: dict[str, int]) -> _Sandwich:
    """Several keys combine by inclusion and exclusion (Cameron, Gelbach and Miller, 2011), each
    part with its own factor G/(G-1)."""
    design, subsets = problem.rows.design, sandwich.list_key_subsets(clusters)
    passes = CountingPasses(problem.passes, FixedEffects.of(design.layout, clusters))
    meats, seen = zip(*sandwich.clustered(passes, problem.scores, clusters), strict=True)
    effects, count, parameters, notes = problem.count_effective(passes)
    if count < problem.rows.observation_count:
        seen = tuple(effects.count_clusters(problem.passes, subsets))
    names, fewest = " and ".join(node.label for node in design.spec.keys["cluster"]), min(seen)
    if fewest < 2:
        raise BetahatError(
            f"Clustering by {names} needs at least two clusters, and the rows in use have one."
        )
    factor = 1 if problem.recipe["se"] == "HC0" else (count - 1) / max(count - parameters, 1)
    parts = [
        (keys, meat * (own := factor * groups / (groups - 1)), own)
        for keys, meat, groups in zip(subsets, meats, seen, strict=True)
    ]
    if fewest < _FEW_CLUSTERS:
        message = f"With only {fewest} clusters, clustered errors tend to be too small."
        notes.append(Note("few_clusters", message))
    sizes = " and ".join(f"{groups:,}" for groups in seen[: len(clusters)])
    return _Sandwich(
        np.sum([(-1) ** (len(keys) + 1) * meat for keys, meat, _ in parts], axis=0),
        f"clustered ({names}: {sizes} clusters)",
        fewest - 1,
        parts[: len(clusters)],
        notes,
        fewest,
    )


def _build_newey_west(problem: _Problem) -> _Sandwich:
    count, given = problem.rows.tally.used, problem.recipe["lags"]
    # Newey and West's (1994) rule of thumb.
    lags = int(4 * (count / 100) ** (2 / 9)) if given is None else int(given)
    if lags >= count:
        raise BetahatError(f"lags={lags} must be less than the number of rows, {count:,}.")
    meat = sandwich.newey_west(problem.passes, problem.scores, lags)
    # The scores sum to zero, which biases their autocovariances (Kiefer and Vogelsang, 2005).
    bias = 1 - lags / count
    return _Sandwich(meat, f"Newey-West ({lags} lags)", problem.df, [({}, meat, bias)])


def _build_heteroscedastic(problem: _Problem) -> _Sandwich:
    kind, factor, notes = problem.recipe["se"], 1.0, list[Note]()
    if _LEVERAGE_POWERS[kind] and len(problem.solution.absorbed) > 1:
        raise BetahatError(
            f"se={kind!r} needs leverages, which are not computed for several many-level "
            "factors. Use 'HC1' or cluster=."
        )
    counting = CountingPasses(problem.passes, FixedEffects.of(problem.rows.design.layout, {}))
    found = sandwich.heteroscedastic(
        counting if kind == "HC1" else problem.passes, problem.scores, _LEVERAGE_POWERS[kind]
    )
    if kind == "HC1":
        _, count, parameters, notes = problem.count_effective(counting)
        factor = count / max(count - parameters, 1)
    if len(found.lone_rows):
        message = (
            f"Rows with leverage 1 ({listing(found.lone_rows.tolist())}, counting from 0) are "
            f"fitted exactly whatever their response, so the {kind} standard error of any term "
            "that depends on them is undefined."
        )
        notes.append(Note("leverage_one", message, warning=True))
    meat = found.meat * factor
    return _Sandwich(meat, kind, problem.df, [({}, meat, factor)], notes)


def _describe_isolated(problem: _Problem, covariance: Covariance, unit: str) -> list[Note]:
    """Only a term outside the factors is a warning: their levels are seldom of interest."""
    coding, unknown = problem.rows.design.coding, replace(covariance, meat=None, scale=np.ones(1))
    is_null = np.zeros(len(coding.names), bool)
    is_null[covariance.covered] = np.isnan(unknown.errors(covariance.root))
    if not (terms := [term for term in coding.terms if is_null[term.columns].any()]):
        return []
    message = (
        f"Some estimates of {listing([term.label for term in terms])} depend on a single {unit}, "
        "whose variance no residual can show, so they have no standard error or test."
    )
    is_warning = any(term.numbers or (term.factors and term.width == 1) for term in terms)
    return [Note("single_cluster" if unit == "cluster" else "leverage_one", message, is_warning)]


def _find_concentrated_terms(problem: _Problem, covariance: Covariance, found: _Sandwich) -> Mask:
    """Among the covered terms outside wide factors, those that few units may determine: the ones
    with the heaviest tails in a sample, such as a rare indicator."""
    design, sample = problem.rows.design, problem.rows.sample()
    narrow = [
        t.columns for t in design.coding.terms if t.variables and (not t.factors or t.width < 4)
    ]
    columns = np.intersect1d(np.r_[(slice(0), *narrow)].astype(int), covariance.covered)[:256]
    sample = sample.take(slice(None, None, sample.size // 2048 + 1))
    values = extract_columns(sample, design.layout, columns)
    values -= values.mean(axis=0)
    shares = np.square(values / row_norms(values.T))
    kurtoses = np.nan_to_num(len(values) * np.square(shares).sum(axis=0), nan=1e9)
    # An indicator of a share p of the units has a kurtosis near 1/p, and needs about ten of them.
    unit_count = min(found.cluster_count or np.inf, len(values))
    order = np.argsort(-kurtoses)[:_MAX_APPROXIMATED_TERMS]
    return np.isin(covariance.covered, columns[order[15 * kurtoses[order] > unit_count]])


def _describe_low_coverage(
    problem: _Problem, found: _Sandwich, covariance: Covariance, unit: str
) -> list[Note]:
    errors, root = covariance.errors(covariance.root), covariance.root
    tested, is_low = errors > 0, np.zeros(len(errors), bool)
    is_small = problem.rows.tally.used * root.shape[1] ** 2 <= _MAX_COVERAGE_WORK
    checked = tested if is_small else tested & _find_concentrated_terms(problem, covariance, found)
    # With many units for each column, the other columns' leverage is negligible.
    unit_count = found.cluster_count or problem.rows.tally.used
    can_screen = not is_small or unit_count >= 25 * root.shape[1]
    power = _LEVERAGE_POWERS.get(problem.recipe["se"], 0)
    for keys, meat, factor in found.parts:
        if len(found.parts) > 1:
            # The subtraction of intersections can leave a variance that is near zero by chance.
            is_low |= errors < replace(covariance, meat=meat).errors(root) / 2
        if checked.any():
            arguments = problem.passes, problem.scores, keys, root[checked]
            coverage = approximate_coverage(*arguments, power, found.df) if can_screen else None
            if coverage is None or (is_small and coverage.min() < _SCREENING_COVERAGE):
                coverage = predict_coverage(*arguments, factor, power, found.df)
            is_low[checked] |= coverage < _MIN_COVERAGE
    if not is_low.any():
        return []
    names = [problem.rows.design.coding.names[i] for i in covariance.covered[is_low]]
    message = (
        f"The standard errors of {listing(names)} depend on very few {unit}s, so their intervals "
        "are likely too narrow and their p-values too small."
    )
    return [Note("low_coverage", message, warning=names != ["Intercept"])]


def uncertainty(
    recipe: Recipe, rows: Rows, passes: Passes, solution: Solution, scale: Floats
) -> Uncertainty:
    """`scale` is each response's standard deviation at weight 1: zero for a perfect fit."""
    kind, clusters = recipe["se"], rows.keys("cluster")
    scores = sandwich.Scores(solution.whitening, np.where(scale > 0, scale, 1.0))
    problem = _Problem(recipe, rows, passes, solution, scores)
    classical = Covariance(solution.root, solution.covered, scale, solution.residual_correlation)
    if (kind == "classical" and not clusters) or problem.df <= 0 or not solution.root.size:
        return Uncertainty(classical, "classical", problem.df)
    if clusters:
        found = _build_clustered(problem, clusters)
    else:
        found = (_build_newey_west if kind == "newey_west" else _build_heteroscedastic)(problem)
    isolated = np.hstack(
        [find_isolated_directions(passes, scores, keys, meat) for keys, meat, _ in found.parts]
    )
    covariance = replace(
        classical,
        meat=found.meat,
        unknown=isolated if isolated.size else None,
        variance_floor=1e-13 * max(1.0, float(found.meat.diagonal().max())),
        cluster_count=found.cluster_count,
    )
    unit, notes = "cluster" if clusters else "row", found.notes
    if isolated.size and all(note.kind != "leverage_one" for note in notes):
        notes += _describe_isolated(problem, covariance, unit)
    notes += _describe_low_coverage(problem, found, covariance, unit)
    return Uncertainty(covariance, found.label, found.df, notes, found.cluster_count)
