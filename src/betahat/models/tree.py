"""Model trees: a tree of tests, with a linear model in each leaf."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, cast, get_args

import numpy as np

from betahat.core import limits
from betahat.core.arrays import Floats, Ints
from betahat.core.errors import BetahatError, require_choice
from betahat.data.source import Source
from betahat.design.ordering import by_mean
from betahat.design.rows import Rows
from betahat.design.spec import Spec, formula_spec
from betahat.design.weights import WeightType
from betahat.models.likelihood import require_one_response
from betahat.models.linear_fits import finish
from betahat.models.registry import Features, Impute, Model, fitting, on_rows, run
from betahat.models.tuning import get_range_notes
from betahat.numerics.block import Block
from betahat.numerics.constancy import is_rounding_noise, merge_rounding_ties
from betahat.numerics.shrunk_tree import shrunk_tree
from betahat.numerics.trees import Tree, classic_tree
from betahat.numerics.units import choose_exponents, restore_coefficients, restore_statistic
from betahat.results.classes import class_names
from betahat.results.estimates import Estimates
from betahat.results.plain import fields_of
from betahat.results.predictor import Request
from betahat.results.recipe import Recipe
from betahat.results.single import SingleFit
from betahat.results.tree import ClassTrees, Coding, TreeFit, Trees

Method = Literal["shrunk", "m5p"]
# Of one factor. With more levels, neighbours in the order share an indicator.
_MOST_INDICATORS = 40


@fitting()
def model_tree(
    formula: str,
    data: Any,
    *,
    method: Method = "shrunk",
    smooth: bool = True,
    weights: str | None = None,
    weight_type: WeightType | None = None,
    impute: Impute = "mean",
    features: Features = None,
    where: str | None = None,
    by: str | Sequence[str] | None = None,
) -> TreeFit:
    """Fit a tree with a linear model in each leaf. `fit.rules` has it as rules.

    Args:
        method: Splits that suit linear models, each shrunk toward its parent's; or the classic M5P.
        smooth: Blend each leaf's model with those above it. The printed equations include this.
        impute: Fill missing predictors and unseen levels with training means and modes. With None,
            such rows are dropped.
    """
    return cast(TreeFit, run("model_tree", **locals()))


def loaded(rows: Rows) -> Block:
    """All the rows, as one block."""
    design = rows.design
    for term in design.coding.terms:
        if (term.factors and len(term.variables) > 1) or any(
            v.kind == "sparse" for v in term.variables
        ):
            raise BetahatError(
                f"A tree cannot use {term.label}. It finds interactions itself, and needs dense "
                "columns."
            )
    width = design.layout.width + sum(
        min(g.cells, _MOST_INDICATORS) for g in design.layout.groupings
    )
    if width > limits.TREE_COLUMNS:
        raise BetahatError(
            f"A tree can have {limits.TREE_COLUMNS:,} columns, not {width:,}. Use features=, or "
            "fewer terms."
        )
    is_repeated = design.spec.weight_type == "frequency"
    size = rows.observation_count if is_repeated else rows.source.size or rows.tally.used
    limits.require_memory(
        64.0 * size * (width + 2), "A tree, which holds its rows,", "Fit fewer rows with where=."
    )
    blocks = rows.repeat_by_frequency().reduce(lambda block: [block])
    values = np.hstack([block.values()[1:] for block in blocks])
    codes = [np.concatenate(each) for each in zip(*(block.codes for block in blocks), strict=True)]
    weights = np.concatenate([block.weighted(np.ones(block.size)) for block in blocks])
    return Block(range(len(weights)), list(values), codes=codes, weights=weights)


def _remove_spurious_variation(numbers: Floats, single_values: frozenset[int]) -> None:
    """In place, tie the values that differ only by rounding, and zero each duplicated column."""
    by_total = dict[float, list[Floats]]()
    for value, column in enumerate(numbers, 1):
        column[:] = merge_rounding_ties(column, value in single_values)
        earlier = by_total.setdefault(float(column.sum()), [])
        if any(np.array_equal(column, other) for other in earlier):
            column[:] = 0
        else:
            earlier.append(column)


def _fit_tree(
    x: Floats, y: Floats, weights: Floats, method: str, smooth: bool
) -> tuple[Tree, Ints]:
    """The tree on the columns that vary, with slopes of zero for the others.

    Its models are in the columns' working units, whose exponents are returned too.
    """
    minima, maxima = x.min(axis=1), x.max(axis=1)
    varying = np.flatnonzero(minima < maxima)
    # With no column that varies, the kernels still need one.
    used = varying if len(varying) else np.zeros(1, np.int64)
    exponents = choose_exponents(np.maximum(-minima, maxima))
    if len(used) < len(x) or exponents.any():
        x = np.ldexp(x[used], -exponents[used, None]) * bool(len(varying))
    tree = (classic_tree if method == "m5p" else shrunk_tree)(x, y, weights, smooth)
    features = np.where(tree.features < 0, -1, used[tree.features])
    models = np.zeros((len(tree.models), len(exponents) + 1))
    models[:, np.append(0, 1 + used)] = tree.models
    cuts = np.ldexp(tree.cuts, exponents[features] * (features >= 0))
    return replace(tree, features=features, cuts=cuts, models=models), exponents


def grown(rows: Rows, block: Block, y: Floats, method: str, smooth: bool) -> tuple[Tree, Coding]:
    weights, places, starts = block.weighted(np.ones(block.size)), [], []
    weights = weights / weights.mean()
    response_exponent = choose_exponents(np.abs(y).max())
    y = np.ldexp(y, -response_exponent)
    if is_rounding_noise(np.ptp(y) / 2, y[0], False):
        y = np.full(len(y), y[0])
    for codes, (count, _) in zip(block.codes, rows.design.layout.groupings, strict=True):
        totals = np.bincount(codes, weights, count)
        sums = np.bincount(codes, weights * (y - y.mean()), count)
        # The default trusts a rare level's mean less.
        order = by_mean(sums, totals + 2 * (method != "m5p"))
        places.append(np.argsort(order))
        shares = np.linspace(0, totals.sum(), _MOST_INDICATORS + 2)[1:-1]
        some = np.unique(np.searchsorted(np.cumsum(totals[order]), shares).clip(0, count - 2) + 1)
        starts.append(np.arange(1, count) if count <= _MOST_INDICATORS + 1 else some)
    coding = Coding(places, starts)
    x = np.ascontiguousarray(coding.columns(block, rows.design))
    if not len(x):
        raise BetahatError("A tree needs a term that varies. Add one to the formula.")
    _remove_spurious_variation(x[: rows.design.coding.width - 1], rows.design.layout.single)
    tree, exponents = _fit_tree(x, y, weights, method, smooth)
    models = restore_coefficients(
        tree.models,
        response_exponent - np.append(0, exponents),
        ["Intercept", *coding.names(rows.design)],
    )
    return replace(tree, models=models, limits=np.ldexp(tree.limits, response_exponent)), coding


def fit_rows(recipe: Recipe, rows: Rows) -> TreeFit:
    require_one_response(rows, "model_tree")
    block = loaded(rows)
    y = np.array(block.responses(1)[0])
    tree, coding = grown(rows, block, y, recipe["method"], bool(recipe["smooth"]))
    residuals, weights = y - tree.predict(coding.columns(block, rows.design))[0], block.weights
    assert weights is not None
    exponent, weight_exponent = choose_exponents([np.abs(y).max(), weights.max()])
    y, weights = np.ldexp(y, -exponent), np.ldexp(weights, -weight_exponent)
    unexplained = weights @ np.ldexp(residuals, -exponent) ** 2
    total = weights @ (y - np.average(y, weights=weights)) ** 2
    rss = float(restore_statistic(unexplained, 2 * exponent + weight_exponent))
    names, count = ["Intercept", *coding.names(rows.design)], len(tree.models)
    estimates = Estimates(names, tree.models, key_name="leaf", keys=list(range(1, count + 1)))
    figures = {"leaves": count, "depth": tree.depths().max(), "rss": rss, "deviance": rss}
    figures["r2"] = 1 - unexplained / (total or np.nan)
    predictor, notes = Trees([vars(tree)], [vars(coding)]), get_range_notes(figures)
    fit = finish(_title(recipe), recipe, rows, predictor, estimates, [figures], notes)
    return TreeFit(**fields_of(fit))


def class_trees(recipe: Recipe, rows: Rows) -> SingleFit:
    """Classification by model trees (Frank, Wang, Inglis, Holmes and Witten, 1998)."""
    design, block = rows.design, loaded(rows)
    actual, classes = block.responses(1)[0], class_names(design)
    parts = [grown(rows, block, 1.0 * (actual == i), "shrunk", True) for i in range(len(classes))]
    predictor = ClassTrees([vars(tree) for tree, _ in parts], [vars(coding) for _, coding in parts])
    each = [["Intercept", *coding.names(design)] for _, coding in parts]
    names, keys, values = list(dict.fromkeys(name for own in each for name in own)), [], []
    for label, (tree, _), own in zip(classes, parts, each, strict=True):
        keys += [f"{label}, leaf {i + 1}" for i in range(len(tree.models))]
        values.append(np.zeros((len(tree.models), len(names))))
        values[-1][:, [names.index(name) for name in own]] = tree.models
    estimates = Estimates(names, np.vstack(values), key_name="class", keys=keys)
    right = predictor.score(block, design, estimates, Request()).prediction[0] == actual
    figures = {
        "classes": len(classes),
        "leaves": len(keys),
        "accuracy": np.average(right, weights=block.weights),
    }
    return finish("Multi-response model trees", recipe, rows, predictor, estimates, [figures], [])


def _title(recipe: Recipe) -> str:
    return "Model tree" + " (M5P)" * (recipe["method"] == "m5p")


def _specify(recipe: Recipe, source: Source) -> Spec:
    require_choice("method", recipe["method"], get_args(Method))
    spec = formula_spec(recipe.formula, recipe.options, source)
    if spec.offsets or not spec.intercept:
        raise BetahatError("A tree's models all have an intercept, and no offset.")
    return replace(spec, lenient=spec.impute)


MODEL = Model(_specify, on_rows(fit_rows), _title)
