"""Least squares with factors of very many levels, by the Frisch-Waugh-Lovell theorem.

One pass sums the other columns by level. The levels' effects on each of them are solved for, and
the accuracy ladder then runs on what is left of those columns.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
from scipy import sparse

from betahat.core.arrays import Floats, Ints
from betahat.numerics import doubled
from betahat.numerics.attempt import Norms
from betahat.numerics.block import Block, Mapped, Passes, add_each, design_columns
from betahat.numerics.cholesky import row_norms
from betahat.numerics.ladder import climb
from betahat.numerics.layout import Indicators, Layout, plain_layout
from betahat.numerics.level_effects import TOLERANCE, LevelSystem
from betahat.numerics.moments import rough_means
from betahat.numerics.products import ByCell, sum_products
from betahat.numerics.solution import Solution


@dataclass(frozen=True)
class _Split:
    """A design as absorbed terms and other columns.

    An absorbed term has a level for each of its columns, and a last one for rows with none of them.
    """

    layout: Layout
    terms: list[Indicators]

    @cached_property
    def intercept(self) -> Ints:
        return np.flatnonzero(self.layout.pick == self.layout.starts[-1])

    @cached_property
    def others(self) -> Ints:
        chosen = np.ones(len(self.layout.pick), bool)
        chosen[self.intercept] = False
        for term in self.terms:
            chosen[term.columns] = False
        return np.flatnonzero(chosen)

    @cached_property
    def sizes(self) -> list[int]:
        return [term.columns.stop - term.columns.start + 1 for term in self.terms]

    @cached_property
    def levels_by_cell(self) -> list[Ints]:
        result = []
        for (grouping, columns), size in zip(self.terms, self.sizes, strict=True):
            cells, values = self.layout.groupings[grouping]
            own = (self.layout.pick[columns] - self.layout.starts[grouping]) // len(values)
            result.append(np.full(cells, size - 1, np.int32))
            result[-1][own] = np.arange(size - 1)
        return result

    @cached_property
    def _remainder(self) -> tuple[Layout, list[int]]:
        """The layout of the other columns alone, and the groupings that it keeps."""
        layout, pick = self.layout, self.layout.pick[self.others]
        owners = np.searchsorted(layout.starts, pick, side="right") - 1
        used = [g for g in range(len(layout.groupings)) if g in owners]
        dropped = np.diff(layout.starts) * [
            g not in used and g < len(layout.groupings) for g in range(len(layout.starts) - 1)
        ]

        def moved(full: Ints) -> Ints:
            owner = np.searchsorted(layout.starts, full, side="right") - 1
            return full - np.append(0, np.cumsum(dropped))[owner]

        return Layout(
            layout.width,
            moved(pick),
            layout.responses,
            tuple(layout.groupings[g] for g in used),
            layout.sparse,
            signed_columns=np.searchsorted(self.others, layout.signed_columns),
            signed_full=moved(layout.signed_full),
            signs=layout.signs,
        ), used

    def __call__(self, block: Block) -> Block:
        """The other columns as values, and the absorbed terms' levels as codes."""
        layout, used = self._remainder
        pairs = zip(self.terms, self.levels_by_cell, strict=True)
        levels = [table.take(block.codes[term.grouping]) for term, table in pairs]
        if not layout.starts[-1] and np.array_equal(layout.pick, np.arange(1, layout.width)):
            return replace(block, codes=levels)
        rest = replace(block, codes=[block.codes[g] for g in used])
        columns = list(design_columns(rest, layout, rest.values()))
        lows = {}
        if block.lows:
            lows = dict(enumerate(design_columns(rest, layout, rest.low_values(), sparse=False), 1))
        return replace(block, columns=columns, lows=lows, codes=levels, sparse=None)

    def on_design(self, by_level: Floats, weights: list[Floats], constant: Floats) -> Floats:
        """Rows of effects by level, plus a constant, as rows of coefficients on the design."""
        result = np.zeros((len(by_level), self.layout.predictors))
        parts = np.split(by_level, np.cumsum(self.sizes)[:-1], axis=1)
        for term, part, weight in zip(self.terms, parts, weights, strict=True):
            baseline = part[:, np.flatnonzero(weight)[-1]]
            result[:, term.columns] = (part - baseline[:, None])[:, :-1] * (weight[:-1] > 0)
            constant = constant + baseline
        if len(self.intercept):
            result[:, self.intercept[0]] = constant
        else:
            columns, weight = self.carrier(weights)
            result[:, columns] += constant[:, None] * (weight[:-1] > 0)
        return result

    def carrier(self, weights: list[Floats]) -> tuple[slice, Floats]:
        """The term whose columns add up to the constant, in a model with no intercept."""
        pairs = zip(self.terms, weights, strict=True)
        return next((term.columns, weight) for term, weight in pairs if not weight[-1])


@dataclass(frozen=True)
class _Crossing:
    """The weight of each pair of levels of two factors, as rows that wait to be summed."""

    parts: list[tuple[Ints, Ints, Floats]]
    shape: tuple[int, int]

    def __add__(self, other: _Crossing) -> _Crossing:
        merged = _Crossing(self.parts + other.parts, self.shape)
        if sum(len(part[0]) for part in merged.parts[1:]) < max(len(self.parts[0][0]), 1 << 22):
            return merged
        summed = merged.matrix().tocoo()
        return _Crossing([(summed.row, summed.col, summed.data)], self.shape)

    def matrix(self) -> Any:
        rows, columns, weights = (np.concatenate(each) for each in zip(*self.parts, strict=True))
        return sparse.csr_array((weights, (rows, columns)), self.shape)


def _level_sums(passes: Passes, sizes: list[int], shift: Floats, units: Floats) -> tuple[Any, ...]:
    pairs = [(0, value) for value in range(len(shift))]

    def summarise(block: Block) -> tuple[Any, ...]:
        requests = [
            ByCell(codes, size, pairs) for codes, size in zip(block.codes, sizes, strict=True)
        ]
        weights = np.ones(block.size) if block.weights is None else block.weights
        crossings = [
            _Crossing([(block.codes[a], block.codes[b], weights)], (sizes[a], sizes[b]))
            for a, b in combinations(range(len(sizes)), 2)
        ]
        squares = (block.values(shift) / units[:, None]) ** 2 @ weights
        return squares, np.vstack(sum_products(block, shift, requests, leading=0)[1]), *crossings

    return passes.reduce(summarise, add_each, lambda summary: bool(np.isfinite(summary[0]).all()))


def absorb(passes: Passes, layout: Layout, terms: list[Indicators]) -> Solution:
    """Solve, with these terms absorbed. Together with the intercept they must span the constant."""
    split = _Split(layout, sorted(terms, key=lambda term: term.columns.start - term.columns.stop))
    sizes, responses, count = split.sizes, layout.responses, len(split.others) - layout.responses
    starts = np.append(0, np.cumsum(sizes))
    sample = split(passes.sample())
    shift = np.append(0, rough_means(sample)[1:])
    units = np.abs(sample.values()).max(axis=1)
    units[units == 0] = 1
    squares, sums, *crossings = _level_sums(Mapped(passes, split), sizes, shift, units)
    norms, total = (np.sqrt(squares) * units)[1:], squares[0]
    weights = np.split(sums[:, 0], starts[1:-1])
    pairs = combinations(range(len(sizes)), 2)
    system = LevelSystem(weights, {p: c.matrix() for p, c in zip(pairs, crossings, strict=True)})
    effects, converged = system.solve(sums[:, 1:], norms)
    by_column = np.ascontiguousarray(effects.T)

    def within(block: Block) -> Block:
        block = split(block)
        values = block.values(shift)[1:]
        for start, codes in zip(starts, block.codes, strict=False):
            for value, own in zip(values, by_column, strict=True):
                value -= own[start:].take(codes)
        extras = block.extras | {"level": block.codes[0]}
        return replace(block, columns=list(values), lows={}, codes=[], extras=extras)

    means = sums[: sizes[0], 1:].sum(axis=0) / total
    centred = norms * np.sqrt(
        np.maximum(1 - (means / np.where(norms > 0, norms, 1)) ** 2 * total, 0)
    )
    uncentred = row_norms(np.column_stack([centred, (means + shift[1:]) * np.sqrt(total)]))
    # Conjugate gradients leave more behind than one division does.
    slack = norms * (TOLERANCE if len(sizes) == 1 else 1e3 * TOLERANCE)
    outer = Norms(uncentred, centred, float(np.sqrt(total)), slack)
    inner = climb(Mapped(passes, within), plain_layout(count, responses), outer)

    def on_design(on_others: Floats) -> Floats:
        """Coefficients on the other columns, with the levels' that cancel their effects."""
        result = split.on_design(-on_others @ by_column, weights, -on_others @ shift[1:])
        result[:, split.others[:count]] = on_others[:, :count]
        return result

    coefficients = doubled.exact(
        on_design(np.hstack([inner.coefficients.high, -np.eye(responses)]))
    )
    redundancy, probes = system.redundancy()
    random = np.random.default_rng(0)
    loose = split.on_design(probes.T, weights, np.zeros(2))
    loose[np.abs(loose) < 1e-6] = 0
    aliased, column_sizes = np.zeros(layout.predictors, bool), np.ones(layout.predictors)
    for term, weight in zip(split.terms, weights, strict=True):
        empty = term.columns.start + np.flatnonzero(weight[:-1] == 0)
        loose[:, empty] = random.normal(size=(2, len(empty)))
        if not weight[-1] and (len(split.intercept) or split.carrier(weights)[0] != term.columns):
            aliased[term.columns.start + np.flatnonzero(weight)[-1]] = True
    aliased |= loose.any(axis=0)
    aliased[split.others[:count]], column_sizes[split.others[:count]] = inner.aliased, inner.sizes
    null = on_design(np.pad(inner.null, ((0, 0), (0, responses))))
    level_weights, weight_unit = weights[0], inner.whitening.basis.scaling

    def leverage(working: Block) -> Floats:
        own = working.weighted(1 / level_weights[working.extras["level"]])
        return np.ldexp(own, 2 * weight_unit.weight_exponent) if weight_unit else own

    return replace(
        inner,
        coefficients=coefficients,
        aliased=aliased,
        null=np.vstack([null, loose[loose.any(axis=1)]]),
        covered=split.others[:count],
        rank=inner.rank + int(np.count_nonzero(sums[:, 0])) - redundancy,
        sizes=column_sizes,
        fragile=split.others[inner.fragile],
        method=f"absorbed, {inner.method}",
        passes=inner.passes + 1,
        trusted=inner.trusted and converged,
        whitening=replace(
            inner.whitening, prepare=within, absorbed_leverage=leverage if len(sizes) == 1 else None
        ),
        absorbed=tuple(term.columns for term in split.terms),
    )
