"""One model fitted to one set of rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import polars as pl

from betahat.core.arrays import Array, Floats
from betahat.core.limits import require_memory
from betahat.data.columns import Batch
from betahat.design.new_rows import Status
from betahat.design.rows import Rows, changed_error
from betahat.numerics.block import Block
from betahat.results import quantities, summary
from betahat.results.degeneracy import has_converged
from betahat.results.estimates import Estimates, inference
from betahat.results.fit import Fit
from betahat.results.path import Steps
from betahat.results.plain import FrozenDict, fields_of, figure
from betahat.results.predictor import Predictor, Request
from betahat.results.printing import Printout, Table
from betahat.results.recipe import Recipe
from betahat.results.scoring import Scored, describe_original_units, score_batch
from betahat.results.tables import figures_table, rows_at, table

_MOST_KEYS = 4


@dataclass(frozen=True, eq=False, repr=False)
class SingleFit(Fit):
    predictor: Predictor
    estimates: Estimates
    # The stats: one mapping, or one for each response.
    figures: list[dict[str, Any]]
    # The least and greatest training value of the input, where there is just one.
    span: list[float] | None = field(default=None, kw_only=True)
    # More tables, such as `path`, as lists by column.
    tables: dict[str, dict[str, Any]] = field(default_factory=dict, kw_only=True)
    steps: Steps | None = field(default=None, kw_only=True)

    @cached_property
    def terms(self) -> pl.DataFrame:
        estimates = self.estimates
        columns: dict[str, Any] = {}
        if estimates.key_name:
            columns[estimates.key_name] = [key for key in estimates.keys for _ in estimates.names]
        columns["term"] = estimates.names * len(estimates.keys)
        with np.errstate(all="ignore"):
            figures = inference(
                estimates.values, estimates.errors, estimates.test_df, estimates.level
            )
        if estimates.intervals is not None:
            figures["conf_low"], figures["conf_high"] = estimates.intervals
        return figures_table(columns, figures)

    @cached_property
    def coef(self) -> Mapping[Any, Any]:
        estimates = self.estimates
        each = [
            FrozenDict(zip(estimates.names, map(figure, row), strict=True))
            for row in estimates.values.tolist()
        ]
        return FrozenDict(zip(estimates.keys, each, strict=True)) if estimates.key_name else each[0]

    @cached_property
    def stats(self) -> Mapping[Any, Any]:
        each = [
            FrozenDict({name: figure(value) for name, value in own.items()}) for own in self.figures
        ]
        return FrozenDict(zip(self.estimates.keys, each, strict=True)) if len(each) > 1 else each[0]

    @property
    def cov(self) -> Floats:
        size = self.estimates.values.size
        require_memory(
            32.0 * size**2,
            f"The covariance of {size:,} terms",
            "Use test or derive on those that you need.",
        )
        with np.errstate(all="ignore"):
            return self.estimates.matrix()

    @property
    def residual_cov(self) -> Floats:
        """The covariance of the responses' residuals."""
        covariance = quantities.covariance_of(self.estimates)
        return covariance.correlation * np.outer(covariance.scale, covariance.scale)

    @property
    def level(self) -> float:
        return self.estimates.level

    @property
    def classes(self) -> Array | None:
        levels = self.design.responses[0].levels if self.predictor.classifies else None
        return None if levels is None else levels.values

    @property
    def ratio_name(self) -> str | None:
        return self.predictor.ratio_name

    @property
    def detail_names(self) -> list[str]:
        return self.predictor.detail_names(self.design)

    def _table(self, name: str) -> pl.DataFrame:
        if name not in self.tables:
            raise AttributeError(f"A fit from {self.recipe.model} has no {name}.")
        return table(self.tables[name])

    @property
    def path(self) -> pl.DataFrame:
        return self._table("path")

    @property
    def path_terms(self) -> pl.DataFrame:
        """Every term's estimate at each penalty or number of components."""
        if self.steps is None:
            raise AttributeError(f"A fit from {self.recipe.model} has no path of estimates.")
        estimates, (name, places) = self.estimates, next(iter(self.tables["path"].items()))
        values = self.steps.coefficients(slice(None), len(estimates.names))
        labels = pl.DataFrame(self.terms.get_columns()[:-6])
        repeated = rows_at(labels, np.tile(np.arange(labels.height), len(places))).to_dict()
        return table(
            {name: np.repeat(places, labels.height), **repeated, "estimate": values.ravel()}
        )

    def _stored_at(self, recipe: Recipe, name: str) -> SingleFit | None:
        steps, wanted = self.steps, recipe[name]
        if steps is None or not isinstance(wanted, int | float):
            return None
        if not len(places := np.flatnonzero(np.isclose(steps.figures[name], wanted, 1e-12, 0))):
            return None
        if self.estimates.divergent is not None:
            return None
        values = steps.coefficients(places[0], len(self.estimates.names))
        return replace(
            self,
            recipe=recipe,
            notes=tuple(note for note in self.notes if note.kind != "tuned"),
            predictor=replace(cast(Any, self.predictor), coefficients=values),
            estimates=replace(self.estimates, values=values),
            figures=[own | steps.figures_at(places[0], i) for i, own in enumerate(self.figures)],
        )

    @property
    def rows_held(self) -> str | None:
        return self.predictor.rows_held

    @property
    def initial(self) -> pl.DataFrame:
        """The first stage of a robust fit: the S-estimate, or the raw trimmed one."""
        return self._table("initial")

    @property
    def ranking(self) -> pl.DataFrame:
        """The distributions that `density` tried, or the orders that `arima` did, best first."""
        return self._table("ranking")

    def score(self, batch: Batch, request: Request) -> Scored:
        scored = score_batch(
            self.design,
            lambda block, design, request: self.predictor.score(
                block, design, self.estimates, request
            ),
            batch,
            request,
        )
        if request.flags_unreliable and not has_converged(self.figures[0], self.estimates):
            scored.status[scored.status == Status.OK] = Status.NOT_CONVERGED
        return scored

    def for_each(self, rows_of: Callable[[Any], list[dict[str, Any]]]) -> list[dict[str, Any]]:
        return rows_of(self)

    def training_rows(self, data: Any = None) -> Rows:
        design, source = self.design, self.training_source(data)
        return Rows(source.select(design.spec.columns or source.names[:1], design.kinds), design)

    def training_values(self, data: Any, kind: str, verify_rows: bool = True) -> Floats:
        design, predictor, estimates = self.design, self.predictor, self.estimates
        rows, count = self.training_rows(data), len(design.response_names)

        def visit(block: Block) -> tuple[Any, Floats, Floats]:
            scores = predictor.score(block, design, estimates, Request())
            # The second sum bounds what rounding the predictions does to the first.
            losses = block.weighted(
                np.array([predictor.deviances(block, scores), scores.prediction**2])
            ).sum(axis=2)
            return (
                block.rows,
                scores.prediction
                if kind == "fitted"
                else predictor.residuals(block, design, scores, kind),
                losses,
            )

        result, deviances = (
            np.full((count, self.fingerprint[0] if verify_rows else data.size), np.nan),
            np.zeros((2, count)),
        )
        for numbers, values, losses in rows.stream(visit):
            if numbers[-1] >= result.shape[1]:
                raise changed_error()
            result[
                :, slice(numbers.start, numbers.stop) if isinstance(numbers, range) else numbers
            ] = values
            deviances += losses
        self.require_same_rows(rows if verify_rows else None, *deviances)
        return result

    def require_same_rows(self, rows: Rows | None, deviances: Floats, squares: Floats) -> None:
        """From a pass's tally, and each response's sums of deviances and of squared predictions."""
        recorded = np.sqrt(np.array([own.get("deviance") for own in self.figures], float))
        sums = np.array([deviances, squares])
        found, size = np.sqrt(sums.sum(axis=1, keepdims=True) if len(recorded) == 1 else sums)
        # Along a path, the sums of squares come from the moments alone.
        rounding = self.predictor.rounding if self.steps is None else 1e-6
        moved = np.abs(found - recorded) > 1e-7 * recorded + rounding * size + 1e-150
        if moved.any() or (rows is not None and not rows.tally.matches(self.fingerprint)):
            raise changed_error()

    def printout(self) -> Printout:
        estimates, count = self.estimates, len(self.estimates.names)
        df = estimates.df if estimates.term_df is None else np.fmin.reduce(estimates.term_df)
        labels, keys = summary.headings(df, estimates.level), estimates.keys[:_MOST_KEYS]
        frame = pl.DataFrame(self.terms.get_columns()[-7:])
        tables = []
        for i, key in enumerate(keys if count else ()):
            caption = f"{estimates.key_name}: {key}" if estimates.key_name else ""
            if len(self.figures) > 1:
                caption += "   " + "".join(summary.figure_lines(self.stats[key])[:1])
            own = frame.slice(i * count, count)
            if (
                self.steps is not None
                and count > summary.MOST_ROWS
                and not estimates.values[i].all()
            ):
                own = rows_at(own, np.flatnonzero(estimates.values[i]))
                caption = f"The {own.height:,} terms of {count:,} that are not zero"
            tables.append(
                summary.terms_table(
                    own,
                    () if self.design.spec.numeric else self.design.coding.terms,
                    labels,
                    caption,
                    max(summary.MOST_ROWS // len(keys), 8),
                )
            )
        first = {name: figure(value) for name, value in self.figures[0].items()}
        figures = summary.figure_lines(first) if len(self.figures) == 1 else []
        if len(estimates.keys) > len(keys):
            figures.insert(0, f"... and {len(estimates.keys) - len(keys):,} more in .terms")
        tables += [Table.of(self.ranking[:8])] if "ranking" in self.tables else []
        if "chosen" in self.tables.get("path", ()):
            tables.insert(0, summary.steps_table(self.path))
        facts = [summary.sample_line(first), *self.predictor.remarks(self.design)]
        if self.recipe["tau"] is None:
            facts += describe_original_units(self.design)
        return Printout(f"{self.title}: {self.recipe.text}", facts, tables, figures, self.notes)

    def to_plain(self) -> dict[str, Any]:
        return self.common_plain() | {
            "kind": self.predictor.kind,
            "predictor": self.predictor.to_plain(),
            "estimates": self.estimates.to_plain(),
            "stats": self.figures,
            "span": self.span,
            "tables": self.tables,
            "steps": self.steps and fields_of(self.steps),
        }
