"""A source seen through a design: the blocks that a fit passes over."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from betahat.core.errors import BetahatError
from betahat.core.limits import require_memory
from betahat.core.notes import Note
from betahat.core.threads import ordered_map
from betahat.data.columns import Batch
from betahat.data.source import MemorySource, Source
from betahat.design.checksums import compute_column_checksum, compute_response_checksum
from betahat.design.design import Design
from betahat.design.ranges import ColumnRanges
from betahat.design.remarks import design_notes
from betahat.design.screening import Screened, Tally, screen
from betahat.design.spec import Spec
from betahat.design.survey import Survey
from betahat.design.weights import repeat_rows
from betahat.numerics import tuning
from betahat.numerics.block import Block


def changed_error() -> BetahatError:
    return BetahatError(
        "The data has changed since the fit read it, or is not the data that was fitted. Fit "
        "again or, to score other rows, use predict, augment or evaluate."
    )


def training_block(design: Design, screened: Screened) -> tuple[Block | None, Tally]:
    rows, values, tally = screened
    if not len(rows):
        return None, tally
    codes, responses = design.encode(values), design.response_columns(values)
    keys = {text: levels.encode(values[text]) for text, levels in design.keys.items()}
    classes = responses if any(response.levels for response in design.responses) else []
    if any(each.min() < 0 for each in (*codes.values(), *keys.values(), *classes)):
        raise changed_error()
    block = design.block(rows, values, codes, responses)
    block.extras.update({key_name(text): own for text, own in keys.items()})
    if "frequency" in block.extras:
        tally = replace(tally, copies=float(block.extras["frequency"].sum()))
    elif block.weights is not None:
        tally = replace(tally, log_weights=float(np.log(block.weights).sum()))
    return block, replace(tally, checksum=compute_response_checksum(block))


def key_name(text: str) -> str:
    """The extra in which a block holds a key's codes."""
    return f"key {text}"


@dataclass(frozen=True)
class _Visit:
    """One pass's work on a batch. It holds no data, so it can be sent to a cluster."""

    design: Design
    summarise: Callable[[Block], Any]
    # Whether to skip the scan for gaps, and how to tell afterwards that there were some.
    trusting: bool
    finite: Callable[[Any], bool] | None

    def __call__(self, batch: Batch) -> tuple[Tally, Any]:
        design = self.design
        unscanned = design.self_checking if self.trusting else ()
        block, tally = training_block(
            design, screen(design.spec, design.states, design.spec.nodes, batch, unscanned)
        )
        summary = None if block is None else self.summarise(block)
        if block is not None:
            tally = replace(
                tally,
                column_checksum=compute_column_checksum(design.spec, batch, block.rows),
                ranges=ColumnRanges.of(design.ranges.pending, batch, block.rows),
            )
        if self.trusting and self.finite is not None:
            # Rows that were dropped may also have had gaps, which belong in the count.
            if (
                tally.missing
                or tally.weightless
                or (block is not None and not self.finite(summary))
            ):
                return replace(self, trusting=False)(batch)
        return tally, summary


class Rows:
    """Passes over the usable rows. After any pass, `tally` says what became of all the rows."""

    def __init__(
        self, source: Source, design: Design, sample: Screened | None = None, whole: bool = False
    ) -> None:
        self.source, self.design = source, design
        self._tally: Tally | None = None
        self._blocks: list[Block] | None = None
        self._sample: Block | None = None
        self._suspicious = self._keeping = False
        if sample is not None:
            self._sample, tally = training_block(design, sample)
            self._suspicious = tally.missing + tally.weightless > 0
            if whole and self._sample is not None:
                self._blocks, self._tally = [self._sample], tally

    @classmethod
    def again(cls, source: Source, design: Design) -> Rows:
        """For more fitting with a design that is already learnt."""
        survey = Survey(source, design.spec)
        survey.states = design.states
        rows = cls(source, design, survey.usable_sample(), survey.is_whole)
        rows.remember()
        return rows

    @property
    def block_rows(self) -> int:
        layout = self.design.layout
        cells = [g.cells for g in layout.groupings] + [
            len(levels) for levels in self.design.keys.values()
        ]
        return tuning.block_rows(layout.width, max(cells, default=0))

    @property
    def tally(self) -> Tally:
        if self._tally is None:
            self.reduce(lambda block: 0)
        assert self._tally is not None
        return self._tally

    @property
    def observation_count(self) -> int:
        """The rows in use or, with frequency weights, the sum of the weights."""
        return int(self.tally.copies) or self.tally.used

    def _visit(
        self, summarise: Callable[[Block], Any], finite: Callable[[Any], bool] | None
    ) -> _Visit:
        if self._tally is not None:
            return _Visit(
                self.design, summarise, not (self._tally.missing or self._tally.weightless), None
            )
        return _Visit(self.design, summarise, finite is not None and not self._suspicious, finite)

    def _record(self, tally: Tally) -> None:
        if self._tally is not None and tally.fingerprint != self._tally.fingerprint:
            raise changed_error()
        if not tally.used:
            raise tally.no_rows_error()
        self._tally = tally
        self.design.ranges.record(tally.ranges)

    def reduce[Summary](
        self,
        summarise: Callable[[Block], Summary],
        merge: Callable[[Summary, Summary], Summary] = operator.add,
        finite: Callable[[Summary], bool] | None = None,
    ) -> Summary:
        if self._blocks is not None:
            return reduce(merge, self.stream(summarise))

        if self._keeping:
            self._keeping = False
            self._blocks, result = self.reduce(
                lambda block: ([block], summarise(block)),
                lambda a, b: (a[0] + b[0], merge(a[1], b[1])),
                None if finite is None else lambda both: finite(both[1]),
            )
            return result

        def merge_both(a: tuple[Tally, Any], b: tuple[Tally, Any]) -> tuple[Tally, Any]:
            return a[0] + b[0], b[1] if a[1] is None else a[1] if b[1] is None else merge(
                a[1], b[1]
            )

        tally, summary = self.source.reduce(
            self._visit(summarise, finite), merge_both, self.block_rows
        )
        self._record(tally)
        return summary

    def stream[Result](self, function: Callable[[Block], Result]) -> Iterator[Result]:
        """The function's value on each block that has rows, in order."""
        if self._blocks is not None:
            yield from (map if len(self._blocks) == 1 else ordered_map)(function, self._blocks)
            return
        total = Tally()
        for tally, result in self.source.stream(self._visit(function, None), self.block_rows):
            total += tally
            if tally.used:
                yield result
        self._record(total)

    def remember(self) -> None:
        """Prepare for many passes. Data that is in memory anyway keeps its blocks."""
        self.source.expect_passes()
        self._keeping = isinstance(self.source, MemorySource)

    def sample(self) -> Block:
        assert self._sample is not None
        return self._sample

    def glimpse(self) -> Rows | None:
        """About an eighth of the rows, from all over, if they are in memory, many, and all in
        use."""
        if not isinstance(self.source, MemorySource) or self.source.size < 32 * self.sample().size:
            return None
        if self.design.spec.where is not None or self._suspicious:
            return None
        part = Rows(self.source.eighth(), self.design)
        part._sample = self._sample
        return part

    def repeat_by_frequency(self) -> Rows:
        """In memory, the rows with each frequency weight as that many rows of the same number."""
        if self.design.spec.weight_type != "frequency":
            return self
        require_memory(
            16.0 * self.observation_count * self.design.layout.width,
            f"Repeating rows by their frequency, to {self.observation_count:,} rows,",
            "Use ols or glm, which do not repeat them.",
        )
        repeated = Rows(self.source, self.design)
        repeated._blocks = self.reduce(lambda block: [repeat_rows(block)])
        repeated._tally, repeated._sample = self.tally, repeat_rows(self.sample())
        return repeated

    def whole(self) -> Block | None:
        return self._blocks[0] if self._blocks is not None and len(self._blocks) == 1 else None

    def keys(self, role: str) -> dict[str, int]:
        """For each key in this role, its extra's name and its number of levels."""
        return {
            key_name(node.text): len(self.design.keys[node.text])
            for node in self.design.spec.keys.get(role, ())
        }

    def notes(self) -> list[Note]:
        return design_notes(self.design, self.tally, self._sample)


def with_rows[Result](source: Source, spec: Spec, use: Callable[[Rows], Result]) -> Result:
    """Learn the design and use its rows.

    Levels are first taken from a sample, which saves a pass. If the sample missed one, they are
    counted over all the rows, and the work starts again.
    """
    survey = Survey(source.select(spec.columns or source.names[:1], spec.label_columns), spec)
    survey.learn_states()
    sample = survey.usable_sample()
    guessed = True
    try:
        design, guessed = survey.design(sample, guess=True)
        return use(Rows(survey.source, design, sample, survey.is_whole))
    except BetahatError:
        if not guessed or survey.is_whole:
            raise
    return use(Rows(survey.source, survey.design(sample, guess=False)[0], sample))
