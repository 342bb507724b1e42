"""Rows to be scored: every one is kept, with a status that says whether it can be."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, cast

import numpy as np

from betahat.core.arrays import Array, Floats, Ints, Mask
from betahat.core.errors import BetahatError, listing
from betahat.data.columns import Batch, Labels, gaps, level_names, text_levels
from betahat.design.design import Design
from betahat.design.evaluation import Evaluator, is_learnt, learnt_inputs
from betahat.design.imputing import FILLS
from betahat.design.levels import UNSEEN, Levels, labels_of
from betahat.design.screening import describe_undefined, evaluate_nodes, find_faults
from betahat.design.survey import blaming, column_kind
from betahat.design.values import as_number, parse_date, taken
from betahat.design.variables import Variable
from betahat.formula.tree import FEATURES, Name, Node, is_call
from betahat.numerics.block import Block, row_numbers


class Status(IntEnum):
    OK = 0
    EXTRAPOLATING = 1
    NOT_ESTIMABLE = 2
    UNSEEN_LEVEL = 3
    MISSING = 4
    SEPARATED = 5
    NOT_CONVERGED = 6


STATUS_NAMES = [status.name.lower().replace("_", " ") for status in Status]


@dataclass(frozen=True)
class NewRows:
    # The rows that can be scored, and their places in the batch (None for all of them).
    block: Block | None
    places: Ints | None
    status: Array
    # A warning about the first row that made a term undefined, or whose level was replaced.
    undefined: str | None


def required_nodes(design: Design) -> list[Node]:
    return [*design.spec.variables, *design.spec.offsets]


def as_trained(design: Design, batch: Batch) -> Batch:
    """The batch with dates where the fit had dates. A number there would be taken for days."""
    columns = dict(batch.columns)
    for name, column in batch.columns.items():
        trained, found = design.kinds.get(name), column_kind(column)
        if trained is None or (trained == "date") == (found == "date"):
            continue
        if found == "text":
            dates = [blaming(Name(name), parse_date, level) for level in column.levels]
            columns[name] = column.mapped(np.array(dates, "M8[us]"), "NaT")
        elif (missing := gaps(column)) is not None and missing.all():
            columns[name] = (
                np.full(batch.size, "NaT", "M8[D]")
                if trained == "date"
                else np.full(batch.size, np.nan)
            )
        elif batch.size:
            raise BetahatError(
                f"Column {name!r} was a {trained} in the fit, but here it is a {found}. Convert it."
            )
    return replace(batch, columns=columns)


def unseen_error(label: str, value: Labels, place: int, row: int, known: list[str]) -> BetahatError:
    level = level_names(value.levels[value.codes[place : place + 1]])[0]
    return BetahatError(
        f"{label} is {level!r} in row {row} (counting from 0), a level that no training row had "
        f"(they had {listing(known)}). Pass unseen='missing' to leave such rows without a "
        "prediction, or fit with lump()."
    )


def _mode(design: Design, factor: Variable) -> int:
    """The place of the level that fills a factor's gaps; negative if there is none."""
    fills = design.states[FILLS]["fills"]
    fill = fills.get(factor.node.names[0]) if len(factor.node.names) == 1 else None
    if not isinstance(fill, dict) or factor.levels is None:
        return -1
    return factor.levels.places.get(level_names(np.array([fill["level"]]))[0], -1)


def new_rows(design: Design, batch: Batch, refuse_unseen: bool, scan: bool = True) -> NewRows:
    """Without `scan`, a gap in a plain number is left to show itself in the prediction."""
    status = np.zeros(batch.size, np.uint8)
    if not batch.size:
        return NewRows(None, np.zeros(0, int), status, None)
    nodes, evaluate = required_nodes(design), Evaluator(batch.columns, design.states)
    values = evaluate_nodes(nodes, evaluate, batch.size)

    def unseen_rows(node: Node, levels: Levels, codes: Ints) -> Mask:
        if (unseen := codes == UNSEEN).any() and refuse_unseen:
            place, labels = int(unseen.argmax()), labels_of(evaluate(node))
            raise unseen_error(node.label, labels, place, batch.rows[place], levels.names)
        return unseen

    unseen_inside: Any = np.False_
    for node in (p for root in nodes if design.states for p in root.walk() if is_learnt(p)):
        state = design.states[node.text]
        if is_call(node, FEATURES) and (inner := cast(Any, state).design).has_levels:
            own = new_rows(inner, batch, refuse_unseen).status
            unseen_inside = unseen_inside | (own == Status.UNSEEN_LEVEL)
        elif is_call(node, "ordered_binary"):
            levels, child = Levels(text_levels(state["levels"])), node.children[0]
            unseen_inside = unseen_inside | unseen_rows(
                child, levels, levels.encode(evaluate(child))
            )
        ranges = state.get("ranges", ())
        for source, (least, greatest) in zip(
            learnt_inputs(node, batch.columns), ranges, strict=False
        ):
            x = as_number(evaluate(source))
            status[(x < least) | (x > greatest)] = Status.EXTRAPOLATING
    codes, remark, excused = design.encode(values), None, np.zeros(1, bool)
    for variable in design.factors:
        assert variable.levels is not None
        own = codes[variable.text]
        if (
            design.spec.lenient
            and (unseen := own == UNSEEN).any()
            and (mode := _mode(design, variable)) >= 0
        ):
            codes[variable.text], excused = np.where(unseen, mode, own), excused | unseen
            remark = (
                f"In row {batch.rows[int(unseen.argmax())]} (counting from 0), "
                f"{variable.node.label} has a level that no "
                "training row had. Such rows are predicted as the commonest, "
                f"{variable.levels.names[mode]!r}."
            )
        status[unseen_rows(variable.node, variable.levels, codes[variable.text])] = (
            Status.UNSEEN_LEVEL
        )
    faults = find_faults(
        [n for n in nodes if scan or n.text not in design.self_checking], values, batch
    )
    undefined = remark
    for node, rows in faults.undefined:
        if (rows := rows & ~unseen_inside).any():
            undefined = (
                undefined
                or describe_undefined(node, batch, int(rows.argmax()))
                + " Such rows have no prediction."
            )
            status[rows] = Status.MISSING
    status[unseen_inside] = Status.UNSEEN_LEVEL
    if faults.missing is not None:
        status[faults.missing] = Status.MISSING
    optional = [
        n
        for n in design.spec.numbers.values()
        if set(design.spec.columns_of([n])) <= set(batch.columns)
    ]
    values = evaluate_nodes(optional, evaluate, batch.size) | values
    usable = status <= Status.EXTRAPOLATING
    if remark:
        status[excused & usable] = Status.UNSEEN_LEVEL
    if usable.all():
        return NewRows(design.block(batch.rows, values, codes, []), None, status, undefined)
    places = np.flatnonzero(usable)
    if not len(places):
        return NewRows(None, places, status, undefined)
    values = {text: taken(value, places) for text, value in values.items()}
    block = design.block(
        row_numbers(batch.rows)[places], values, {t: c[places] for t, c in codes.items()}, []
    )
    return NewRows(block, places, status, undefined)


def flag_far_rows(design: Design, batch: Batch, status: Array, names: Iterable[str]) -> None:
    """In place, give a status to the usable rows that are far outside the training range of any
    of these columns."""
    status[design.ranges.find_far_rows(batch, set(names)) & (status == Status.OK)] = (
        Status.EXTRAPOLATING
    )


def observed(design: Design, batch: Batch) -> Floats | None:
    """A row for each response, if the batch has them: its values, or its class's place.

    A gap is NaN, and a class that the fit never saw is -1.
    """
    spec = design.spec
    if not spec.responses or not set(spec.columns_of(spec.responses)) <= set(batch.columns):
        return None
    if not batch.size:
        return np.zeros((len(design.response_names), 0))
    values = evaluate_nodes(spec.responses, Evaluator(batch.columns, design.states), batch.size)
    parts = [
        part.T if getattr(part, "ndim", 1) == 2 else as_number(part)
        for part in design.response_columns(values)
    ]
    result = np.vstack(parts).astype(np.float64)
    if design.responses[0].levels:
        return np.where(result == UNSEEN, -1, np.where(result < 0, np.nan, result))
    result = np.repeat(result, len(design.outputs), axis=0) if design.outputs else result
    return np.where(np.isfinite(result), result, np.nan)
