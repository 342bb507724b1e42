"""Moments kept for each part of the rows (a class or a fold), and fits to unions of parts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from betahat.core.arrays import Ints
from betahat.core.limits import require_memory
from betahat.numerics.basis import Basis
from betahat.numerics.block import Block, Passes, add_each
from betahat.numerics.ladder import solve_at_once
from betahat.numerics.layout import Layout
from betahat.numerics.least_squares import absorbable, least_squares
from betahat.numerics.moments import Moments
from betahat.numerics.solution import Solution


@dataclass(frozen=True)
class Chosen:
    """Passes over the rows of some parts."""

    passes: Passes
    part_of: Callable[[Block], Ints]
    parts: Sequence[int]

    def reduce[Summary](
        self,
        summarise: Callable[[Block], Summary],
        merge: Callable[[Summary, Summary], Summary] = add,
        finite: Callable[[Summary], bool] | None = None,
    ) -> Summary:
        part_of, parts = self.part_of, self.parts

        def some(block: Block) -> list[Summary]:
            places = np.flatnonzero(np.isin(part_of(block), parts))
            return [summarise(block.take(places))] if len(places) else []

        return self.passes.reduce(some, lambda a, b: [merge(a[0], b[0])] if a and b else a + b)[0]

    def sample(self) -> Block:
        sample = self.passes.sample()
        places = np.flatnonzero(np.isin(self.part_of(sample), self.parts))
        return (
            sample.take(places)
            if len(places)
            else self.reduce(
                lambda block: block.take(np.arange(min(block.size, 1024))), lambda a, _: a
            )
        )

    def whole(self) -> Block | None:
        return None if self.passes.whole() is None else self.reduce(lambda block: block)


def moments_by_part(
    passes: Passes, basis: Basis, part_of: Callable[[Block], Ints], count: int
) -> dict[int, tuple[Moments, int]]:
    """The moments and the number of rows of each part that has any."""
    require_memory(
        48.0 * count * basis.layout.full**2,
        f"Keeping moments for {count:,} parts of the rows",
        "Use fewer folds, classes or terms.",
    )

    def summarise(block: Block) -> dict[int, tuple[Moments, int]]:
        parts = part_of(block)
        order = np.argsort(parts.astype(np.min_scalar_type(count)), kind="stable")
        ends = np.cumsum(np.bincount(parts, minlength=count))
        runs = enumerate(np.split(order, ends[:-1]))
        return {
            part: (basis.moments(replace(block.take(run), large=block.is_large)), len(run))
            for part, run in runs
            if len(run)
        }

    def merge(a: dict[int, Any], b: dict[int, Any]) -> dict[int, Any]:
        return a | {part: add_each(a[part], own) if part in a else own for part, own in b.items()}

    return passes.reduce(
        summarise, merge, lambda found: all(m.is_finite() for m, _ in found.values())
    )


class Parts:
    """One pass keeps each part's moments. A union's are their sum: nothing is ever subtracted."""

    def __init__(
        self, passes: Passes, layout: Layout, part_of: Callable[[Block], Ints], count: int
    ) -> None:
        self.passes, self.layout, self.part_of = passes, layout, part_of
        self.basis = basis = Basis.centred(layout, passes.sample())
        self.sums: dict[int, tuple[Moments, int]] | None = None
        if not absorbable(layout):
            self.sums = moments_by_part(passes, basis, part_of, count)

    def rows_of(self, parts: Sequence[int]) -> Chosen:
        return Chosen(self.passes, self.part_of, parts)

    def solve(self, parts: Sequence[int]) -> Solution:
        """From the moments alone where they keep the accuracy promise, and otherwise from the
        rows."""
        if self.sums is not None:
            moments, rows = reduce(
                add_each, (self.sums[part] for part in parts if part in self.sums)
            )
            if solution := solve_at_once(
                self.basis, moments, rows, self.passes.sample().weights is None
            ):
                return solution
        return least_squares(self.rows_of(parts), self.layout)
