"""Score every row of some data, a batch at a time, and say what got in the way."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import polars as pl
lazy import pandas as pd

from betahat.core.arrays import Array, Floats, Ints
from betahat.core.errors import BetahatError, counted
from betahat.core.notes import warn
from betahat.data.columns import Batch, Labels
from betahat.data.frames import library_of, to_series
from betahat.data.source import Source
from betahat.design.design import Design
from betahat.design.evaluation import Evaluator
from betahat.design.new_rows import (
    STATUS_NAMES,
    Status,
    as_trained,
    flag_far_rows,
    new_rows,
    observed,
)
from betahat.formula.calculus import derivative, inverse
from betahat.formula.tree import Name, Node
from betahat.numerics import tuning
from betahat.numerics.block import row_numbers
from betahat.results.predictor import BlockScorer, Request, Scores
from betahat.results.recipe import Recipe
from betahat.results.tables import free_name, series, table


@dataclass
class Scored:
    """Scores for every row of a batch, NaN where its status allows none."""

    scores: Scores
    status: Array
    undefined: str | None = None

    @classmethod
    def empty(cls, responses: int, status: Array, request: Request) -> Scored:
        blanks = [
            np.full((responses, len(status)), np.nan) for _ in range(3 if request.interval else 1)
        ]
        return cls(Scores(*blanks), status)  # type: ignore[arg-type]

    def fill(self, places: Ints, part: Scores) -> None:
        own = self.scores
        for whole, values in (
            (own.prediction, part.prediction),
            (own.lower, part.lower),
            (own.upper, part.upper),
        ):
            if whole is not None and values is not None:
                whole[:, places] = values
        for name, values in part.details.items():
            own.details.setdefault(name, np.full(len(self.status), np.nan))[places] = values
        own.assumed_weight |= part.assumed_weight
        own.is_optimistic |= part.is_optimistic


class Scorer(Protocol):
    """What scoring needs of a fit."""

    @property
    def design(self) -> Design: ...

    @property
    def classes(self) -> Array | None: ...

    @property
    def detail_names(self) -> list[str]: ...

    @property
    def recipe(self) -> Recipe: ...

    def needed_columns(self) -> list[str]: ...

    def score(self, batch: Batch, request: Request) -> Scored: ...


def score_batch(design: Design, score: BlockScorer, batch: Batch, request: Request) -> Scored:
    for scan in (False, True):
        rows = new_rows(design, batch, request.refuse_unseen, scan)
        scores = None if rows.block is None else score(rows.block, design, request)
        if scores is None or np.isfinite(scores.prediction).all():
            break
    places = rows.places
    if request.flags_unreliable and scores is not None:
        if scores.separated is not None:
            separated = scores.separated if places is None else places[scores.separated]
            rows.status[separated] = Status.SEPARATED
        flag_far_rows(design, batch, rows.status, design.spec.inputs)
    if scores is not None and places is None and scores.estimable is None:
        return Scored(scores, rows.status, rows.undefined)
    result = replace(
        Scored.empty(len(design.response_names), rows.status, request), undefined=rows.undefined
    )
    if scores is not None:
        places = np.arange(batch.size) if places is None else places
        result.fill(places, scores)
        if scores.estimable is not None:
            lost = places[~scores.estimable]
            result.status[lost] = Status.NOT_ESTIMABLE
            blank = Scored.empty(len(design.response_names), lost, request).scores
            result.fill(
                lost, replace(blank, details=dict.fromkeys(scores.details, blank.prediction[0]))
            )
    return result


class _Trouble:
    """Counts over all batches, so that each warning is raised once."""

    def __init__(self) -> None:
        self.counts, self.first = np.zeros(len(Status), int), dict[int, int]()
        self.undefined: str | None = None
        self.assumed_weight = self.is_optimistic = False

    def record(self, rows: Ints | range, scored: Scored) -> None:
        if scored.status.any():
            self.counts += np.bincount(scored.status, minlength=len(Status))
            for status in np.flatnonzero(self.counts):
                self.first.setdefault(
                    int(status), int(rows[int(np.argmax(scored.status == status))])
                )
        self.undefined = self.undefined or scored.undefined
        self.assumed_weight |= scored.scores.assumed_weight
        self.is_optimistic |= scored.scores.is_optimistic

    def raise_warnings(self) -> None:
        reasons = {
            Status.NOT_ESTIMABLE: (
                "not estimable: no training row had such a combination of values, its group has "
                "no fit, or the link gives an impossible mean"
            ),
            Status.EXTRAPOLATING: (
                "extrapolating: an input is far outside the training data, or beyond the range "
                "that a basis function was learnt on"
            ),
        }
        for status, reason in reasons.items():
            if count := int(self.counts[status]):
                warn(
                    f"The prediction for {counted(count, 'row')} (first: row "
                    f"{self.first[status]}) is {reason}."
                )
        if self.undefined:
            warn(self.undefined)
        if self.is_optimistic:
            warn("The same rows chose the terms, so the prediction intervals are too narrow.")
        if self.assumed_weight:
            warn(
                "The fit is weighted, but some of these rows have no weight. Their "
                "prediction intervals use a weight of 1."
            )


def scored_batches(
    fit: Scorer,
    source: Source,
    request: Request,
    finish: Callable[[Batch, Scored], Any],
    more: Sequence[str] = (),
    quiet: bool = False,
) -> Iterator[Any]:
    """`finish` of each batch and its scores, in order. The batch also has the `more` columns."""
    design = fit.design
    names = list(dict.fromkeys([*fit.needed_columns(), *more])) or source.names[:1]
    kinds = dict.fromkeys(more, "kept") | design.kinds

    def run(batch: Batch) -> tuple[Ints | range, Scored, Any]:
        batch = as_trained(design, batch)
        scored = fit.score(batch, request)
        return batch.rows, scored, finish(batch, scored)

    trouble, size = _Trouble(), tuning.block_rows(design.layout.width + len(more))
    if fit.recipe.model == "arima":
        # A series is scored whole, with its own earlier values if it has them.
        wanted = [*design.spec.columns_of([*design.spec.required, *design.spec.responses])]
        names = list(dict.fromkeys([*names, *(name for name in wanted if name in source.names)]))
        results: Any = [run(source.select(names, kinds).gather(lambda batch: batch, "A series"))]
    else:
        results = source.select(names, kinds).stream(run, size)
    for rows, scored, result in results:
        trouble.record(rows, scored)
        yield result
    if not quiet:
        trouble.raise_warnings()


def optional_columns(design: Design, source: Source) -> list[str]:
    """The responses' and weights' columns, where the data has them."""
    groups = [
        design.spec.columns_of(nodes)
        for nodes in (design.spec.responses, *([n] for n in design.spec.numbers.values()))
    ]
    return [name for group in groups if set(group) <= set(source.names) for name in group]


def class_labels(classes: Array, places: Floats) -> Labels:
    return Labels(np.where(np.isnan(places), -1, places).astype(np.int32), classes)


def _list_inverses(design: Design) -> list[tuple[int, str, Node]]:
    """For each transformed response that can be undone: its index, its column, and that column in
    terms of `value`."""
    found = []
    for index, response in enumerate(design.responses):
        names = design.spec.columns_of([response.node])
        if len(names) == 1 and not isinstance(response.node, Name) and not response.levels:
            if (undone := inverse(response.node, Name("value"))) is not None:
                found.append((index, names[0], undone))
    return found


def describe_original_units(design: Design) -> list[str]:
    return [
        f"{name}_prediction undoes {design.responses[index].node.label}, so it estimates a median "
        f"of {name}, not a mean."
        for index, name, undone in _list_inverses(design)
        if derivative(undone, "value").names
    ]


def original_units(design: Design, scores: Scores) -> dict[str, Floats]:
    """For a response such as log(y), the prediction and interval in y's own units."""
    columns = {}
    is_aligned = len(design.responses) == len(scores.prediction)
    for i, name, undone in _list_inverses(design) if is_aligned else ():
        parts = [
            part[i] for part in (scores.prediction, scores.lower, scores.upper) if part is not None
        ]
        prediction, *ends = (
            Evaluator({"value": part}, {}, precise=False)(undone) for part in parts
        )
        columns[f"{name}_prediction"] = prediction
        if ends:
            # An interval that spans a pole, as that of 1/y may, has no finite image.
            sound = (ends[0] - prediction) * (ends[1] - prediction) <= 0
            columns[f"{name}_lower"] = np.where(sound, np.minimum(*ends), np.nan)
            columns[f"{name}_upper"] = np.where(sound, np.maximum(*ends), np.nan)
    return columns


def augmented_batches(
    fit: Scorer, source: Source, request: Request, keep: Sequence[str]
) -> Iterator[pl.DataFrame]:
    design, classes = fit.design, fit.classes
    names, request = design.response_names, replace(request, flags_unreliable=True)

    def finish(batch: Batch, scored: Scored) -> pl.DataFrame:
        scores, actual = scored.scores, observed(design, batch)
        columns: dict[str, Any] = {}
        if classes is not None:
            if actual is not None:
                columns["actual"] = to_series(
                    "", Evaluator(batch.columns, design.states)(design.responses[0].node)
                )
            columns["prediction"] = to_series("", class_labels(classes, scores.prediction[0]))
        else:
            if actual is not None and "trials" in design.spec.numbers:
                trials = design.spec.numbers["trials"]
                known = set(design.spec.columns_of([trials])) <= set(batch.columns)
                actual = (
                    actual / Evaluator(batch.columns, design.states, precise=False)(trials)
                    if known
                    else None
                )
            residual = (
                None
                if actual is None
                else np.where(design.responses[0].levels is not None and actual < 0, np.nan, actual)
                - scores.prediction
            )
            parts = {
                "prediction": scores.prediction,
                "lower": scores.lower,
                "upper": scores.upper,
                "residual": residual,
            }
            for i, response in enumerate(names):
                suffix = f"_{response}" if len(names) > 1 else ""
                columns |= {
                    response if design.has_components else name + suffix: part[i]
                    for name, part in parts.items()
                    if part is not None
                }
        columns |= original_units(design, scores)
        columns |= {
            name: scores.details.get(name, np.full(batch.size, np.nan)) for name in fit.detail_names
        }
        if "leaf" in columns:
            columns["leaf"] = series("", columns["leaf"]).cast(pl.Int64)
        columns["status"] = pl.Series(STATUS_NAMES).gather(scored.status)
        kept = {
            free_name(name, {"row", *columns}): to_series(name, batch.columns[name])
            if batch.frame is None
            else batch.frame[name]
            for name in keep
        }
        return table({"row": row_numbers(batch.rows)} | kept | columns)

    return scored_batches(fit, source, request, finish, [*keep, *optional_columns(design, source)])


def kept_names(keep: Any, source: Source) -> list[str]:
    names = (
        []
        if keep is None
        else source.names
        if keep is True
        else [keep]
        if isinstance(keep, str)
        else keep
    )
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise BetahatError(
            "keep must be a column's name, a list of names, or True for all the columns."
        )
    source.require(names)
    return list(dict.fromkeys(names))


def kept_columns(keep: Any, source: Source, rows: Ints, taken: Any) -> dict[str, pl.Series]:
    """The `keep` columns in some rows, by names that are not taken."""
    if not (names := kept_names(keep, source)):
        return {}
    batch = source.select(names, dict.fromkeys(names, "kept")).gather(lambda each: each, "keep=")
    return {free_name(name, taken): to_series(name, batch.columns[name][rows]) for name in names}


def holds_its_columns(data: Any) -> bool:
    """Whether kept columns can be taken from the data as they are."""
    return library_of(data) == "pandas" or isinstance(data, pl.DataFrame)


def beside_input(result: pl.DataFrame, data: Any, keep: Sequence[str]) -> Any:
    """The table in the input's own library, with its kept columns untouched, and its index."""
    names = [free_name(name, result.columns) for name in keep]
    if isinstance(data, pl.DataFrame):
        kept = [data[old].alias(new) for old, new in zip(keep, names, strict=True)]
        return pl.DataFrame([result["row"], *kept, *result.get_columns()[1:]])
    labels = {str(label): label for label in data.columns}
    own = {column.name: column.to_numpy() for column in result}
    columns = {"row": own.pop("row")} | {
        new: data[labels[old]].array for old, new in zip(keep, names, strict=True)
    }
    return pd.DataFrame(columns | own, index=data.index)
