"""An equation and its rows, as a nonlinear least-squares problem."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np

from betahat.core.arrays import Floats, Ints
from betahat.numerics.block import Block, BlockList, Passes, add_each, row_numbers
from betahat.numerics.cholesky import row_norms
from betahat.numerics.marquardt import merge_triangles, triangle
from betahat.results.curve import Equations, defined_slopes, inputs_of, known_errors

# Temporaries of this length stay in the cache.
_PIECE_ROWS = 1 << 15


def root_weights(block: Block, count: int) -> Sequence[Any]:
    """For each equation, what its residuals are multiplied by; None for 1."""
    if "sigma" in block.extras:
        return list(1 / known_errors(block, count))
    return [None if block.weights is None else np.sqrt(block.weights)] * count


def split(block: Block, count: int) -> tuple[list[Floats], list[Floats], Sequence[Any]]:
    """The inputs, and each equation's response and root weights."""
    return (
        inputs_of(block, len(block.columns) - count),
        block.responses(count),
        root_weights(block, count),
    )


@dataclass(frozen=True)
class CurveProblem:
    equations: Equations
    passes: Passes
    count: int
    size: int
    response_norm: float

    @classmethod
    def of(cls, equations: Equations, passes: Passes, count: int) -> CurveProblem:
        def summarise(block: Block) -> tuple[int, list[float]]:
            _, responses, roots = split(block, count)
            weighted = [
                y if root is None else y * root for y, root in zip(responses, roots, strict=True)
            ]
            return block.size, [float(row_norms(y)) for y in weighted]

        rows, norms = passes.reduce(summarise, add_each)
        return cls(equations, passes, count, rows * count, float(np.hypot.reduce(norms)))

    @cached_property
    def _split(self) -> tuple[Any, ...] | None:
        whole = self.passes.whole()
        return None if whole is None or whole.size > _PIECE_ROWS else split(whole, self.count)

    def _factor(self, point: Floats, wanted: Sequence[int]) -> Floats:
        equations, count = self.equations, self.count

        def of_piece(own: tuple[Any, ...], large: bool) -> Floats:
            (inputs, responses, roots), factors = own, []
            size = len(responses[0])
            for parts, y, root in zip(
                equations(inputs, point, wanted), responses, roots, strict=True
            ):
                factor = triangle([*parts[:-1], y - parts[-1]], root, size, large)
                if np.isnan(factor[0, 0]):
                    factor = triangle([*defined_slopes(parts), y - parts[-1]], root, size, large)
                factors.append(factor)
            return reduce(merge_triangles, factors)

        def summarise(block: Block) -> Floats:
            if block.size <= _PIECE_ROWS:
                return of_piece(split(block, count), False)
            starts = range(0, block.size, _PIECE_ROWS)
            return reduce(
                merge_triangles,
                (
                    of_piece(split(block.take(slice(i, i + _PIECE_ROWS)), count), True)
                    for i in starts
                ),
            )

        if self._split is not None:
            return of_piece(self._split, False)
        return self.passes.reduce(summarise, merge_triangles)

    def linearised(self, point: Floats) -> Floats:
        return self._factor(point, range(len(point)))

    def separated(self, point: Floats, linear: Ints) -> Floats:
        zeroed = point.copy()
        zeroed[linear] = 0
        return self._factor(zeroed, linear.tolist())

    def thinned(self, most: int) -> CurveProblem:
        """The problem on about `most` rows from all over the data, in memory."""
        share = most * self.count / self.size
        if share >= 1 and self.passes.whole() is not None:
            return self

        def pick(block: Block) -> list[Block]:
            random = np.random.default_rng(int(block.rows[0]))
            places = random.choice(
                block.size, min(block.size, int(np.ceil(share * block.size))), replace=False
            )
            return [block.take(np.sort(places))]

        return CurveProblem.of(
            self.equations, BlockList([_joined(self.passes.reduce(pick))]), self.count
        )

    def block(self) -> Block:
        """Of a thinned problem."""
        return self.passes.reduce(lambda block: block)


def _joined(blocks: list[Block]) -> Block:
    def join(part: Callable[[Block], Any]) -> Any:
        return np.concatenate([part(block) for block in blocks])

    first = blocks[0]
    return replace(
        first,
        rows=join(lambda block: row_numbers(block.rows)),
        columns=[
            np.concatenate(columns)
            for columns in zip(*(block.columns for block in blocks), strict=True)
        ],
        lows={},
        weights=None if first.weights is None else join(lambda block: block.weights),
        extras={
            name: np.concatenate([block.extras[name] for block in blocks]) for name in first.extras
        },
    )
