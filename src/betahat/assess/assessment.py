"""The result of `evaluate` and `cross_validate`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from betahat.assess.metrics import Metric
from betahat.assess.outcomes import Outcomes, predictor_of
from betahat.core.arrays import Array, Ints
from betahat.core.errors import counted
from betahat.core.notes import Note
from betahat.data.columns import level_names
from betahat.data.frames import to_series
from betahat.design.new_rows import STATUS_NAMES
from betahat.results.components import ERROR
from betahat.results.fit import Fit
from betahat.results.generalised import Generalised
from betahat.results.plain import FrozenDict, figure
from betahat.results.printing import Printable, Printout, Table
from betahat.results.scoring import class_labels
from betahat.results.tables import free_name, table

_MOST_CLASSES_SHOWN = 12


@dataclass(frozen=True, eq=False, repr=False)
class Assessment(Printable):
    """How well a fit predicts rows that it was not fitted to."""

    title: str
    fit: Fit
    outcomes: Outcomes
    held_out: dict[str, Metric]
    # Empty if the fit no longer holds its rows.
    training: dict[str, Metric]
    counts: dict[str, int]
    notes: tuple[Note, ...]
    # Each row's fold, and the folds' labels.
    folds: tuple[Ints, Array] | None = None
    kept: dict[str, pl.Series] = field(default_factory=dict)

    @cached_property
    def metrics(self) -> pl.DataFrame:
        """Each metric on the training rows (empirical) and the held-out rows, with its error."""
        columns = {
            "training": [self.training.get(name, Metric(np.nan)).value for name in self.held_out],
            "held_out": [metric.value for metric in self.held_out.values()],
            "std_error": [metric.error for metric in self.held_out.values()],
        }
        return table(
            {"metric": list(self.held_out)}
            | {name: np.array(values) for name, values in columns.items()}
        )

    @cached_property
    def stats(self) -> Mapping[str, Any]:
        """The held-out metrics by name, the counts of rows, and the model's own risk."""
        loss, risk = next(iter(self.held_out.items()))
        risks = {
            "loss": loss,
            "empirical_risk": self.training.get(loss, Metric(np.nan)).value,
            "expected_risk": risk.value,
            "std_error": risk.error,
        }
        values = (
            self.counts | risks | {name: metric.value for name, metric in self.held_out.items()}
        )
        return FrozenDict({name: figure(value) for name, value in values.items()})

    @cached_property
    def predictions(self) -> pl.DataFrame:
        """A row for each held-out row: its number, fold, response, prediction and status."""
        fit, outcomes, names = (
            self.fit,
            self.outcomes,
            [ERROR] if self.fit.design.has_components else self.fit.design.response_names,
        )
        columns: dict[str, Any] = {"row": outcomes.rows}
        if self.folds is not None:
            columns["fold"] = to_series("", class_labels(self.folds[1], self.folds[0] * 1.0))
        for response, actual, prediction in zip(
            names, outcomes.actual, outcomes.prediction, strict=True
        ):
            own = (
                {"actual": actual, "prediction": prediction}
                if fit.design.responses
                else {ERROR if fit.design.has_components else "prediction": prediction}
            )
            for name, values in own.items():
                label = f"{name}_{response}" if len(names) > 1 else name
                columns[label] = (
                    values
                    if fit.classes is None
                    else to_series("", class_labels(fit.classes, values))
                )
        if outcomes.details is not None:
            columns |= dict(zip(fit.detail_names, outcomes.details, strict=True))
        columns["status"] = pl.Series(STATUS_NAMES).gather(outcomes.status)
        kept = {free_name(name, columns): values for name, values in self.kept.items()}
        return table({"row": outcomes.rows} | kept | columns)

    @cached_property
    def confusion(self) -> pl.DataFrame | None:
        """For classes: a row for each actual class, and a column of weights for each predicted."""
        fit, outcomes = self.fit, self.outcomes.take(self.outcomes.scorable)
        (actual, *_), (prediction, *_), weights = (
            outcomes.actual,
            outcomes.prediction,
            outcomes.weights,
        )
        if fit.classes is not None:
            names = level_names(fit.classes)
            cells = (actual.astype(int) % (len(names) + 1)) * len(names) + prediction.astype(int)
            counts = np.bincount(cells, weights, len(names) * (len(names) + 1)).reshape(
                -1, len(names)
            )
        elif isinstance(predictor_of(fit), Generalised) and "error_rate" in self.held_out:
            levels = fit.design.responses[0].levels
            names, weights = (
                levels.names if levels else ["0", "1"],
                np.ones(len(actual)) if weights is None else weights,
            )
            counts = np.array(
                [
                    np.bincount(prediction > 0.5, weights * share, 2)
                    for share in (1 - actual, actual, 0)
                ]
            )
        else:
            return None
        counts = counts if counts[-1].any() else counts[:-1]
        counts = (
            np.rint(counts).astype(int)
            if np.allclose(counts, np.rint(counts), rtol=1e-12, atol=0)
            else counts
        )
        return table(
            {"actual": [*names, "(other)"][: len(counts)]}
            | {f"predicted_{name}": counts[:, i] for i, name in enumerate(names)}
        )

    def printout(self) -> Printout:
        fact = f"{counted(self.counts['nobs'], 'held-out row')} scored"
        fact += f"; {self.counts['unpredicted']:,} could not be predicted" * bool(
            self.counts["unpredicted"]
        )
        frame = self.metrics if self.training else self.metrics.drop("training")
        tables = [Table.of(frame, {"held_out": "held out", "std_error": "std. error"})]
        if self.confusion is not None and self.confusion.height <= _MOST_CLASSES_SHOWN:
            labels = {name: name.removeprefix("predicted_") for name in self.confusion.columns} | {
                "actual": "actual \\ predicted"
            }
            tables.append(Table.of(self.confusion, labels))
        reading = (
            "Training error is the empirical risk; held-out error estimates the expected risk."
        )
        return Printout(
            f"{self.title}: {self.fit.recipe.text}",
            [f"{self.fit.title}; {fact}"],
            tables,
            [reading] * bool(self.training),
            self.notes,
        )
