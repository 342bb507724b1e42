"""Learn a design from the usable rows: functions' states first, then factors' levels."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from betahat.core.errors import BetahatError
from betahat.data.columns import Batch, Column, Labels
from betahat.data.folds import Subset
from betahat.data.source import MemorySource, Source
from betahat.design import imputing
from betahat.design.checksums import compute_column_checksum
from betahat.design.design import Design
from betahat.design.evaluation import Evaluator, is_learnt, learnt_inputs, uses_columns
from betahat.design.functions import FUNCTIONS, invoke
from betahat.design.learning import Learner, Request, State
from betahat.design.levels import Census, Levels
from betahat.design.ranges import ColumnRanges, TrainingRanges
from betahat.design.screening import Screened, Tally, screen
from betahat.design.spec import Spec, distinct
from betahat.design.values import Misuse, as_number, is_categorical, is_date, taken
from betahat.design.variables import (
    Variable,
    factor_variable,
    is_factor,
    level_place,
    numeric_variable,
)
from betahat.design.weights import WEIGHT_SCALE
from betahat.formula.tree import Call, Node, Number, is_call
from betahat.numerics import tuning
from betahat.numerics.block import add_each, find_row_indices

_RANGE_ROWS = 256
Job = tuple[Node, Sequence[Node], Request]


def blaming(node: Node, action: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return action(*arguments)
    except Misuse as error:
        raise BetahatError(f"In {node.text}: {error}.") from None


class Survey:
    def __init__(self, source: Source, spec: Spec) -> None:
        self.source, self.spec = source, spec
        self.states: dict[str, State] = dict(spec.given)
        self.columns = set(spec.columns)
        self.sample = source.sample()
        self.is_whole = self.sample.size == source.size

    def _is_ready(self, node: Node) -> bool:
        return not node.children or all(
            not is_learnt(p) or p.text in self.states for p in node.walk()
        )

    def _ready_parts(self, node: Node) -> list[Node]:
        if self._is_ready(node):
            return [node] if uses_columns(node, self.columns) else []
        return [part for child in node.children for part in self._ready_parts(child)]

    def _run(self, jobs: list[Job]) -> list[Any]:
        """One pass for all the jobs, over the rows that are usable as far as can be told yet."""
        spec, states = self.spec, dict(self.states)
        probes = [part for node in spec.nodes for part in self._ready_parts(node)]
        nodes = distinct([*probes, *(node for _, inputs, _ in jobs for node in inputs)])

        def summarise(batch: Batch) -> tuple[Tally, list[Any] | None]:
            _, values, tally = screen(spec, states, nodes, batch)
            if not tally.used:
                return tally, None
            return tally, [
                blaming(node, request.summarise, *(values[each.text] for each in inputs))
                for node, inputs, request in jobs
            ]

        def merge(a: tuple[Tally, Any], b: tuple[Tally, Any]) -> tuple[Tally, Any]:
            if a[1] is None or b[1] is None:
                return a[0] + b[0], b[1] if a[1] is None else a[1]
            return a[0] + b[0], [
                job[2].merge(*pair) for job, *pair in zip(jobs, a[1], b[1], strict=True)
            ]

        rows = tuning.block_rows(len(nodes))
        self.source.expect_passes()
        tally, results = (
            summarise(self.sample) if self.is_whole else self.source.reduce(summarise, merge, rows)
        )
        if results is None:
            raise tally.no_rows_error()
        return results

    def _start(self, node: Call) -> Learner[State]:
        count, constant = len(learnt_inputs(node, self.columns)), Evaluator({}, {})
        settings = [constant(argument) for argument in node.arguments[count:]]
        options = {name: constant(option) for name, option in node.options.items()}
        return blaming(node, invoke, FUNCTIONS[node.function].learn, [count, *settings], options)

    def _supervision(self, node: Node) -> list[Node]:
        assert isinstance(node, Call)
        if not FUNCTIONS[node.function].supervised:
            return []
        if len(self.spec.responses) != 1 or not self._is_ready(self.spec.responses[0]):
            raise BetahatError(f"{node.text} needs one response, which learns nothing itself.")
        return [self.spec.responses[0], self.spec.numbers.get("weights", Number(1.0))]

    def _learn_fills(self) -> None:
        """From the rows that have all that is not a predictor."""
        spec, weight = self.spec, self.spec.numbers.get("weights", Number(1.0))
        others = [
            *spec.responses,
            *spec.offsets,
            *spec.numbers.values(),
            *spec.key_nodes,
            *spec.required,
        ]
        needed, labels = set(spec.columns_of(others)), spec.label_columns
        names = [name for name in spec.columns_of(spec.nodes) if name not in needed]
        probes = distinct([*(part for node in others for part in self._ready_parts(node)), weight])

        def summarise(batch: Batch) -> list[Any]:
            rows, values, _ = screen(spec, {}, probes, batch)
            if not len(rows):
                return []
            if len(rows) < batch.size:
                batch = batch.take(find_row_indices(batch.rows, rows))
            weights = as_number(values[weight.text])
            return [imputing.summary(batch.columns[n], weights, n in labels) for n in names]

        def merge(a: list[Any], b: list[Any]) -> list[Any]:
            return [add_each(*pair) for pair in zip(a, b, strict=True)] if a and b else a + b

        self.source.expect_passes()
        found = dict(
            zip(
                names,
                self.source.reduce(summarise, merge, tuning.block_rows(len(names))),
                strict=False,
            )
        )
        self.states[imputing.FILLS] = {
            "fills": {name: imputing.fill_of(name, *own[:2]) for name, own in found.items()},
            "counts": {name: own[2] for name, own in found.items()},
        }

    def learn_states(self) -> None:
        if self.spec.where is not None and not self._is_ready(self.spec.where):
            raise BetahatError(
                "where= cannot use a function that learns from the rows which it picks."
            )
        if self.spec.impute:
            self._learn_fills()
        waiting = distinct(
            p
            for node in self.spec.nodes
            if node.children
            for p in node.walk()
            if is_learnt(p) and p.text not in self.states
        )
        running: dict[Node, Learner[State]] = {}
        replies: dict[Node, Any] = {}
        while waiting or running:
            for node in [node for node in waiting if all(map(self._is_ready, node.children))]:
                assert isinstance(node, Call)
                waiting.remove(node)
                running[node] = self._start(node)
            jobs: list[Job] = []
            for node, learner in list(running.items()):
                try:
                    jobs.append(
                        (
                            node,
                            learnt_inputs(node, self.columns) + self._supervision(node),
                            blaming(node, learner.send, replies.get(node)),
                        )
                    )
                except StopIteration as finished:
                    self.states[node.text] = finished.value
                    del running[node]
                except BetahatError as error:
                    raise (
                        error
                        if node.text in str(error)
                        else BetahatError(f"In {node.text}: {error}")
                    ) from None
            if jobs:
                replies = {job[0]: reply for job, reply in zip(jobs, self._run(jobs), strict=True)}
        if self.spec.weight_type == "sampling":
            self._learn_weight_scale()

    def _learn_weight_scale(self) -> None:
        """Sampling weights have no unit, so they are scaled to a mean of 1."""
        node = self.spec.numbers["weights"]
        request = Request(lambda weights: (as_number(weights).sum(), len(weights)), add_each)
        ((total, count),) = self._run([(node, [node], request)])
        self.states[WEIGHT_SCALE] = {"mean": float(total / count)}

    def _start_ranges(self, sample: Screened) -> TrainingRanges:
        spec, states, source = self.spec, self.states, self.source
        labels = spec.label_columns
        names = [name for name in spec.columns_of(spec.variables) if name not in labels]
        if not self.is_whole and not isinstance(source, MemorySource | Subset):
            return TrainingRanges(pending=tuple(names))
        if self.is_whole and len(sample.rows) <= _RANGE_ROWS:
            return TrainingRanges(ColumnRanges.of(names, self.sample, sample.rows))

        def summarise(batch: Batch) -> ColumnRanges:
            return ColumnRanges.of(names, batch, screen(spec, states, spec.nodes, batch).rows)

        # A pass over an array takes nearly half as long as least squares, so it waits until it is
        # needed. A few rows are measured now, in case the array is changed meanwhile.
        is_from_sample = sample.tally.rows == self.sample.size
        rows = sample.rows[:: len(sample.rows) // _RANGE_ROWS + 1] if is_from_sample else range(0)
        first, is_whole = ColumnRanges.of(names, self.sample, rows), self.is_whole

        def measure() -> ColumnRanges:
            batch = source.sample()
            again = ColumnRanges.of(names, batch, rows).ends
            if not all(np.array_equal(again[n], own, True) for n, own in first.ends.items()):
                return first
            return summarise(batch) if is_whole else source.reduce(summarise, operator.add, 1 << 16)

        return TrainingRanges(first, measure=measure)

    def usable_sample(self) -> Screened:
        spec, states = self.spec, self.states
        screened = screen(spec, states, spec.nodes, self.sample)
        if not screened.tally.used and not self.is_whole:

            def head(batch: Batch) -> Screened:
                rows, values, tally = screen(spec, states, spec.nodes, batch)
                first = np.arange(min(len(rows), 1024))
                return Screened(
                    rows[:1024], {text: taken(v, first) for text, v in values.items()}, tally
                )

            def earlier(a: Screened, b: Screened) -> Screened:
                return (a if len(a.rows) else b)._replace(tally=a.tally + b.tally)

            screened = self.source.reduce(head, earlier, tuning.block_rows(len(spec.nodes)))
        if not screened.tally.used:
            raise screened.tally.no_rows_error()
        if not self.is_whole:
            return screened
        checksum = compute_column_checksum(spec, self.sample, screened.rows)
        return screened._replace(tally=replace(screened.tally, column_checksum=checksum))

    def _censuses(
        self, nodes: list[Node], sample: Screened, guess: bool
    ) -> tuple[dict[str, Census], bool]:
        found = [blaming(node, Census.of, sample.values[node.text]) for node in nodes]
        # A sample in which no level is seen just once has very likely seen them all (Good, 1953).
        guessed = guess and all(np.count_nonzero(c.counts) > 1 and 1 not in c.counts for c in found)
        if found and not self.is_whole and not guessed:
            found = self._run([(node, [node], Request(Census.of, operator.add)) for node in nodes])
        ordered = {
            node.text: blaming(node, census.ordered)
            for node, census in zip(nodes, found, strict=True)
        }
        return ordered, bool(found) and guessed and not self.is_whole

    def design(self, sample: Screened, guess: bool) -> tuple[Design, bool]:
        """The design, and whether its levels are only the sample's."""
        spec, values = self.spec, sample.values
        factors = (
            [] if spec.numeric else [n for n in spec.variables if is_factor(n, values[n.text])]
        )
        classes = [
            node
            for node in spec.responses
            if spec.response_kind == "class"
            or (spec.response_kind == "either" and is_factor(node, values[node.text]))
        ]
        censuses, guessed = self._censuses(
            distinct([*factors, *classes, *spec.key_nodes]), sample, guess
        )
        variables = {
            node.text: factor_variable(node, censuses[node.text])
            if node in factors
            else numeric_variable(node, values[node.text])
            for node in spec.variables
        }
        responses = tuple(
            _classes(node, censuses[node.text], spec.event)
            if node in classes
            else _response(node, values)
            for node in spec.responses
        )
        kinds = {name: column_kind(column) for name, column in self.sample.columns.items()}
        keys = {node.text: Levels(censuses[node.text].levels) for node in spec.key_nodes}
        ranges = self._start_ranges(sample)
        return Design(spec, self.states, variables, responses, kinds, keys, (), ranges), guessed


def _classes(node: Node, census: Census, event: str | None) -> Variable:
    levels = Levels(census.levels)
    if is_call(node, "C", "factor"):
        coded = factor_variable(node, census)
        if coded.sum_to_zero:
            raise BetahatError(f"In the response {node.text}, contrast='sum' does not apply.")
        has_base = len(node.children) > 1 and event is not None
        if has_base and level_place(levels, event, "The positive class") == coded.base:
            raise BetahatError(f"positive={event!r} is also the base of {node.text}. Give one.")
        levels = Levels(
            np.insert(np.delete(levels.values, coded.base), 0, levels.values[coded.base])
        )
    if event is not None:
        place = level_place(levels, event, f"For {node.label}, the positive class")
        levels = Levels(
            np.append(np.delete(levels.values, place), levels.values[place : place + 1])
        )
    return Variable(node, "factor", levels=levels)


def _response(node: Node, values: Mapping[str, Any]) -> Variable:
    value = values[node.text]
    if is_call(node, "C", "factor"):
        raise BetahatError(
            f"The response {node.text} is a factor, but this model needs numbers. Remove "
            f"{node.text.partition('(')[0]}() or, to predict a class, use classify."
        )
    if isinstance(value, Labels) and value.levels.dtype == object:
        raise BetahatError(
            f"The response {node.label!r} is text, such as {value.levels[value.codes[0]]!r}. "
            "Convert it to numbers or, to predict a class, use classify."
        )
    variable = numeric_variable(node, value)
    return replace(variable, kind="wide") if variable.kind == "sparse" else variable


def column_kind(column: Column) -> str:
    if is_categorical(column):
        kind = column.levels.dtype.kind if isinstance(column, Labels) else "b"
        return {"b": "truth", "O": "text"}.get(kind, "number")
    return "date" if is_date(column) else "number"
