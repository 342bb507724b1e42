"""One fit for each group of rows."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from betahat.core.arrays import Array, Floats, Ints
from betahat.core.errors import BetahatError, counted, listing
from betahat.core.notes import Note, warn
from betahat.data.columns import Batch, Labels
from betahat.data.frames import to_series
from betahat.data.source import MemorySource
from betahat.design.evaluation import Evaluator
from betahat.design.levels import MISSING, UNSEEN, labels_of
from betahat.design.new_rows import Status, unseen_error
from betahat.design.rows import Rows, changed_error
from betahat.design.screening import selected
from betahat.numerics.block import row_numbers
from betahat.results import summary
from betahat.results.estimates import inference
from betahat.results.fit import Fit
from betahat.results.groups import Groups, runs
from betahat.results.plain import FrozenDict, fields_of
from betahat.results.predictor import Request, Scores
from betahat.results.printing import Printout, Table
from betahat.results.scoring import Scored, score_batch
from betahat.results.single import SingleFit
from betahat.results.stacked import StackedFits
from betahat.results.tables import free_name, rows_at, stacked, table

_OMITTED_MESSAGE = "A saved or pickled fit omits the cause. Fit that group again with where=."


@dataclass(frozen=True, eq=False, repr=False)
class GroupedFit(Fit):
    """Index it by a group's value, or tuple of values, for that group's own fit."""

    groups: Groups
    # Most least-squares groups are solved together. The rest are fitted one by one, or fail.
    stack: StackedFits | None
    singles: dict[int, SingleFit]
    # Each failed group's error message. It may quote cell values, so like the rows it is held only
    # in memory: it is in no note, file or pickle.
    failures: dict[int, str]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"failures": dict.fromkeys(self.failures, _OMITTED_MESSAGE)}

    def report_stored_data(self) -> None:
        # A warning, since the file attributes these values to each group by name.
        if descriptions := list(dict.fromkeys(self.describe_stored_data())):
            shown = "; ".join(descriptions[:3]) + "; and more" * (len(descriptions) > 3)
            warn(f"The saved model holds data from its groups: {shown}.")

    def describe_stored_data(self) -> Iterator[str]:
        yield from super().describe_stored_data()
        for fit in self.singles.values():
            yield from fit.describe_stored_data()

    def _fit(self, group: int) -> SingleFit:
        if group in self.failures:
            raise BetahatError(
                f"The group {self.groups.labels[group]!r} could not be fitted: "
                f"{self.failures[group]}"
            )
        return (
            self.singles[group]
            if group in self.singles or self.stack is None
            else self.stack.fit(group, self)
        )

    @cached_property
    def _places(self) -> dict[Any, int]:
        return {label: place for place, label in enumerate(self.groups.labels)}

    def __getitem__(self, label: Any) -> SingleFit:
        if label not in self._places:
            raise BetahatError(
                f"There is no group {label!r}. The first is {self.groups.labels[0]!r}."
            )
        return self._fit(self._places[label])

    def __iter__(self) -> Iterator[Any]:
        return iter(self.groups.labels)

    def __len__(self) -> int:
        return len(self.groups)

    @cached_property
    def example(self) -> SingleFit:
        return self._fit(next(group for group in range(len(self)) if group not in self.failures))

    @property
    def level(self) -> float:
        return self.example.level

    @property
    def classes(self) -> Array | None:
        levels = self.design.responses[0].levels if self.example.predictor.classifies else None
        return None if levels is None else levels.values

    @property
    def ratio_name(self) -> str | None:
        return self.example.ratio_name

    @property
    def detail_names(self) -> list[str]:
        return self.example.predictor.detail_names(self.design)

    @property
    def notes_with_causes(self) -> tuple[Note, ...]:
        def add_cause(note: Note) -> Note:
            return replace(note, message=f"{note.message} {self.failures[min(self.failures)]}")

        return tuple(add_cause(n) if n.kind == "group_failed" else n for n in self.notes)

    def needed_columns(self) -> list[str]:
        return [*super().needed_columns(), *self.design.spec.columns_of(self.groups.nodes)]

    @cached_property
    def terms(self) -> pl.DataFrame:
        tables, owners = [], []
        if (stack := self.stack) is not None:
            names, solved = self.design.coding.names, np.flatnonzero(stack.solved)
            chosen = slice(None) if len(solved) == len(self) else solved
            columns = inference(
                stack.coefficients[chosen],
                stack.errors[chosen],
                stack.stats["df_resid"][chosen, None],
                self.level,
            )
            tables.append(
                table(
                    {"term": pl.Series(names).gather(np.tile(np.arange(len(names)), len(solved)))}
                    | columns
                )
            )
            owners.append(np.repeat(solved, len(names)))
        example = self.example.terms
        blank = table(
            example.to_dict() | dict.fromkeys(example.columns[-6:], np.full(example.height, np.nan))
        )
        own_terms, estimates = (
            dict.fromkeys(self.failures, blank),
            [f.estimates for f in self.singles.values()],
        )
        if estimates and all(e.key_name is None and e.intervals is None for e in estimates):
            # One table for all is far quicker than one for each.
            sizes = [len(e.names) for e in estimates]
            values, errors = (
                np.hstack([getattr(e, n) for e in estimates]) for n in ("values", "errors")
            )
            columns = inference(
                values, errors, np.hstack([e.test_df for e in estimates]), self.level
            )
            tables.append(table({"term": [name for e in estimates for name in e.names]} | columns))
            owners.append(np.repeat(list(self.singles), sizes))
        else:
            own_terms |= {g: fit.terms for g, fit in self.singles.items()}
        keyed = next((own for own in own_terms.values() if own.width > 7), None)
        for group, own in own_terms.items():
            if keyed is not None and own.width == 7:
                # A logistic group with two classes has one set of terms, for the second.
                classes = self.singles[group].classes if group in self.singles else None
                event = None if classes is None else classes.tolist()[-1]
                own = pl.DataFrame(
                    [pl.Series("class", [event] * own.height).cast(keyed.dtypes[0]), *own]
                )
            tables.append(own)
            owners.append(np.full(own.height, group))
        frame, groups = stacked(tables), np.concatenate(owners)
        if len(tables) > 1:
            order = np.argsort(groups, kind="stable")
            frame, groups = rows_at(frame, order), groups[order]
        return pl.DataFrame(
            [*(series.gather(groups) for series in self.groups.series(frame.columns)), *frame]
        )

    def _by_group(self, attribute: str, blank: Any) -> FrozenDict:
        stacked = getattr(self.stack, f"each_{attribute}")(self.design) if self.stack else None
        values = (
            blank
            if g in self.failures
            else getattr(self.singles[g], attribute)
            if g in self.singles or stacked is None
            else stacked[g]
            for g in range(len(self))
        )
        return FrozenDict(zip(self.groups.labels, values, strict=True))

    @cached_property
    def coef(self) -> Mapping[Any, Any]:
        return self._by_group("coef", _blanked(self.example.coef))

    @cached_property
    def stats(self) -> Mapping[Any, Any]:
        return self._by_group("stats", _blanked(self.example.stats))

    @property
    def cov(self) -> Mapping[Any, Floats | None]:
        return FrozenDict(
            {
                label: None if g in self.failures else self._fit(g).cov
                for g, label in enumerate(self.groups.labels)
            }
        )

    def for_each(self, rows_of: Callable[[Any], list[dict[str, Any]]]) -> list[dict[str, Any]]:
        rows, first_error = [], None
        for group, label in enumerate(self.groups.labels):
            try:
                own = rows_of(self._fit(group))
            except BetahatError as error:
                own, first_error = [{}], first_error or error
            values = label if len(self.groups.nodes) > 1 else (label,)
            rows += [(values, row) for row in own]
        blank = dict.fromkeys(next((row for _, row in rows if row), ()))
        if first_error and not blank:
            raise first_error
        names = [free_name(node.label, blank) for node in self.groups.nodes]
        return [dict(zip(names, values, strict=True)) | (row or blank) for values, row in rows]

    def score(self, batch: Batch, request: Request) -> Scored:
        result = Scored.empty(
            len(self.design.response_names), np.zeros(batch.size, np.uint8), request
        )
        if not batch.size:
            return result
        groups = self.groups.of_rows(batch)
        if request.refuse_unseen and (groups == UNSEEN).any():
            self._refuse(batch, int(np.argmax(groups == UNSEEN)))
        result.status[groups == MISSING], result.status[groups == UNSEEN] = (
            Status.MISSING,
            Status.UNSEEN_LEVEL,
        )

        def fill(places: Ints, part: Scored) -> None:
            result.fill(places, part.scores)
            result.status[places], result.undefined = (
                part.status,
                result.undefined or part.undefined,
            )

        waiting = groups >= 0
        if self.stack is not None and len(
            places := np.flatnonzero(waiting & self.stack.solved[np.maximum(groups, 0)])
        ):
            own = batch if len(places) == batch.size else batch.take(places)
            fill(
                places,
                score_batch(self.design, self.stack.scorer(own.rows, groups[places]), own, request),
            )
            waiting[places] = False
        rest = np.flatnonzero(waiting)
        for group, places in runs(groups[rest]):
            if group in self.failures:
                result.status[rest[places]] = Status.NOT_ESTIMABLE
            else:
                fill(
                    rest[places],
                    self._in_our_classes(
                        group, self.singles[group].score(batch.take(rest[places]), request)
                    ),
                )
        return result

    def forecast_columns(
        self, steps: int | None, future: Batch | None, level: float
    ) -> dict[str, Any]:
        if future is not None and (
            lacking := set(self.design.spec.columns_of(self.groups.nodes)) - set(future.columns)
        ):
            raise BetahatError(
                f"data= needs the column {min(lacking)!r}, to say whose future each row is."
            )
        members = np.zeros(0, int) if future is None else self.groups.of_rows(future)
        indices, parts = dict(runs(members)), dict[int, dict[str, Any]]()
        for group, fit in self.singles.items():
            try:
                own = (
                    future.take(indices[group]) if future is not None and group in indices else None
                )
                parts[group] = fit.forecast_columns(steps, own, level)
            except BetahatError as error:
                raise BetahatError(f"In group {self.groups.labels[group]!r}: {error}") from None
        example = next(iter(parts.values()))
        owners = np.repeat(list(parts), [len(part["step"]) for part in parts.values()])
        keys = self.groups.series(example)
        columns = {series.name: series.gather(owners) for series in keys} | {
            name: np.concatenate([part[name] for part in parts.values()]) for name in example
        }
        if not self.failures and not (members < 0).any():
            return columns
        failed = sorted(self.failures)
        omitted = pl.DataFrame([series.gather(failed) for series in keys]).with_columns(
            status=Status.NOT_ESTIMABLE.value
        )
        if future is not None and len(unknown := np.flatnonzero(members < 0)):
            evaluate = Evaluator(future.take(unknown).columns, {})
            unknown_keys = pl.DataFrame(
                to_series(key.name, labels_of(evaluate(node))).cast(key.dtype, strict=False)
                for key, node in zip(keys, self.groups.nodes, strict=True)
            )
            status = np.where(members[unknown] == UNSEEN, Status.UNSEEN_LEVEL, Status.MISSING)
            unknown_keys = unknown_keys.with_columns(status=status).unique(maintain_order=True)
            omitted = pl.concat([omitted, unknown_keys], how="vertical_relaxed")
        labels = [row[0] if len(keys) == 1 else row[:-1] for row in omitted.rows()]
        warn(
            f"The forecast is null for {counted(len(labels), 'group')} with no fitted model "
            f"({listing(labels)}). See its status column."
        )
        step_numbers = pl.DataFrame({"step": example["step"]})
        frame = pl.concat(
            [table(columns), omitted.join(step_numbers, how="cross", maintain_order="left_right")],
            how="diagonal_relaxed",
        )
        # A failed group keeps its position among the others, and unknown groups come last.
        ranks = np.full(omitted.height, len(self))
        ranks[: len(failed)] = failed
        ranks = np.append(owners, np.repeat(ranks, step_numbers.height))
        return rows_at(frame, np.argsort(ranks, kind="stable")).to_dict()

    def _in_our_classes(self, group: int, part: Scored) -> Scored:
        """A group may lack some of the classes."""
        own = self.singles[group].classes
        if own is not None and (levels := self.design.responses[0].levels) is not None:
            places, known = part.scores.prediction, np.isfinite(part.scores.prediction)
            places[known] = levels.encode(Labels(places[known].astype(int), own))
        return part

    def _refuse(self, batch: Batch, place: int) -> None:
        evaluate = Evaluator(batch.columns, {})
        for node, levels in zip(self.groups.nodes, self.groups.levels, strict=True):
            if levels.encode(evaluate(node))[place] == UNSEEN:
                raise unseen_error(
                    node.label, labels_of(evaluate(node)), place, batch.rows[place], levels.names
                )
        raise BetahatError(
            f"Row {batch.rows[place]} (counting from 0) is in a group that no training row "
            "had. Pass unseen='missing' to go on."
        )

    def _series_rows(self, batch: Batch) -> Ints:
        batch = selected(self.design.spec, batch)
        return (
            row_numbers(batch.rows)[self.groups.of_rows(batch) >= 0]
            if batch.size
            else np.zeros(0, int)
        )

    def training_values(self, data: Any, kind: str) -> Floats:
        design, source = self.design, self.training_source(data)
        source = source.select(design.spec.columns, design.kinds)
        rows = Rows(source, design)
        used = np.zeros(self.fingerprint[0] + 1, bool)
        for numbers in rows.stream(lambda block: row_numbers(block.rows)):
            used[np.minimum(numbers, len(used) - 1)] = True
        if not rows.tally.matches(self.fingerprint):
            raise changed_error()
        if self.recipe.model == "arima":
            # A series needs its gaps too.
            for numbers in source.stream(self._series_rows, 1 << 17):
                used[numbers] = True
        result = np.full((len(design.response_names), self.fingerprint[0]), np.nan)
        batch = source.gather(
            lambda batch: batch.take(np.flatnonzero(used[row_numbers(batch.rows)])),
            "A grouped fit's residuals",
        )
        groups = self.groups.of_rows(batch)
        if groups.min() < 0:
            raise changed_error()
        if self.stack is not None and len(places := np.flatnonzero(self.stack.solved[groups])):
            own = batch.take(places)
            result[:, own.rows] = self.stack.training_values(design, own, groups[places], kind)
        rest = np.flatnonzero(np.isin(groups, list(self.singles)))
        for group, places in runs(groups[rest]):
            own = batch.take(rest[places])
            values = self.singles[group].training_values(
                MemorySource.of(replace(own, rows=range(own.size))), kind, verify_rows=False
            )
            if kind == "fitted":
                values = self._in_our_classes(
                    group, Scored(Scores(values), values)
                ).scores.prediction
            result[:, own.rows] = values
        return result

    def printout(self) -> Printout:
        terms, keys = self.terms, len(self.groups.nodes)
        names = " and ".join(node.label for node in self.groups.nodes)
        facts = [
            f"{counted(len(self), 'group')} by {names}; {counted(self.fingerprint[1], 'row')} used"
        ]
        if self.recipe.model == "density" or self.recipe["order"] == "auto":
            chosen = [
                f"{self.groups.labels[g]}: {fit.stats.get('distribution') or fit.title}"
                for g, fit in self.singles.items()
            ]
            facts.append(", ".join(chosen[:12]) + ", ... (each is in .stats)" * (len(chosen) > 12))
        labels = summary.headings(self.example.estimates.df, self.level)
        if terms.height <= summary.MOST_ROWS:
            tables = [Table.of(summary.without_empty_columns(terms), labels, keys=keys)]
        else:
            estimate = pl.col("estimate")
            spread = (
                terms[:, keys:]
                .group_by(terms.columns[keys:-6], maintain_order=True)
                .agg(
                    groups=estimate.count(),
                    **{f"{q}%": estimate.quantile(q / 100, "linear") for q in (5, 25, 50, 75, 95)},
                )
            )
            tables = [
                Table.of(
                    spread.head(summary.MOST_ROWS),
                    {"50%": "median"},
                    "The estimates across groups (each group's are in .terms)",
                )
            ]
        return Printout(f"{self.title}: {self.recipe.text}", facts, tables, [], self.notes)

    def to_plain(self) -> dict[str, Any]:
        return self.common_plain() | {
            "kind": "groups",
            "levels": [levels.to_plain() for levels in self.groups.levels],
            "keys": self.groups.keys,
            "stack": self.stack and fields_of(self.stack),
            "singles": [[group, fit.to_plain()] for group, fit in self.singles.items()],
            "failures": [[group, _OMITTED_MESSAGE] for group in self.failures],
        }


def _blanked(mapping: Mapping[Any, Any]) -> FrozenDict:
    return FrozenDict(
        {
            key: _blanked(value) if isinstance(value, Mapping) else None
            for key, value in mapping.items()
        }
    )
