"""The columns that are accumulated in place of the design's own.

A *working* column is a design column plus a combination of earlier ones, times a power of two. So
the working columns span the same nested spaces, and the model is never changed. Most are only
shifted. A column that nearly depends on earlier ones is *replaced* by what is left of it.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from betahat.core.arrays import Floats, Ints
from betahat.numerics import doubled
from betahat.numerics.block import Block, Passes
from betahat.numerics.combinations import combine
from betahat.numerics.doubled import Doubled
from betahat.numerics.layout import Layout
from betahat.numerics.moments import Moments, moments_of, rough_means


@dataclass(frozen=True)
class Scaling:
    """Powers of two that bring the values, and the roots of the weights, near 1."""

    exponents: Ints
    weight_exponent: int

    def __call__(self, block: Block) -> Block:
        values = np.ldexp(block.values(), -self.exponents[: block.width, None])
        lows = {value: np.ldexp(low, -self.exponents[value]) for value, low in block.lows.items()}
        weights = block.weights
        if weights is not None:
            weights = np.ldexp(weights, -2 * self.weight_exponent)
        return replace(block, columns=list(values[1:]), lows=lows, weights=weights)


def _largest(block: Block) -> Floats:
    largest = np.abs(block.values()).max(axis=1)
    largest[0] = 1.0 if block.weights is None else np.sqrt(block.weights.max())
    return largest


@dataclass(frozen=True)
class Basis:
    layout: Layout
    shift: Floats
    scaling: Scaling | None = None
    # For each replaced column, its coefficients on the (scaled) design columns.
    replaced: dict[int, Doubled] = field(default_factory=dict)
    # For each aliased column, the combination that it ends, which is zero on every row.
    aliased: dict[int, Floats] = field(default_factory=dict)

    @classmethod
    def centred(cls, layout: Layout, sample: Block, scaling: Scaling | None = None) -> Basis:
        means = rough_means(scaling(sample) if scaling else sample)
        return cls(layout, means * layout.shiftable, scaling)

    @classmethod
    def rescaled(cls, layout: Layout, passes: Passes) -> Basis:
        exponents = np.frexp(passes.reduce(_largest, lambda a, b: np.maximum(a, b)))[1].astype(
            np.int64
        )
        weight_exponent = 0 if passes.sample().weights is None else int(exponents[0])
        exponents[0] = 0
        return cls.centred(layout, passes.sample(), Scaling(exponents, weight_exponent))

    @cached_property
    def replaced_columns(self) -> Ints:
        return np.array(list(self.replaced), np.int64)

    @cached_property
    def combinations(self) -> Doubled:
        shape = (len(self.replaced), len(self.layout.pick))
        return Doubled(*(np.reshape([c[i] for c in self.replaced.values()], shape) for i in (0, 1)))

    @cached_property
    def working_layout(self) -> Layout:
        return self.layout.with_replaced(self.replaced_columns) if self.replaced else self.layout

    @cached_property
    def working_shift(self) -> Floats:
        return np.append(self.shift, np.zeros(len(self.replaced))) if self.replaced else self.shift

    @property
    def column_exponents(self) -> Ints:
        """Each working column, with the root of the weight, is 2 to minus this in design units."""
        if self.scaling is None:
            return np.zeros(len(self.layout.pick), np.int64)
        return self.layout.per_column(self.scaling.exponents) + self.scaling.weight_exponent

    def working(self, block: Block) -> Block:
        if self.scaling:
            block = self.scaling(block)
        if not self.replaced:
            return block
        return block.with_responses(0, list(combine(block, self.layout, self.combinations)))

    def moments(self, block: Block) -> Moments:
        return moments_of(self.working(block), self.working_layout, self.working_shift)

    @cached_property
    def _shifts(self) -> tuple[Ints, Floats]:
        """The anchors, and how much of each is in each working column."""
        layout = self.layout
        anchors = np.flatnonzero(np.bincount(layout.anchors))
        amounts = np.zeros((len(anchors), len(layout.pick)))
        rows = np.searchsorted(anchors, layout.anchors)
        amounts[rows, layout.anchored] = -self.shift[layout.value_of[layout.anchored]]
        return anchors, amounts

    def _unreplaced(self, on_working: Floats) -> Floats:
        plain = on_working.copy()
        if self.replaced:
            plain[self.replaced_columns] = 0
        return plain

    def to_design(self, on_working: Floats) -> Floats:
        """Columns of coefficients on the working columns as the same on the design columns."""
        result = self._unreplaced(on_working)
        anchors, amounts = self._shifts
        result[anchors] += amounts @ result
        if self.replaced:
            result += self.combinations.high.T @ on_working[self.replaced_columns]
        return result

    def unshifted(self, on_design: Floats) -> Floats:
        """Coefficients on the design columns as those on the working columns, if none is
        replaced."""
        anchors, amounts = self._shifts
        result, own = on_design.copy(), anchors < len(on_design)
        result[anchors[own]] -= amounts[own, : len(on_design)] @ on_design
        return result

    def to_design_exactly(self, on_working: Floats) -> Doubled:
        result = doubled.exact(self._unreplaced(on_working))
        anchors, amounts = self._shifts
        moved = doubled.matmul(doubled.exact(amounts), result.high)
        result.high[anchors], result.low[anchors] = doubled.add(result.at(anchors), moved)
        if not self.replaced:
            return result
        transposed = Doubled(self.combinations.high.T, self.combinations.low.T)
        return doubled.add(result, doubled.matmul(transposed, on_working[self.replaced_columns]))

    def replacing(self, columns: Ints, on_working: Floats) -> Basis:
        """The basis in which each of these columns is the given combination of working columns."""
        found = self.to_design_exactly(on_working)
        new = {int(column): found.at(np.s_[:, i]) for i, column in enumerate(columns)}
        return replace(self, replaced=self.replaced | new)

    def leans_on(self, aliased: dict[int, Floats]) -> bool:
        """Whether a working column that is in use draws on one of these aliased columns."""
        columns = list(aliased)
        return bool(self._leaning_values(columns).size) or any(
            combination.high[columns].any()
            for column, combination in self.replaced.items()
            if column not in aliased
        )

    def _leaning_values(self, aliased: list[int]) -> Ints:
        layout = self.layout
        excused = np.isin(layout.anchored, [*aliased, *self.replaced])
        values = layout.value_of[layout.anchored[np.isin(layout.anchors, aliased) & ~excused]]
        return values[self.shift[values] != 0]

    def without(self, aliased: dict[int, Floats]) -> Basis:
        """The basis in which no working column draws on an aliased one."""
        shift = self.shift.copy()
        shift[self._leaning_values(list(aliased))] = 0
        replaced = {}
        for column, (high, low) in self.replaced.items():
            if column not in aliased:
                for other in sorted(aliased, reverse=True):
                    if high[other]:
                        high, low = high - high[other] * aliased[other], np.zeros_like(low)
                replaced[column] = Doubled(high, low)
        return replace(self, shift=shift, replaced=replaced, aliased=aliased)
