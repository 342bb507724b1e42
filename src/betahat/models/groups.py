"""`by=`: one fit for each group, for any model."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from math import prod
from typing import cast

import numpy as np

from betahat.core.arrays import Ints
from betahat.core.errors import BetahatError, counted, listing
from betahat.core.notes import Note
from betahat.core.threads import ordered_map
from betahat.data.columns import Batch, Labels, compacted
from betahat.data.source import MemorySource, Source
from betahat.design.rows import Rows, with_rows
from betahat.design.screening import selected
from betahat.design.spec import Spec
from betahat.models.registry import Model, refit
from betahat.numerics.block import Block, joint_key
from betahat.numerics.keyed import KeyedSums
from betahat.results.grouped import GroupedFit
from betahat.results.groups import Groups, runs
from betahat.results.recipe import Recipe
from betahat.results.single import SingleFit

# Notes that are not warnings, but still bear on a group's estimates.
_CAVEATS = ("not_invertible", "not_unique", "persistent_series", "selection", "shrinkage")


def _occurring_keys(rows: Rows) -> Ints:
    keys = rows.keys("by")

    def summarise(block: Block) -> KeyedSums:
        return KeyedSums.of(*joint_key(block, keys), lambda _, cells: np.zeros((cells, 1)))

    return rows.reduce(summarise).totals()[0]


def _find_all_groups(source: Source, spec: Spec) -> Groups:
    """Return the groups of the selected rows, including those in which no row is complete."""
    nodes = spec.keys["by"]

    def collect_groups(rows: Rows) -> Groups:
        return Groups(nodes, [rows.design.keys[node.text] for node in nodes], _occurring_keys(rows))

    key_spec = Spec(intercept=True, where=spec.where, keys={"by": nodes}).resolved(source)
    return with_rows(source, key_spec, collect_groups)


def _slimmed(batch: Batch) -> Batch:
    """Without the levels that only other groups have."""
    columns = dict(batch.columns)
    for name, column in columns.items():
        if isinstance(column, Labels) and len(column.levels) > 4 * len(column) + 16:
            used, codes = compacted(column.codes, len(column.levels))
            columns[name] = replace(column, codes=codes, levels=column.levels[used])
    return replace(batch, columns=columns)


def _fit_each(
    recipe: Recipe, rows: Rows, groups: Groups, wanted: Ints, threaded: bool
) -> tuple[dict[int, SingleFit], dict[int, str]]:
    """Fit these groups one by one, exactly as if each were the whole data."""
    spec = rows.design.spec
    singles: dict[int, SingleFit] = {}
    failures: dict[int, str] = {}
    if not len(wanted):
        return singles, failures

    def members(batch: Batch) -> Batch:
        batch = selected(spec, batch)
        return (
            batch.take(np.flatnonzero(np.isin(groups.of_rows(batch), wanted)))
            if batch.size
            else batch
        )

    batch = rows.source.gather(members, "Fitting groups one by one")
    own_recipe, own_spec = (
        replace(recipe, options=recipe.options | {"by": None}),
        replace(rows.design.ungrouped.spec, notes=()),
    )

    def fit(run: tuple[int, Ints]) -> None:
        try:
            singles[run[0]] = cast(
                SingleFit,
                refit(own_recipe, own_spec, MemorySource.of(_slimmed(batch.take(run[1])))),
            )
        except BetahatError as error:
            failures[run[0]] = str(error)

    list((ordered_map if threaded else map)(fit, runs(groups.of_rows(batch))))
    return dict(sorted(singles.items())), dict(sorted(failures.items()))


def _notes(groups: Groups, singles: dict[int, SingleFit], failures: Collection[int]) -> list[Note]:
    notes = []
    if failures:
        # Notes are saved and printed in reports, so this one takes no text from the errors.
        labels = [groups.labels[group] for group in sorted(failures)]
        message = (
            f"{counted(len(labels), 'group')} could not be fitted ({listing(labels)}). For the "
            f"cause, evaluate fit[{labels[0]!r}], or fit that group alone with where=."
        )
        notes.append(Note("group_failed", message, warning=True))
    warned = [
        (group, note)
        for group, fit in singles.items()
        for note in fit.notes
        if note.warning or note.kind in _CAVEATS
    ]
    for kind, count in Counter(note.kind for _, note in warned).items():
        group, note = next(pair for pair in warned if pair[1].kind == kind)
        others = f" and {counted(count - 1, 'other')}" if count > 1 else ""
        notes.append(
            Note(kind, f"In group {groups.labels[group]!r}{others}: {note.message}", note.warning)
        )
    return notes


def fit_groups(recipe: Recipe, spec: Spec, source: Source, model: Model) -> GroupedFit:
    def use(rows: Rows) -> GroupedFit:
        design, nodes = rows.design, spec.keys["by"]
        if prod(rows.keys("by").values()) >= 2**62:
            raise BetahatError(
                "The by= columns have too many combinations. Join them into one column."
            )
        keys, stack = (model.stacked and model.stacked(recipe, rows)) or (
            _occurring_keys(rows),
            None,
        )
        groups = Groups(nodes, [design.keys[node.text] for node in nodes], keys)
        if recipe.model == "arima" and rows.tally.missing:
            # A series with no observed value must still have a status in the forecast.
            groups = _find_all_groups(source, spec)
        rest = np.arange(len(groups)) if stack is None else np.flatnonzero(~stack.solved)
        singles, failures = (model.together and model.together(recipe, rows, groups)) or _fit_each(
            recipe, rows, groups, rest, model.threaded
        )
        if len(failures) == len(groups):
            raise BetahatError(f"No group could be fitted. In {groups.labels[0]!r}: {failures[0]}")
        notes = (
            *(n for n in rows.notes() if n.kind != "missing" or recipe.model != "arima"),
            *_notes(groups, singles, failures.keys()),
        )
        outputs = next((fit.design.outputs for fit in singles.values()), ())
        stack = stack if len(rest) < len(groups) else None
        return GroupedFit(
            model.title(recipe),
            recipe,
            replace(design.without_keys(), outputs=outputs) if outputs else design.without_keys(),
            notes,
            None,
            rows.tally.fingerprint,
            groups,
            stack,
            singles,
            failures,
        )

    return with_rows(source, spec, use)
