"""A regression on orthonormal columns, held in memory, for fits that rank their residuals.

The least-squares fit has dealt with units, offsets and dependent columns, and its residuals stand
for the response.
"""

from dataclasses import dataclass

import numpy as np

from betahat.core.arrays import Floats, Ints
from betahat.numerics.block import Block, Passes, row_numbers
from betahat.numerics.sandwich import Scores
from betahat.numerics.solution import Solution


@dataclass(frozen=True)
class Orthonormal:
    # A row for each column. Like `y`, it includes the roots of the weights.
    q: Floats
    y: Floats
    numbers: Ints
    # As stored, without weights.
    response: Floats
    root_weights: Floats | None

    @classmethod
    def of(cls, passes: Passes, solution: Solution) -> Orthonormal:
        scores = Scores(solution.whitening, np.ones(1))

        def summarise(block: Block) -> list[tuple[Floats, Floats, Ints, Floats, Floats | None]]:
            working, (residuals,) = scores.working(block)
            rows = np.empty((solution.whitening.factor.shape[1], block.size))
            for first in range(0, block.size, 4096):
                own = slice(first, first + 4096)
                rows[:, own] = scores.orthonormal(working.take(own)).T
            numbers = row_numbers(block.rows)
            return [(rows, residuals, numbers, block.responses(1)[0], block.weights)]

        *parts, weights = zip(*passes.reduce(summarise), strict=True)
        q, y, numbers, response = (np.concatenate(each, axis=-1) for each in parts)
        roots = None if weights[0] is None else np.sqrt(np.concatenate(weights))
        return cls(q, y, numbers, response, roots)


def gram(q: Floats, weights: Floats) -> Floats:
    """Of the rows of `q`, in pieces that stay in the cache. Weights may be negative."""
    pieces = (slice(i, i + 4096) for i in range(0, len(weights), 4096))
    return np.sum([(q[:, own] * weights[own]) @ q[:, own].T for own in pieces], axis=0)


def compute_leverages(q: Floats) -> Floats:
    return np.einsum("ij,ij->j", q, q)


def find_unsupported_directions(q: Floats, leverages: Floats) -> Floats | None:
    """Return, as columns, the directions that about 3 rows or fewer determine, such as a rare
    level's. So few rows can neither reveal an outlier among them nor estimate a variance."""
    high = leverages > 0.3
    # With few other rows, every direction would count.
    if not high.any() or (~high).sum() < 2 * len(q):
        return None
    values, vectors = np.linalg.eigh(q[:, high] @ q[:, high].T)
    vectors = vectors[:, values > 1 - 1e-6]
    # The eigenvalues cannot show that the other rows contribute nothing but rounding.
    vectors = vectors[:, ((vectors.T @ q) ** 2 @ ~high) < 1e-16]
    return vectors if vectors.size else None
