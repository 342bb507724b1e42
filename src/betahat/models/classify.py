"""Classification by linear outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, Literal, get_args

import numpy as np

from betahat.core import limits
from betahat.core.arrays import Floats, Ints
from betahat.core.errors import BetahatError, listing, require_choice, require_count
from betahat.core.notes import Note
from betahat.data.source import Source
from betahat.design.rows import Rows
from betahat.design.spec import Spec, formula_spec
from betahat.design.weights import WeightType
from betahat.models import glm
from betahat.models.glm_options import require_two_classes
from betahat.models.likelihood import (
    describe_small_strata_bias,
    finite_estimates,
    information_criteria,
    minimum_of,
    outcome_notes,
    require_one_response,
)
from betahat.models.linear_fits import estimates_of, finish, require_solvable, solution_notes
from betahat.models.registry import Features, Impute, Model, fitting, on_rows, run
from betahat.numerics import doubled, rules
from betahat.numerics.block import Block, Mapped
from betahat.numerics.combinations import combine, plain_combination
from betahat.numerics.doubled import Doubled
from betahat.numerics.families import Binomial
from betahat.numerics.least_squares import least_squares
from betahat.numerics.losses import CrossEntropy, Deviance
from betahat.numerics.minimising import minimise
from betahat.numerics.parts import Chosen, Parts
from betahat.results.classes import Classifier, Method, class_names
from betahat.results.estimates import Covariance, Estimates
from betahat.results.fit import Fit
from betahat.results.generalised import Generalised
from betahat.results.recipe import Recipe
from betahat.results.single import SingleFit
lazy from betahat.models.tree import class_trees

_TITLES = {
    "logistic": "Logistic classifier",
    "threshold": "Regression and threshold",
    "multi_response": "Multi-response regression",
    "pairwise": "Pairwise classifier",
}
_NO_CUTS = (np.zeros(0), np.zeros(0, np.int64))


@fitting()
def classify(
    formula: str,
    data: Any,
    *,
    method: Method = "logistic",
    base: Literal["ols", "logistic", "model_tree"] = "ols",
    min_bucket: int | None = None,
    positive: str | None = None,
    weights: str | None = None,
    weight_type: WeightType | None = None,
    firth: bool = False,
    max_iterations: int | None = None,
    level: float = 0.95,
    impute: Impute = None,
    features: Features = None,
    where: str | None = None,
    by: str | Sequence[str] | None = None,
) -> Fit:
    """Learn to predict a label of any type.

    Args:
        formula: The class and the terms, such as "species ~ length + width".
        method: Logistic or multinomial regression; a cut on the regression of a 0/1 class; one
            regression for each class; or one for each pair of classes, and a vote.
        base: What is fitted: ols; for pairwise also logistic; for multi_response also model_tree,
            which fills gaps.
        min_bucket: For threshold, use Holte's OneR with this least bucket, in place of one cut.
        positive: Of two classes, the one coded 1; by default the last.
        firth: For two classes, use Firth's method, whose estimates are finite under separation.
        max_iterations: For logistic; by default 100.
    """
    return run("classify", **locals())


@dataclass(frozen=True)
class _Learnt:
    coefficients: Doubled
    estimates: Estimates
    notes: list[Note]
    figures: dict[str, Any] = field(default_factory=dict)
    rule: tuple[Floats, Ints] = _NO_CUTS
    plain: bool = False


def _class_of(block: Block) -> Ints:
    return block.columns[-1]


def _labels(rows: Rows) -> list[Any]:
    """The classes in their own type, or by name where JSON has no such type."""
    levels = rows.design.responses[0].levels
    assert levels is not None
    return levels.names if levels.values.dtype.kind == "M" else levels.values.tolist()


def _logistic(recipe: Recipe, rows: Rows) -> _Learnt:
    labels, names = _labels(rows), rows.design.coding.names
    is_sampled = recipe["weight_type"] == "sampling"
    if len(labels) == 2:
        options = {"family": "binomial", "se": "HC1" if is_sampled else "classical"}
        fit = glm.fit_rows(replace(recipe, options=recipe.options | options), rows)
        assert isinstance(fit.predictor, Generalised)
        notes = [note for note in fit.notes if note not in rows.notes()]
        figures = {name: value for name, value in fit.figures[0].items() if name != "dispersion"}
        return _Learnt(
            Doubled(fit.predictor.coefficients, fit.predictor.corrections),
            fit.estimates,
            notes,
            figures,
            plain=fit.predictor.plain,
        )
    if recipe["firth"]:
        raise BetahatError(f"firth=True is for two classes, and there are {len(labels)}.")
    loss = CrossEntropy(len(labels))
    minimum = minimum_of(rows, rows, loss, glm.iteration_limit(recipe))
    notes = outcome_notes(
        rows,
        minimum,
        "Its predicted classes are still usable. For estimates, drop those terms or merge classes.",
    )
    notes += describe_small_strata_bias(rows, minimum.first.rank, rows.observation_count)
    covariance, columns, last = None, minimum.columns, minimum.outcome.last
    if is_sampled:
        message = "With sampling weights, a multinomial fit has no standard errors."
        notes.append(Note("sampling", message))
    elif columns is not None and last.step is not None:
        whitened = np.kron(np.eye(loss.outputs), np.linalg.inv(columns.factor)) @ last.detail[0]
        root = columns.root(columns.factor)
        covariance = Covariance(
            root,
            np.arange(len(names)),
            np.ones(loss.outputs),
            np.eye(loss.outputs),
            whitened @ whitened.T,
        )
    estimates = finite_estimates(
        minimum,
        names,
        covariance=covariance,
        level=recipe["level"],
        key_name="class",
        keys=labels[1:],
    )
    count, rank = rows.observation_count, minimum.first.rank * loss.outputs
    figures = {
        "df_resid": count * loss.outputs - rank,
        "rank": rank,
        "deviance": minimum.value,
    } | information_criteria(-minimum.value / 2, rank, count)
    return _Learnt(
        minimum.coefficients,
        estimates,
        notes,
        figures | {"iterations": minimum.iterations, "converged": minimum.outcome.converged},
    )


def _threshold(recipe: Recipe, rows: Rows) -> _Learnt:
    require_two_classes(rows, "For more than two, use method='multi_response' or 'pairwise'.")
    layout, names = rows.design.layout, rows.design.coding.names
    solution = least_squares(rows, layout)
    limits.require_memory(
        100.0 * rows.tally.used,
        "Sorting every row's output",
        "Use method='logistic', which streams.",
    )
    coefficients = solution.coefficients
    parts = rows.stream(
        lambda block: np.array(
            [
                combine(block, layout, coefficients)[0],
                _class_of(block),
                block.weighted(np.ones(block.size)),
            ]
        )
    )
    outputs, classes, weights = np.hstack(list(parts))
    least = recipe["min_bucket"]
    rule = (
        rules.fewest_errors(outputs, classes, weights)
        if least is None
        else rules.one_rule(outputs, classes, weights, least)
    )
    return _Learnt(
        coefficients,
        estimates_of(solution, names),
        solution_notes(rows, solution, names),
        rule=rule,
    )


def _multi_response(recipe: Recipe, rows: Rows) -> _Learnt:
    """The indicators' moments with the columns are the columns' sums by class, so one pass and one
    factorisation serve every class."""
    labels, names = _labels(rows), rows.design.coding.names
    places, layout = np.arange(len(labels))[:, None], rows.design.layout.with_responses(len(labels))
    solution = least_squares(
        Mapped(rows, lambda block: block.with_responses(1, list(_class_of(block) == places))),
        layout,
    )
    return _Learnt(
        solution.coefficients,
        estimates_of(solution, names, key_name="class", keys=labels),
        solution_notes(rows, solution, names),
    )


def _pairwise(recipe: Recipe, rows: Rows) -> _Learnt:
    design, labels = rows.design, class_names(rows.design)
    layout, pairs, logistic = (
        design.layout,
        list(combinations(range(len(labels)), 2)),
        recipe["base"] == "logistic",
    )
    if (constant := design.coding.constant) is None:
        raise BetahatError("method='pairwise' needs an intercept.")
    parts = None if logistic else Parts(rows, layout, _class_of, len(labels))
    found, lost, unsettled, divergent = [], [], [], []
    for first, second in pairs:
        if parts is None:
            chosen = Chosen(rows, _class_of, (first, second))
            passes = Mapped(
                chosen,
                lambda block: block.with_responses(1, [_class_of(block) == second]),
            )
            minimum = minimise(
                passes, layout, Deviance(Binomial(), "logit"), glm.iteration_limit(recipe)
            )
            found.append(minimum.coefficients)
            lost.append(
                minimum.first.aliased
                | (False if minimum.separated is None else minimum.separated[0])
            )
            divergent += [] if minimum.divergent is None else [minimum.divergent]
            unsettled += [f"{labels[second]} vs {labels[first]}"] * (not minimum.outcome.converged)
            continue
        # The response is the class's place, of which the pair's 0/1 coding is a linear function.
        solution, shift = parts.solve((first, second)), np.zeros(layout.predictors)
        shift[constant.columns] = -first * ~solution.aliased[constant.columns]
        found.append(
            doubled.divide(
                doubled.add(solution.coefficients, Doubled(shift, 0.0)),
                Doubled(float(second - first), 0.0),
            )
        )
        lost.append(solution.aliased)
    coefficients = Doubled(*(np.vstack(half) for half in zip(*found, strict=True)))
    keys, names, notes = [f"{labels[b]} vs {labels[a]}" for a, b in pairs], design.coding.names, []
    if unsettled:
        message = (
            f"There is separation, or the fit did not converge, for {listing(unsettled)}. They "
            "still vote, but their coefficients are not estimates."
        )
        notes.append(Note("separation", message, warning=True))
    elif np.any(lost):
        message = (
            f"{listing([n for n, gone in zip(names, np.any(lost, axis=0), strict=True) if gone])} "
            "is collinear within some pairs of classes, and is left out of those."
        )
        notes.append(Note("aliased", message, warning=True))
    estimates = Estimates(
        names,
        np.where(lost, np.nan, coefficients.high),
        key_name="class",
        keys=keys,
        divergent=np.vstack(divergent) if divergent else None,
    )
    return _Learnt(
        coefficients, estimates, notes, rule=(np.array([0.0 if logistic else 0.5]), _NO_CUTS[1])
    )


_METHODS: dict[str, Callable[[Recipe, Rows], _Learnt]] = {
    "logistic": _logistic,
    "threshold": _threshold,
    "multi_response": _multi_response,
    "pairwise": _pairwise,
}


def _confusion(rows: Rows, predictor: Classifier) -> Floats:
    layout, count = rows.design.layout, len(class_names(rows.design))
    full = layout.expand(predictor.coefficients.T)

    def summarise(block: Block) -> Floats:
        # Only a logistic fit has outputs that are almost never exactly on a boundary.
        outputs = (
            plain_combination(block, layout, full)
            if predictor.method == "logistic"
            else predictor.combination(block, layout)
        )
        return np.bincount(
            _class_of(block) * count + predictor.decide(outputs, count)[0], block.weights, count**2
        )

    return rows.reduce(summarise).reshape(count, count)


def fit_rows(recipe: Recipe, rows: Rows) -> SingleFit:
    require_one_response(rows, "classify")
    names, method = class_names(rows.design), recipe["method"]
    if len(names) < 2:
        require_two_classes(rows, "")
    if len(names) > limits.CLASSES:
        raise BetahatError(
            f"{rows.design.response_names[0]!r} has {len(names):,} classes; the limit is "
            f"{limits.CLASSES}. For a number, use ols; or merge classes with cut() or lump()."
        )
    if recipe["base"] == "model_tree":
        return class_trees(recipe, rows)
    require_solvable(rows)
    rows.remember()
    learnt = _METHODS[method](recipe, rows)
    predictor = Classifier(*learnt.coefficients, method, *learnt.rule, plain=learnt.plain)
    confusion, notes = _confusion(rows, predictor), learnt.notes
    recalls = confusion.diagonal() / confusion.sum(axis=1)
    if (
        method == "multi_response"
        and len(names) > 2
        and (masked := [n for n, recall in zip(names, recalls, strict=True) if recall < 0.1])
    ):
        message = (
            f"The class {listing(masked)} is masked: its output is the largest in under a tenth "
            "of its own rows. Use method='logistic' or 'pairwise'."
        )
        notes.append(Note("masking", message, warning=True))
    figures = learnt.figures | {
        "classes": len(names),
        "accuracy": confusion.trace() / confusion.sum(),
    }
    return finish(_TITLES[method], recipe, rows, predictor, learnt.estimates, [figures], notes)


def _specify(recipe: Recipe, source: Source) -> Spec:
    method = recipe["method"]
    require_choice("method", method, get_args(Method))
    require_choice("base", recipe["base"], ("ols", "logistic", "model_tree"))
    glm.iteration_limit(recipe)
    given = {
        "min_bucket": (recipe["min_bucket"] is not None, "threshold"),
        "base": (
            recipe["base"] != "ols",
            "multi_response" if recipe["base"] == "model_tree" else "pairwise",
        ),
        "firth": (recipe["firth"], "logistic"),
    }
    for option, (used, owner) in given.items():
        if used and method != owner:
            raise BetahatError(f"{option}= applies only to method={owner!r}.")
    if recipe["max_iterations"] is not None and "logistic" not in (method, recipe["base"]):
        raise BetahatError("max_iterations= applies only to method='logistic' or base='logistic'.")
    if recipe["level"] != 0.95 and method != "logistic":
        raise BetahatError(f"level= does not apply to method={method!r}, which has no intervals.")
    if recipe["min_bucket"] is not None:
        require_count("min_bucket", recipe["min_bucket"])
    spec = formula_spec(
        recipe.formula, recipe.options, source, response_kind="class", event=recipe["positive"]
    )
    if spec.offsets:
        raise BetahatError("classify cannot use an offset. Use glm with family='binomial'.")
    return (
        replace(spec, impute=True, lenient=True, intercept=True)
        if recipe["base"] == "model_tree"
        else spec
    )


MODEL = Model(
    _specify,
    on_rows(fit_rows),
    lambda recipe: _TITLES[recipe["method"]],
)
