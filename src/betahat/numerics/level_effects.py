"""The normal equations of several factors' indicators, solved without forming them densely."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from betahat.core.arrays import Floats
from betahat.core.threads import ordered_map, thread_count

TOLERANCE = 1e-13


@dataclass(frozen=True)
class LevelSystem:
    """Each factor's weight by level, the largest first, and each pair's weight by pair of
    levels."""

    weights: list[Floats]
    crossings: dict[tuple[int, int], Any]

    @cached_property
    def _blocks(self) -> tuple[Any, Any]:
        """The first factor against the others, and the others against each other off the
        diagonal."""
        count = len(self.weights)
        links = [self.crossings[0, b] for b in range(1, count)]
        if count == 2:
            return links[0], None
        grid: list[list[Any]] = [[None] * (count - 1) for _ in range(count - 1)]
        for (a, b), crossing in self.crossings.items():
            if a:
                grid[a - 1][b - 1], grid[b - 1][a - 1] = crossing, crossing.T
        return sparse.hstack(links, format="csr"), sparse.block_array(grid, format="csr")

    def solve(self, sums: Floats, norms: Floats) -> tuple[Floats, bool]:
        """The levels' effects on columns with these sums by level and these norms; and whether
        they converged. Rows of both are all the levels, factor after factor."""
        weights = np.concatenate(self.weights)[:, None]
        inverse = np.where(weights > 0, 1 / weights, 0)
        if len(self.weights) == 1:
            return sums * inverse, True
        _ = self._blocks
        shares = np.array_split(np.arange(sums.shape[1]), min(thread_count(), sums.shape[1]))
        solved = list(
            ordered_map(
                lambda own: self._iterate(sums[:, own], norms[own], weights, inverse), shares
            )
        )
        return np.hstack([effects for effects, _ in solved]), all(done for _, done in solved)

    def _iterate(
        self, sums: Floats, norms: Floats, weights: Floats, inverse: Floats
    ) -> tuple[Floats, bool]:
        """Conjugate gradients (Hestenes and Stiefel, 1952), with the first factor eliminated."""
        links, others = self._blocks
        first = len(self.weights[0])
        scale = np.where(norms > 0, norms, 1.0)
        sums = sums / scale
        residual = sums[first:] - links.T @ (sums[:first] * inverse[:first])
        effects, direction = np.zeros_like(residual), residual * inverse[first:]
        size = _column_dots(residual, direction)
        for _ in range(1000 + 3 * len(residual)):
            active = size > TOLERANCE**2
            if not active.any():
                break
            image = weights[first:] * direction - links.T @ ((links @ direction) * inverse[:first])
            if others is not None:
                image += others @ direction
            curvature = _column_dots(direction, image)
            step = np.where(active & (curvature > 0), size / curvature, 0)
            effects += step * direction
            residual -= step * image
            preconditioned = residual * inverse[first:]
            size, earlier = _column_dots(residual, preconditioned), size
            direction = preconditioned + np.where(active, size / earlier, 0) * direction
        leading = (sums[:first] - links @ effects) * inverse[:first]
        return np.vstack([leading, effects]) * scale, bool((size <= TOLERANCE**2).all())

    def redundancy(self) -> tuple[int, Floats]:
        """How many directions among the levels with rows change no row; and two random ones."""
        random = np.random.default_rng(0)
        present = np.concatenate(self.weights) > 0
        if len(self.weights) == 1:
            return 0, np.zeros((len(present), 2))
        if len(self.weights) == 2:
            links, first = self._blocks[0], len(self.weights[0])
            ends = np.append(links.indptr, np.full(links.shape[1], links.nnz))
            graph = sparse.csr_array((links.data, links.indices + first, ends), (len(present),) * 2)
            count, labels = connected_components(graph, directed=False)
            probes = random.normal(size=(count, 2))[labels]
            probes[first:] *= -1
            return len(np.unique(labels[present])), probes
        return self._sampled_redundancy(random)

    def _sampled_redundancy(self, random: np.random.Generator) -> tuple[int, Floats]:
        """No graph gives the rank of three factors. What solving cannot recover of random effects
        lies in the null space, so enough of them span it."""
        links, others = self._blocks
        first, weights = len(self.weights[0]), np.concatenate(self.weights)[:, None]
        found = np.zeros((len(weights), 0))
        while True:
            effects = random.normal(size=(len(weights), max(4, found.shape[1] // 2))) * (
                weights > 0
            )
            crossed = [
                links @ effects[first:],
                links.T @ effects[:first] + others @ effects[first:],
            ]
            sums = weights * effects + np.vstack(crossed)
            recovered = self.solve(sums, np.sqrt(_column_dots(effects, sums)))[0]
            found = np.hstack([found, effects - recovered])
            rank = int((np.linalg.svd(found[first:], compute_uv=False) > 1e-5).sum())
            if rank < found.shape[1]:
                return rank, found[:, :2]


def _column_dots(a: Floats, b: Floats) -> Floats:
    # One column at a time, so that the bits do not depend on how columns are shared out.
    return np.array([(a[:, j] * b[:, j]).sum() for j in range(a.shape[1])])
