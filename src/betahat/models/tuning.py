"""Choosing a step on a model's own path by cross-validation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from betahat.core.arrays import Floats, Ints
from betahat.core.errors import BetahatError, require_choice, require_count
from betahat.core.limits import require_memory
from betahat.core.notes import Note
from betahat.core.threads import ordered_map
from betahat.data.folds import Subset, scattered
from betahat.design.new_rows import Status, new_rows
from betahat.design.rows import Rows, with_rows
from betahat.models.features import with_features
from betahat.models.linear_fits import finish, less_offset
from betahat.models.registry import run
from betahat.numerics.block import Block, Passes, row_numbers
from betahat.numerics.matrices import has_intercept, is_mostly_zeros
from betahat.numerics.parts import moments_by_part
from betahat.numerics.samples import Covariances, Sample, Table, median_basis
from betahat.numerics.units import Rescaling, Units, restore_coefficients, restore_statistic
from betahat.results.estimates import Estimates
from betahat.results.fit import Fit
from betahat.results.linear import Linear
from betahat.results.path import Steps
from betahat.results.recipe import Recipe
from betahat.results.single import SingleFit

Rule = Literal["min", "1se"]
type Form = Literal["covariances", "rows", "dense rows", "either"]
# The rows to train on, and those held out.
type Split = Callable[[], tuple[Sample, Sample]]
_MOST_FOLDS = 1000
_TUNING_DEFAULTS = frozendict(folds=10, rule="min", seed=0)
_MEASURE = sentinel("_MEASURE")


def refuse_unused_tuning(options: Mapping[str, Any], untuned_by: str | None) -> None:
    """`untuned_by` names the option that leaves nothing to cross-validate, if there is one."""
    for name, default in _TUNING_DEFAULTS.items():
        if untuned_by is not None and options[name] != default:
            raise BetahatError(
                f"{name}={options[name]!r} applies only to cross-validation, which does not run "
                f"with {untuned_by}={options[untuned_by]!r}. Remove one of the two."
            )
    if isinstance(options["folds"], str) and options["seed"] != _TUNING_DEFAULTS["seed"]:
        raise BetahatError(
            f"seed={options['seed']!r} applies only to random folds, but folds="
            f"{options['folds']!r} names a column. Remove seed."
        )


def run_tunable(model: str, setting: str, /, **options: Any) -> Fit:
    """Fit a model that cross-validates the option named `setting` if that is None.

    The check is here and not in `specify`, since `fit.at` refits a tuned recipe at a fixed setting.
    """
    refuse_unused_tuning(options, None if options[setting] is None else setting)
    return run(model, **options)


def check_tuning_options(recipe: Recipe) -> None:
    require_choice("rule", recipe["rule"], ("min", "1se"))
    require_count("seed", recipe["seed"], 0)
    if not isinstance(recipe["folds"], str):
        require_count("folds", recipe["folds"], 2, _MOST_FOLDS)


def _is_tall(rows: Rows) -> bool:
    layout = rows.design.layout
    if layout.predictors > (500 if is_mostly_zeros(layout) else 3000):
        return False
    return layout.predictors <= 100 or layout.predictors < (rows.source.size or rows.tally.used)


def _has_sparse_offset(rows: Rows) -> bool:
    """Whether a sparse column is so far from zero that its unshifted moments would cancel."""
    if (matrix := rows.sample().sparse) is None:
        return False
    counts = np.bincount(matrix.tocsr().indices, minlength=matrix.shape[1])
    columns = matrix[:, np.flatnonzero(counts >= matrix.shape[0])].toarray().astype(float)
    ranges = np.ptp(columns, axis=0)
    return bool(((ranges > 0) & (ranges < 1e-3 * np.abs(columns[0]))).any())


def _resolve_form(rows: Rows, form: Form) -> Form:
    if form == "either":
        return "covariances" if _is_tall(rows) and not _has_sparse_offset(rows) else "rows"
    if form == "covariances" and _has_sparse_offset(rows):
        raise BetahatError(
            "A column of the sparse matrix has a range under 0.1% of its values, so its variance "
            "would be inaccurate. Centre that column, or pass it as a dense one."
        )
    return form


def _build_in_safe_range[Built: tuple[Sample, Any]](
    rows: Rows, passes: Passes, build: Callable[[Units], Built]
) -> Built:
    """Build a sample in the data's units and, if its squares are out of range, in working units."""
    layout = rows.design.layout
    built = build(Units.from_layout(layout, rows.sample(), None))
    if built[0].is_in_safe_range() or (rescaling := Rescaling.measure(passes, layout)) is None:
        return built
    del built
    return build(Units.from_layout(layout, rows.sample(), rescaling))


def _folding(recipe: Recipe, rows: Rows) -> tuple[Callable[[Block], Ints], int]:
    for name, count in rows.keys("folds").items():
        if not 2 <= count <= _MOST_FOLDS:
            raise BetahatError(
                f"folds={recipe['folds']!r} must have from 2 to {_MOST_FOLDS:,} values, not "
                f"{count:,}."
            )
        return lambda block: block.extras[name], count
    count, seed = int(recipe["folds"]), int(recipe["seed"])
    return lambda block: scattered(row_numbers(block.rows), count, seed), count


def sample_of(
    rows: Rows,
    form: Form = "either",
    passes_of: Callable[[Rows], Passes] = less_offset,
    rescaling: Rescaling | _MEASURE | None = _MEASURE,
) -> Sample:
    """A fold passes the whole sample's `rescaling`, so that all have the same working units."""
    layout, passes, form = rows.design.layout, passes_of(rows), _resolve_form(rows, form)

    def build(units: Units) -> tuple[Sample, None]:
        if form != "covariances":
            size = rows.source.size or rows.tally.used
            return Table.of(passes, layout, size, units, dense=form == "dense rows"), None
        require_memory(48.0 * layout.full**2, f"A model with {layout.full:,} columns", "Use lasso.")
        working = units.convert_passes(passes)
        basis = median_basis(layout, working.sample())
        moments = working.reduce(basis.moments, finite=lambda found: found.is_finite())
        matrix = moments.matrix(basis.layout)
        return Covariances.of(basis, matrix, rows.tally.used, has_intercept(layout), units), None

    if rescaling is _MEASURE:
        return _build_in_safe_range(rows, passes, build)[0]
    return build(Units.from_layout(layout, rows.sample(), rescaling))[0]


def _relearnt(
    recipe: Recipe, rows: Rows, convert: Callable[[Rows], Sample], folds: Ints, fold: int
) -> tuple[Sample, Sample]:
    """For a design that learns knots, fills or features, which must not see the held-out rows."""
    source, spec = rows.source, replace(rows.design.spec, keys={}, notes=())
    others = Subset(source, (folds >= 0) & (folds != fold))
    design, training = with_rows(
        others, with_features(recipe, spec, others), lambda own: (own.design, convert(own))
    )
    known = np.zeros(len(folds), bool)
    for numbers, status in Subset(source, folds == fold).stream(
        lambda batch: (batch.rows, new_rows(design, batch, False).status), rows.block_rows
    ):
        known[numbers] = status <= Status.EXTRAPOLATING
    return training, convert(Rows.again(Subset(source, known).select(source.names), design))


def splits_of(
    recipe: Recipe,
    rows: Rows,
    form: Form = "either",
    passes_of: Callable[[Rows], Passes] = less_offset,
) -> tuple[Sample, list[Split]]:
    """All the rows, and a split for each fold. Tall data takes one pass for them all."""
    (fold_of, count), layout = _folding(recipe, rows), rows.design.layout
    passes, form = passes_of(rows), _resolve_form(rows, form)

    def split_table(units: Units) -> tuple[Sample, list[Split]]:
        table = Table.of(passes, layout, rows.source.size or rows.tally.used, units, fold_of)
        return table, [partial(_table_split, table, fold) for fold in np.unique(table.parts)]

    def split_moments(units: Units) -> tuple[Sample, list[Split]]:
        working = units.convert_passes(passes)
        basis = median_basis(layout, working.sample())
        sums = moments_by_part(working, basis, fold_of, count)
        matrices = {fold: moments.matrix(basis.layout) for fold, (moments, _) in sums.items()}
        present = sorted(sums)

        def merge_folds(folds: Sequence[int]) -> Sample:
            total = matrices[folds[0]].copy()
            for fold in folds[1:]:
                total += matrices[fold]
            size = sum(sums[fold][1] for fold in folds)
            return Covariances.of(basis, total, size, has_intercept(layout), units)

        def split(fold: int) -> tuple[Sample, Sample]:
            return merge_folds([other for other in present if other != fold]), merge_folds([fold])

        return merge_folds(present), [partial(split, fold) for fold in present]

    if rows.design.learns_more_than_scales:
        whole = sample_of(rows, form, passes_of)
        convert = partial(
            sample_of, form=form, passes_of=passes_of, rescaling=whole.units.rescaling
        )
        # In a fold or a group, rows keep the numbers that they had in the whole.
        last = rows.source.reduce(
            lambda batch: int(batch.rows[-1]) if batch.size else 0, max, rows.block_rows
        )
        folds = np.full(last + 1, -1, np.int16)
        for numbers, own in rows.stream(lambda block: (row_numbers(block.rows), fold_of(block))):
            folds[numbers] = own
        splits: list[Split] = [
            partial(_relearnt, recipe, rows, convert, folds, fold)
            for fold in np.unique(folds[folds >= 0]).tolist()
        ]
    else:
        build = split_moments if form == "covariances" else split_table
        whole, splits = _build_in_safe_range(rows, passes, build)
    if len(splits) < 2 or whole.rows < 3:
        raise BetahatError("There are too few rows to cross-validate. Give the setting yourself.")
    return whole, splits


def _table_split(table: Table, fold: int) -> tuple[Sample, Sample]:
    return table.only(table.parts != fold), table.take(np.flatnonzero(table.parts == fold))


@dataclass(frozen=True)
class Validation:
    """The mean held-out loss at each step, from the simplest model on, and its standard error."""

    errors: Floats
    std_errors: Floats

    def chosen(self, rule: Rule) -> int:
        best = int(np.argmin(self.errors))
        if rule == "min":
            return best
        return int(np.argmax(self.errors <= self.errors[best] + self.std_errors[best]))

    def get_columns(self, exponent: float) -> dict[str, Floats]:
        """The path's columns in the data's units, given the exponent of the loss's working unit."""
        return {
            "cv_error": restore_statistic(self.errors, exponent),
            "cv_std_error": restore_statistic(self.std_errors, exponent),
        }

    def head(self, count: int) -> Validation:
        return Validation(self.errors[:count], self.std_errors[:count])


def validated(
    whole: Sample,
    splits: list[Split],
    losses: Callable[[Sample, Sample], Floats],
    beside: Callable[[], Any] = lambda: None,
) -> tuple[Validation, Any]:
    """`losses` are the held-out sums at each step. `beside` is other work for the same threads."""

    def held_out(split: Split) -> tuple[Floats, float]:
        training, held = split()
        return losses(training, held) / held.weight, held.weight

    jobs: list[Callable[[], Any]] = [beside, *(partial(held_out, split) for split in splits)]
    # Threads only get in each other's way on work that is mostly Python.
    heavy = len(whole.means) > 60 or (isinstance(whole, Table) and whole.rows > 3000)
    other, *results = (ordered_map if heavy else map)(lambda job: job(), jobs)
    means, weights = map(np.array, zip(*results, strict=True))
    errors = np.average(means, axis=0, weights=weights)
    errors[np.isnan(errors)] = np.inf
    if np.isinf(errors).all():
        raise BetahatError(
            "The cross-validated error is infinite at every step, so none can be chosen. Look for "
            "extreme values, or fix the penalty, components or size."
        )
    spread = np.average((means - errors) ** 2, axis=0, weights=weights)
    return Validation(errors, np.sqrt(spread / (len(splits) - 1))), other


def choice_note(recipe: Recipe, what: str, folds: int) -> Note:
    how = "the least error" if recipe["rule"] == "min" else "the one-standard-error rule"
    return Note("tuned", f"The {what} was chosen by {how} in {folds}-fold cross-validation.")


def get_range_notes(figures: Mapping[str, Any]) -> list[Note]:
    """A note if a sum of squares could not be converted from working units."""
    names = [
        name for name in ("deviance", "rss", "cv_error") if np.isnan(figures.get(name, 0)).any()
    ]
    message = (
        f"In the units of this response and these weights, {', '.join(names)} would be outside "
        "the range of float64, and so are null. The estimates are not affected."
    )
    return [Note("out_of_range", message)] * bool(names)


def path_fit(
    title: str,
    recipe: Recipe,
    rows: Rows,
    whole: Sample,
    coefficients: Floats,
    figures: dict[str, Floats],
    step: int,
    notes: list[Note],
    predictor: Callable[..., Linear] = Linear,
    predictor_exponents: Ints | None = None,
) -> SingleFit:
    """The fit at one step of coefficients by step, response, and intercept then column.

    They are in working units. Those of the linear predictors are by default the responses'.
    """
    design, units = rows.design, whole.units
    first, responses = int(not design.spec.intercept), design.response_names
    exponents = units.get_coefficient_exponents(
        units.responses if predictor_exponents is None else predictor_exponents
    )
    own = restore_coefficients(coefficients[..., first:], exponents[:, first:], design.coding.names)
    sizes = np.append(1.0, np.ldexp(whole.scales(True), units.columns))[first:]
    notes = notes + get_range_notes(figures) if units.rescaling else notes
    keys: dict[str, Any] = {"key_name": "response", "keys": responses} if len(responses) > 1 else {}
    steps, values = Steps.of(own, figures), own[step].copy()
    fit = finish(
        title,
        recipe,
        rows,
        predictor(values, np.zeros_like(values), plain=True),
        Estimates(
            design.coding.names,
            values,
            sizes=sizes,
            **keys,
        ),
        [steps.figures_at(step, i) for i in range(len(responses))],
        notes,
    )
    path: dict[str, Any] = {}
    for name, column in figures.items():
        each = np.reshape(column, (len(column), -1)).T.tolist()
        names = [name] if len(each) == 1 else [f"{name}_{response}" for response in responses]
        path |= dict(zip(names, each, strict=True))
    return replace(fit, tables={"path": path}, steps=steps)
