"""Principal components, of the columns themselves or in a kernel's space."""

from dataclasses import replace
from numbers import Real
from typing import Any, Literal, cast

import numpy as np

from betahat.core import limits
from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError, listing, require_choice, require_count
from betahat.core.notes import Note
from betahat.data.folds import mixed
from betahat.data.source import Source
from betahat.design.rows import Rows
from betahat.design.spec import Spec, formula_spec
from betahat.design.weights import WeightType
from betahat.models.linear_fits import finish
from betahat.models.registry import Impute, Model, fitting, on_rows, run
from betahat.models.tuning import sample_of
from betahat.numerics.block import Block, add_each, row_numbers
from betahat.numerics.layers import Encoder, Layer, affine, similarities, through
from betahat.numerics.samples import Covariances, Sample
from betahat.numerics.units import Units
from betahat.results.components import Components, Encoding
from betahat.results.estimates import Estimates
from betahat.results.plain import fields_of
from betahat.results.recipe import Recipe

_TITLES = {
    "pca": "Principal components",
    "kernel_pca": "Kernel principal components",
    "autoencoder": "Autoencoder",
}
# Leaves room to sum the squares of many rows.
_LARGEST_DEVIATION = 1e140
SHARED = """
        formula: The columns, after a '~', such as "~ height + weight" or "~ .".
        scale: Standardise the columns first.
"""


@fitting(SHARED)
def pca(
    formula: str,
    data: Any,
    *,
    components: float | None = None,
    scale: bool = True,
    weights: str | None = None,
    weight_type: WeightType | None = None,
    impute: Impute = None,
    where: str | None = None,
) -> Components:
    """Find the directions in which the rows vary most.

    Args:
        components: Their number, or a share of the variance such as 0.9; by default all.
    """
    return cast(Components, run("pca", **locals()))


@fitting(SHARED)
def kernel_pca(
    formula: str,
    data: Any,
    *,
    components: float = 2,
    kernel: Literal["rbf", "polynomial"] = "rbf",
    gamma: float | None = None,
    degree: int = 2,
    landmarks: int = 1000,
    scale: bool = True,
    seed: int = 0,
    weights: str | None = None,
    weight_type: WeightType | None = None,
    impute: Impute = None,
    where: str | None = None,
) -> Components:
    """Find curved components: those of the rows' similarities to one another.

    Args:
        components: Their number, or a share of the variance such as 0.9.
        kernel: `exp(-gamma*|a - b|^2)`, or `(1 + gamma*a.b)^degree`.
        gamma: By default one over the columns' total variance.
        degree: For the polynomial kernel.
        landmarks: With more rows than this, a random sample stands for them (Nystrom's method).
    """
    return cast(Components, run("kernel_pca", **locals()))


def get_bessel_factor(rows: Rows) -> float:
    return rows.observation_count / (rows.observation_count - 1)


def standardiser(recipe: Recipe, rows: Rows, sample: Sample) -> tuple[Encoder, list[Note]]:
    """With no layers yet, and in the data's units. Standard deviations have divisor n - 1."""
    varies, exponents = sample.variances > 0, sample.units.columns
    if not varies.any():
        raise BetahatError(
            "Every column is constant in the rows in use, so there are no components."
        )
    means = np.ldexp(sample.means, exponents)
    scales = np.ldexp(sample.scales(True) * np.sqrt(get_bessel_factor(rows)), exponents)
    if recipe["scale"] is not None and not recipe["scale"]:
        largest = int(np.argmax(scales * varies))
        if not 1 / _LARGEST_DEVIATION < scales[largest] < _LARGEST_DEVIATION:
            raise BetahatError(
                f"With scale=False, the variances are outside the range of float64: "
                f"{rows.design.coding.names[1 + largest]!r} has a standard deviation of "
                f"{scales[largest]:.3g}. Rescale the columns, or use scale=True."
            )
        # A kernel must not see a constant column's rounding, which may dwarf the other columns.
        is_hidden = ~varies & (recipe.model == "kernel_pca")
        scales = np.where(is_hidden, np.clip(np.abs(means) / scales[largest], 1, 1e300), 1.0)
    constant = [rows.design.coding.names[1 + i] for i in np.flatnonzero(sample.variances == 0)]
    notes = [
        Note("constant", f"{listing(constant)} is constant, and has no part in the components.")
    ]
    return Encoder(means, scales, []), notes * bool(constant)


def convert_scales(standard: Encoder, sample: Sample) -> Floats:
    """The encoder's scales in the sample's working units. A constant column's is infinite."""
    return np.where(sample.variances > 0, np.ldexp(standard.scales, -sample.units.columns), np.inf)


def _is_share(components: Any) -> bool:
    return components is not None and 0 < components < 1


def _leading(
    recipe: Recipe, rows: Rows, sample: Sample, scales: Floats
) -> tuple[Floats, dict[str, Any]]:
    """The directions that were asked for, and the table of the variances."""
    wanted = recipe["components"]
    count = None if wanted is None or _is_share(wanted) else int(wanted)
    values, vectors = sample.spectrum(scales, count and max(count, 20))
    shares = values / (sample.variances / scales**2).sum()
    if _is_share(wanted):
        count = min(int(np.searchsorted(np.cumsum(shares), wanted - 1e-12)) + 1, len(values))
    elif (count or 0) > len(values):
        raise BetahatError(
            f"components={count} is more than the {len(values)} directions in which the rows vary."
        )
    return vectors[:, :count], {
        "component": list(range(1, len(values) + 1)),
        "variance": (values * get_bessel_factor(rows)).tolist(),
        "share": shares.tolist(),
        "cumulative": np.cumsum(shares).tolist(),
    }


def joint_covariances(
    rows: Rows, sample: Sample, standard: Encoder, layers: list[Layer]
) -> Covariances:
    """Of the layers' outputs, as columns, and the standardised predictors, as responses."""
    layout, widest = rows.design.layout, replace(standard, layers=layers).widest
    weight_exponent, varies = sample.units.weight, sample.variances > 0

    def summarise(block: Block) -> tuple[Any, ...]:
        total: tuple[Any, ...] = (0.0, 0.0, 0.0)
        for piece in block.pieces(widest // 2):
            x, weights = standard.standardised(piece, layout), piece.weighted(np.ones(piece.size))
            weights = np.ldexp(weights, -weight_exponent)
            both = np.hstack([through(layers, x), x * varies])
            rooted = both * np.sqrt(weights)[:, None]
            total = add_each(total, (weights.sum(), weights @ both, rooted.T @ rooted))
        return total

    weight, sums, products = rows.reduce(summarise, add_each)
    means = sums / weight
    matrix, count = products / weight - np.outer(means, means), len(means) - len(standard.means)
    units = Units(np.zeros(count, int), np.zeros(len(varies), int), weight_exponent)
    return Covariances(rows.tally.used, weight, True, count, means, matrix, units)


def correlations(joint: Covariances, directions: Floats) -> Floats:
    """Of each direction's scores with each response."""
    lengths = np.sqrt(np.einsum("ij,ij->j", directions, joint.times(directions)))
    sizes = np.sqrt(joint.matrix.diagonal()[joint.count :])
    return directions.T @ joint.with_responses / np.outer(lengths, np.where(sizes > 0, sizes, 1))


def components_fit(
    recipe: Recipe,
    rows: Rows,
    predictor: Encoding,
    loadings: Floats,
    path: dict[str, Any],
    notes: list[Note],
) -> Components:
    prefix = {"pca": "pc", "kernel_pca": "kpc", "autoencoder": "code"}[recipe.model]
    names = [f"{prefix}{i + 1}" for i in range(len(loadings))]
    estimates = Estimates(rows.design.coding.names[1:], loadings, key_name="component", keys=names)
    figures: dict[str, Any] = {"components": len(names)}
    if "cumulative" in path:
        figures["variance_share"] = path["cumulative"][len(names) - 1]
    fit = Components(
        **fields_of(
            finish(_TITLES[recipe.model], recipe, rows, predictor, estimates, [figures], notes)
        )
    )
    return replace(fit, design=replace(fit.design, outputs=tuple(names)), tables={"path": path})


def _linear(recipe: Recipe, rows: Rows) -> Components:
    sample = sample_of(rows)
    standard, notes = standardiser(recipe, rows, sample)
    vectors, path = _leading(recipe, rows, sample, convert_scales(standard, sample))
    predictor = Encoding(standard.means, standard.scales, [affine(vectors)], [affine(vectors.T)])
    return components_fit(recipe, rows, predictor, vectors.T, path, notes)


def _landmarks(recipe: Recipe, rows: Rows, standard: Encoder) -> Floats:
    """The rows whose numbers hash lowest: a random sample, whatever the blocks."""
    count, seed, layout = int(recipe["landmarks"]), int(recipe["seed"]), rows.design.layout

    def some(block: Block) -> tuple[Any, Floats]:
        keys = mixed(row_numbers(block.rows), seed)
        places = np.argsort(keys)[:count]
        return keys[places], standard.standardised(block.take(places), layout)

    def merge(a: tuple[Any, Floats], b: tuple[Any, Floats]) -> tuple[Any, Floats]:
        places = np.argsort(keys := np.append(a[0], b[0]))[:count]
        return keys[places], np.vstack([a[1], b[1]])[places]

    return np.ascontiguousarray(rows.reduce(some, merge)[1])


def _way_back(scores: Floats, rows: Floats) -> list[Layer]:
    """Kernel ridge regression of the landmarks on their scores (Bakir, Weston and Scholkopf,
    2004), with the penalty that does best when each is left out."""
    layer = {"kernel": "rbf", "landmarks": scores, "gamma": 1 / (scores.var(axis=0).sum() or 1)}
    values, vectors = np.linalg.eigh(similarities(layer, scores))
    effects = vectors.T @ rows

    def solved(penalty: float) -> tuple[float, Floats]:
        inverses = 1 / (np.maximum(values, 0) + penalty)
        weights = vectors @ (effects * inverses[:, None])
        return float(((weights / (vectors**2 @ inverses)[:, None]) ** 2).sum()), weights

    return [layer, affine(min(map(solved, np.geomspace(1e-6, 10, 8)), key=lambda pair: pair[0])[1])]


def _kernel(recipe: Recipe, rows: Rows) -> Components:
    """Scholkopf, Smola and Muller (1998), on the span of the landmarks (Williams and Seeger, 2001).
    That is exact when every row is one."""
    rows.remember()
    sample = sample_of(rows)
    standard, notes = standardiser(recipe, rows, sample)
    landmarks = _landmarks(recipe, rows, standard)
    total = (sample.variances / convert_scales(standard, sample) ** 2).sum()
    total *= get_bessel_factor(rows)
    layer = {"kernel": recipe["kernel"], "landmarks": landmarks, "degree": int(recipe["degree"])}
    layer["gamma"] = float(recipe["gamma"] or 1 / total)
    values, vectors = np.linalg.eigh(similarities(layer, landmarks))
    kept = values > 1e-13 * values[-1]
    whitening = vectors[:, kept] / np.sqrt(values[kept])
    joint = joint_covariances(rows, sample, standard, [layer, affine(whitening)])
    directions, path = _leading(recipe, rows, joint, np.ones(joint.count))
    loadings = correlations(joint, directions)
    signs = np.sign(loadings[np.arange(len(loadings)), np.abs(loadings).argmax(axis=1)])
    directions = directions * np.where(signs, signs, 1)
    forward = [layer, affine(whitening @ directions, -joint.means @ directions)]
    if len(landmarks) < sample.rows:
        notes.append(Note("landmarks", f"The kernel is approximated from {len(landmarks):,} rows."))
    backward = _way_back(through(forward, landmarks[:400]), landmarks[:400])
    predictor = Encoding(standard.means, standard.scales, forward, backward)
    return components_fit(recipe, rows, predictor, loadings * signs[:, None], path, notes)


def columns_spec(recipe: Recipe, source: Source) -> Spec:
    components = recipe["components"]
    if components is not None and not (isinstance(components, Real) and _is_share(components)):
        require_count("components", components)
    spec = formula_spec(recipe.formula, recipe.options, source, responses=False)
    if not spec.terms or spec.offsets:
        raise BetahatError("Give the columns as terms, as in '~ height + weight'.")
    if not spec.intercept:
        raise BetahatError(
            f"{recipe.model} always centres its columns. Remove '0 +' or '- 1' from the formula."
        )
    return spec


def _specify(recipe: Recipe, source: Source) -> Spec:
    if recipe.model == "kernel_pca":
        require_choice("kernel", recipe["kernel"], ("rbf", "polynomial"))
        require_count("landmarks", recipe["landmarks"], 2, limits.LANDMARKS)
        require_count("degree", recipe["degree"], 1, 20)
        require_count("seed", recipe["seed"], 0)
        gamma = recipe["gamma"]
        if recipe["kernel"] != "polynomial" and recipe["degree"] != 2:
            raise BetahatError(
                f"degree={recipe['degree']!r} requires kernel='polynomial', got "
                f"kernel={recipe['kernel']!r}."
            )
        is_number = isinstance(gamma, Real) and not isinstance(gamma, bool)
        if gamma is not None and not (is_number and 0 < float(gamma) < np.inf):
            raise BetahatError(f"gamma must be a number above 0, not {gamma!r}.")
    return columns_spec(recipe, source)


MODEL = Model(
    _specify,
    on_rows(lambda recipe, rows: (_linear if recipe.model == "pca" else _kernel)(recipe, rows)),
    lambda recipe: _TITLES[recipe.model],
)
