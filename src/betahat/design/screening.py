"""Which rows of a batch a fit uses. One mask covers everything that the fit reads."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from betahat.core.arrays import Ints, Mask
from betahat.core.errors import BetahatError, counted
from betahat.core.notes import Note
from betahat.data.columns import Batch, Labels, gaps
from betahat.design.evaluation import Evaluator
from betahat.design.learning import State
from betahat.design.ranges import ColumnRanges
from betahat.design.spec import Spec
from betahat.design.values import (
    Misuse,
    Value,
    as_number,
    as_truth,
    either,
    is_constant,
    taken,
    unusable_rows,
)
from betahat.design.weights import find_fractional_weight
from betahat.formula.tree import Name, Node
from betahat.numerics.block import row_numbers


@dataclass(frozen=True)
class Span:
    """The range of a model's only input, for calibration."""

    ends: list[float] | None = None

    @classmethod
    def of(cls, spec: Spec, batch: Batch, kept: Ints | slice) -> Span:
        column = batch.columns[spec.inputs[0]] if len(spec.inputs) == 1 else None
        if not isinstance(column, np.ndarray) or column.ndim > 1 or column.dtype.kind not in "fiu":
            return cls()
        column = column[kept]
        return cls([float(column.min()), float(column.max())] if len(column) else None)

    def __add__(self, other: Span) -> Span:
        ends = (self.ends or []) + (other.ends or [])
        return Span([min(ends), max(ends)] if ends else None)


@dataclass(frozen=True)
class Tally:
    """What became of the rows."""

    rows: int = 0
    unselected: int = 0
    missing: int = 0
    weightless: int = 0
    missing_by_column: Counter[str] = field(default_factory=Counter)
    log_weights: float = 0.0
    # Of some responses and their row numbers, to notice rows that have moved.
    checksum: int = 0
    span: Span = field(default_factory=Span)
    # The same of every column in use.
    column_checksum: int = 0
    # The sum of frequency weights.
    copies: float = 0.0
    ranges: ColumnRanges = field(default_factory=ColumnRanges)

    @property
    def used(self) -> int:
        return self.rows - self.unselected - self.missing - self.weightless

    @property
    def fingerprint(self) -> list[int]:
        return [self.rows, self.used, self.checksum % 2**52, self.column_checksum % 2**52]

    def matches(self, fingerprint: list[int]) -> bool:
        """A fingerprint from format version 1 lacks the last entry."""
        return self.fingerprint[: len(fingerprint)] == fingerprint

    def __add__(self, other: Tally) -> Tally:
        return Tally(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def notes(self) -> list[Note]:
        notes = []
        if self.unselected:
            notes.append(
                Note(
                    "where", f"where= left out {counted(self.unselected, 'row')} of {self.rows:,}."
                )
            )
        if self.missing:
            worst = self.missing_by_column.most_common()
            causes = ", ".join(
                [f"{name} {count:,}" for name, count in worst[:6]] + ["..."] * (len(worst) > 6)
            )
            notes.append(
                Note(
                    "missing",
                    f"Dropped {counted(self.missing, 'row')} with missing values ({causes}).",
                )
            )
        if self.weightless:
            notes.append(
                Note("zero_weight", f"Left out {counted(self.weightless, 'row')} of weight zero.")
            )
        return notes

    def no_rows_error(self) -> BetahatError:
        if not self.rows:
            return BetahatError("The data has no rows.")
        return BetahatError(
            " ".join(["There are no usable rows.", *(note.message for note in self.notes())])
        )


class Screened(NamedTuple):
    rows: Ints | range
    # By each node's text.
    values: dict[str, Value]
    tally: Tally


class Faults(NamedTuple):
    missing: Mask | None
    missing_by_column: dict[str, Mask]
    # For each node, the rows where it is infinite or undefined although no input is missing.
    undefined: list[tuple[Node, Mask]]


def evaluate_nodes(nodes: Sequence[Node], evaluate: Evaluator, size: int) -> dict[str, Value]:
    values = {}
    for node in nodes:
        value = evaluate(node)
        if is_constant(value):
            if isinstance(value, str | list):
                raise BetahatError(
                    f"{node.text} is not a column. Put an awkward name in backticks, not quotes."
                )
            value = np.full(size, value)
        values[node.text] = value
    return values


def find_faults(nodes: Sequence[Node], values: Mapping[str, Value], batch: Batch) -> Faults:
    missing, by_column, undefined = None, dict[str, Mask](), []
    for node in nodes:
        if (rows := unusable_rows(values[node.text])) is None:
            continue
        for name in node.names:
            if name in batch.columns and (own := gaps(batch.columns[name])) is not None:
                own = own & rows
                by_column[name] = by_column.get(name, own) | own
                missing = either(missing, own)
        undefined.append((node, rows))
    if missing is not None:
        undefined = [(node, rows & ~missing) for node, rows in undefined]
    return Faults(missing, by_column, [(node, rows) for node, rows in undefined if rows.any()])


def describe_undefined(node: Node, batch: Batch, place: int) -> str:
    row = f"row {batch.rows[place]} (counting from 0)"
    if isinstance(node, Name):
        return f"Column {node.name!r} is infinite in {row}."
    inputs = [(name, batch.columns[name]) for name in node.names if name in batch.columns]
    shown = [f"{n} = {c[place]}" for n, c in inputs if not isinstance(c, Labels) and c.ndim == 1]
    return f"{node.text} is undefined or infinite in {row}, where {', '.join(shown[:4])}."


def selected(spec: Spec, batch: Batch) -> Batch:
    if spec.where is None or not batch.size:
        return batch
    try:
        holds, _ = as_truth(Evaluator(batch.columns, {})(spec.where))
    except Misuse as error:
        raise BetahatError(f"In where={spec.where.text!r}: {error}.") from None
    return batch if holds.all() else batch.take(np.flatnonzero(np.broadcast_to(holds, batch.size)))


def numbers_of(role: str, node: Node, values: Mapping[str, Value]) -> Value:
    try:
        return as_number(values[node.text])
    except Misuse as error:
        raise BetahatError(f"In {role}={node.label!r}: {error}.") from None


def _weightless(spec: Spec, values: Mapping[str, Value], batch: Batch) -> Mask | None:
    found = None
    for role, node in spec.numbers.items():
        if node.text not in values:
            continue
        numbers = numbers_of(role, node, values)
        if role == "weights" and spec.weight_type == "frequency":
            if (index := find_fractional_weight(numbers)) is not None:
                raise BetahatError(
                    f"weight_type='frequency' requires whole numbers, but {node.label} is "
                    f"{numbers[index]:g} in row {batch.rows[index]} (counting from 0). Use "
                    "weight_type='sampling' or 'precision'."
                )
        if numbers.min() > 0:
            continue
        wrong = numbers <= 0 if role.startswith("sigma") else numbers < 0
        if wrong.any():
            place = int(wrong.argmax())
            raise BetahatError(
                f"{role} must be "
                f"{'positive' if role.startswith('sigma') else 'zero or more, never negative'}, "
                f"but {node.label} is {numbers[place]:g} in row {batch.rows[place]} (counting "
                "from 0)."
            )
        found = either(found, numbers == 0)
    return found


def screen(
    spec: Spec,
    states: Mapping[str, State],
    nodes: Sequence[Node],
    batch: Batch,
    unscanned: Container[str] = (),
) -> Screened:
    """Evaluate the nodes on the usable rows. The `unscanned` are taken to have no gaps."""
    total, batch = batch.size, selected(spec, batch)
    if not batch.size:
        return Screened(batch.rows, {}, Tally(total, total))
    values = evaluate_nodes(nodes, Evaluator(batch.columns, states), batch.size)
    faults = find_faults([node for node in nodes if node.text not in unscanned], values, batch)
    weightless = _weightless(spec, values, batch)
    for node, rows in faults.undefined:
        if (rows := rows if weightless is None else rows & ~weightless).any():
            problem = describe_undefined(node, batch, int(rows.argmax()))
            raise BetahatError(f"{problem} Correct such rows, or leave them out with where=.")
    dropped = either(faults.missing, weightless)
    if dropped is None:
        return Screened(
            batch.rows,
            values,
            Tally(total, total - batch.size, span=Span.of(spec, batch, slice(None))),
        )
    by_column = Counter({name: int(rows.sum()) for name, rows in faults.missing_by_column.items()})
    missing = 0 if faults.missing is None else int(faults.missing.sum())
    tally = Tally(total, total - batch.size, missing, int(dropped.sum()) - missing, +by_column)
    kept = np.flatnonzero(~dropped)
    tally = replace(tally, span=Span.of(spec, batch, kept))
    return Screened(
        row_numbers(batch.rows)[kept], {k: taken(v, kept) for k, v in values.items()}, tally
    )
