"""Small networks: one that learns components, and one whose last layer is a linear model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from betahat.core import limits
from betahat.core.arrays import Mask
from betahat.core.errors import BetahatError, require_count
from betahat.core.notes import Note
from betahat.data.source import Source
from betahat.design.features import Step
from betahat.design.rows import Rows, with_rows
from betahat.design.spec import Spec, formula_spec
from betahat.design.weights import WeightType
from betahat.models import classify, components, ols
from betahat.models.features import in_place_of
from betahat.models.registry import Impute, Model, fitting, recipe_of, run
from betahat.models.tuning import sample_of
from betahat.numerics.layers import Encoder, Layer, affine, through
from betahat.numerics.samples import Table
from betahat.numerics.training import require_torch, train
from betahat.results.components import Components, Encoding
from betahat.results.fit import Fit
from betahat.results.recipe import Recipe
from betahat.results.single import SingleFit

_TITLE = "Network with a linear last layer"
_SHARED = """
        steps: How many batches of 256 rows to train on.
"""


@fitting(components.SHARED + _SHARED)
def autoencoder(
    formula: str,
    data: Any,
    *,
    components: int = 2,
    hidden: Sequence[int] = (32, 32),
    steps: int = 2000,
    scale: bool = True,
    seed: int = 0,
    weights: str | None = None,
    weight_type: WeightType | None = None,
    impute: Impute = None,
    where: str | None = None,
) -> Components:
    """Train a network to rebuild each row from a few numbers. It needs the extra `neural`.

    Args:
        components: How many numbers.
        hidden: The widths of the tanh layers on each side of them. With none, the network is
            linear.
    """
    return cast(Components, run("autoencoder", **locals()))


@fitting(_SHARED)
def last_layer(
    formula: str,
    data: Any,
    *,
    hidden: Sequence[int] = (64, 16),
    steps: int = 2000,
    seed: int = 0,
    weights: str | None = None,
    weight_type: WeightType | None = None,
    level: float = 0.95,
    impute: Impute = None,
    where: str | None = None,
) -> Fit:
    """Train a network, then fit its last layer by `ols` or, for a class, by `classify`.

    It needs the extra `neural` to train, but not to predict.

    Args:
        hidden: The widths of the tanh layers. The last one's units become the terms.
    """
    return run("last_layer", **locals())


def _widths(recipe: Recipe) -> list[int]:
    given = [] if recipe["hidden"] is None else recipe["hidden"]
    widths = given if isinstance(given, list) else [given]
    require_count("The number of hidden layers", len(widths), int(recipe.model == "last_layer"), 20)
    return [require_count("hidden", width, 1, limits.BASIS_COLUMNS) for width in widths]


def _inputs(recipe: Recipe, rows: Rows) -> tuple[Table, Encoder, Any, list[Note]]:
    """The third item has the standardised columns that vary, which alone are trained on."""
    table = sample_of(rows, "dense rows")
    assert isinstance(table, Table)
    standard, notes = components.standardiser(recipe, rows, table)
    x = (table.x.T - table.shifted_means) / components.convert_scales(standard, table)
    return table, standard, x.compress(table.variances > 0, axis=1), notes


def _expand_inputs(layer: Layer, varies: Mask) -> Layer:
    """The first layer with zero weights on the constant columns."""
    weights = np.zeros((len(varies), layer["weights"].shape[1]))
    weights[varies] = layer["weights"]
    return layer | {"weights": weights}


def _autoencoder(recipe: Recipe, rows: Rows) -> Components:
    table, standard, x, notes = _inputs(recipe, rows)
    hidden, count = _widths(recipe), int(recipe["components"])
    if count > x.shape[1]:
        raise BetahatError(f"components={count} is more than the {x.shape[1]} columns that vary.")
    bends, size = [True] * len(hidden) + [False], float(np.sqrt(np.mean(x * x)))
    widths = [*hidden, count, *hidden[::-1], x.shape[1]]
    layers = train(
        x / size,
        x / size,
        table.weights,
        widths,
        bends * 2,
        int(recipe["steps"]),
        int(recipe["seed"]),
    )
    layers[0]["weights"] /= size
    layers[-1] = affine(layers[-1]["weights"] * size, layers[-1]["biases"] * size)
    varies = table.variances > 0
    weights, biases = np.zeros((len(layers[-1]["weights"]), len(varies))), np.zeros(len(varies))
    weights[:, varies], biases[varies] = layers[-1]["weights"], layers[-1]["biases"]
    forward = [_expand_inputs(layers[0], varies), *layers[1 : len(bends)]]
    backward = [*layers[len(bends) : -1], affine(weights, biases)]
    joint = components.joint_covariances(rows, table, standard, forward)
    variances = joint.variances * components.get_bessel_factor(rows)
    path = {"component": list(range(1, count + 1)), "variance": variances.tolist()}
    predictor = Encoding(standard.means, standard.scales, forward, backward)
    loadings = components.correlations(joint, np.eye(count))
    fit = components.components_fit(recipe, rows, predictor, loadings, path, notes)
    pieces = np.array_split(x, len(x) // 2048 + 1)
    left = (
        np.concatenate([((own - through(layers, own)) ** 2).sum(axis=1) for own in pieces])
        @ table.shares
    )
    share = 1 - left / ((x * x).sum(axis=1) @ table.shares)
    return replace(fit, figures=[fit.figures[0] | {"variance_share": share}])


def _hidden_units(recipe: Recipe, rows: Rows) -> Step:
    (table, standard, x, _), design = _inputs(recipe, rows), rows.design
    hidden, levels = _widths(recipe), design.responses[0].levels
    if table.rows <= hidden[-1] + 1:
        raise BetahatError(
            f"{table.rows} rows are too few for {hidden[-1]} units in the last hidden layer. "
            "Narrow it with hidden=, or use ols."
        )
    if levels is None:
        y = table.y.T - table.response_means
        y, outputs = y / np.where(y.any(axis=0), np.sqrt(table.shares @ y**2), 1), len(table.y)
    else:
        y, outputs = table.y[0].astype(np.int64), len(levels)
    bends = [True] * len(hidden) + [False]
    layers = train(
        x, y, table.weights, [*hidden, outputs], bends, int(recipe["steps"]), int(recipe["seed"])
    )
    inputs = replace(design, spec=replace(design.spec, responses=(), numbers={}), responses=())
    names = [f"unit{i + 1}" for i in range(hidden[-1])]
    layers[0] = _expand_inputs(layers[0], table.variances > 0)
    return Step.of(inputs, replace(standard, layers=layers[:-1]), names, None)


def _last_layer(recipe: Recipe, spec: Spec, source: Source) -> SingleFit:
    spec = replace(spec, terms=spec.encoded or spec.terms, given={}, intercept=True)
    step = with_rows(source, spec, lambda rows: _hidden_units(recipe, rows))
    spec = in_place_of(spec, spec.terms, spec.inputs, source)

    def use(rows: Rows) -> SingleFit:
        model = ols if rows.design.responses[0].levels is None else classify
        name = "ols" if model is ols else "classify"
        return model.fit_rows(recipe_of(name, recipe.formula, level=recipe["level"]), rows)

    fit = with_rows(source, replace(spec, given={spec.terms[0][0].text: step}), use)
    message = (
        "The units were learnt from these responses: they have no tests or confidence intervals, "
        "and prediction intervals are optimistic."
    )
    # Units that separate the classes, or repeat one another, are what a network is expected to
    # learn.
    notes = [note for note in fit.notes if note.kind not in ("separation", "aliased")]
    untested = ("f", "f_p_value", "aic", "bic", "adj_r2")
    return replace(
        fit,
        title=_TITLE,
        recipe=recipe,
        estimates=replace(fit.estimates, testable=False, is_selected=True),
        figures=[{k: v for k, v in own.items() if k not in untested} for own in fit.figures],
        notes=(*notes, Note("learnt_features", message)),
    )


def _estimate(recipe: Recipe, spec: Spec, source: Source) -> SingleFit:
    if recipe.model == "last_layer":
        return _last_layer(recipe, spec, source)
    return with_rows(source, spec, lambda rows: _autoencoder(recipe, rows))


def _specify(recipe: Recipe, source: Source) -> Spec:
    _widths(recipe)
    require_count("steps", recipe["steps"])
    require_count("seed", recipe["seed"], 0)
    require_torch()
    if recipe.model == "autoencoder":
        require_count("components", recipe["components"])
        return components.columns_spec(recipe, source)
    spec = formula_spec(recipe.formula, recipe.options, source, response_kind="either")
    if not spec.terms or spec.offsets:
        raise BetahatError("last_layer needs terms, and cannot use an offset.")
    if not spec.intercept:
        raise BetahatError(
            "last_layer always has an intercept. Remove '0 +' or '- 1' from the formula."
        )
    return spec


MODEL = Model(_specify, _estimate, lambda recipe: _TITLE)
