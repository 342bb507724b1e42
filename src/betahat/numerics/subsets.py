"""Searches among subsets of terms, on the correlations alone, by the sweep operator
(Goodnight, 1979)."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from betahat.core.arrays import Floats, Ints, Mask
from betahat.numerics.samples import Covariances
lazy from betahat.numerics.compiled.branching import best_subsets

# A column with less than this share of its variance left adds nothing.
_ALIASED = 1e-11


@dataclass(frozen=True)
class Terms:
    columns: list[Ints]
    # Entry (a, b) says that term a may be in the model only with term b.
    needs: Mask


class Subset(NamedTuple):
    members: Mask
    rank: int
    # The residual sum of squares, as a share of that of the empty model.
    unexplained: float
    # On the columns in their own units.
    slopes: Floats


def _sweep(matrix: Floats, j: int, sign: float) -> None:
    """Bring column j in, with a sign of 1, or take it out."""
    pivot, row = matrix[j, j], matrix[j].copy()
    matrix -= np.outer(row, row / pivot)
    matrix[j] = matrix[:, j] = sign * row / pivot
    matrix[j, j] = -1 / pivot


def _settle(matrix: Floats, swept: Mask, wanted: Mask) -> None:
    for j in np.flatnonzero(swept & ~wanted).tolist():
        _sweep(matrix, j, -1)
        swept[j] = False
    for j in np.flatnonzero(wanted & ~swept).tolist():
        if matrix[j, j] > _ALIASED:
            _sweep(matrix, j, 1)
            swept[j] = True


class Search:
    """One current subset, and what each move from it would give."""

    def __init__(self, sample: Covariances, terms: Terms) -> None:
        lengths = np.sqrt(sample.products.diagonal())
        self.lengths, self.terms = np.where(lengths > 0, lengths, 1), terms
        self.correlations = sample.products / self.lengths / self.lengths[:, None]
        self.owners = np.repeat(np.arange(len(terms.columns)), [len(c) for c in terms.columns])
        self.most = sample.rows - 1 - sample.centred
        self.restart()

    def restart(self) -> None:
        self.matrix, self.members = (
            self.correlations.copy(),
            np.zeros(len(self.terms.columns), bool),
        )
        self.swept = np.zeros(len(self.owners), bool)

    def go(self, members: Mask) -> Subset:
        self.members = members
        _settle(self.matrix, self.swept, members[self.owners])
        slopes = self.matrix[-1, :-1] * self.swept * self.lengths[-1] / self.lengths[:-1]
        return Subset(members, int(self.swept.sum()), max(self.matrix[-1, -1], 0.0), slopes)

    def moves(self, add: bool, drop: bool) -> tuple[Ints, Ints, Floats]:
        """The terms that may come or go; and the rank and the unexplained share after each."""
        members, needs, matrix, swept = self.members, self.terms.needs, self.matrix, self.swept
        may_add, may_drop = (
            ~members & ~needs[:, ~members].any(axis=1),
            members & ~needs[members].any(axis=0),
        )
        movable = np.flatnonzero(may_add * add | may_drop * drop)
        firsts = np.searchsorted(self.owners, movable)
        pivots = matrix.diagonal()[np.minimum(firsts, len(swept))]
        changes = np.where(members[movable], -1, pivots > _ALIASED)
        ranks = swept.sum() + changes
        left = matrix[-1, -1] - np.where(changes, matrix[-1, firsts] ** 2 / pivots, 0)
        waiting = np.flatnonzero(members[self.owners] & ~swept)
        for i, term in enumerate(movable):
            columns = self.terms.columns[term]
            if len(columns) != 1 or (len(waiting) and members[term]):
                own = np.union1d(columns, waiting)
                part, state = matrix[np.ix_([*own, -1], [*own, -1])], swept[own]
                _settle(part, state, (self.owners[own] == term) != members[self.owners[own]])
                ranks[i], left[i] = swept.sum() - swept[own].sum() + state.sum(), part[-1, -1]
        allowed = members[movable] | ((ranks > swept.sum()) & (ranks <= self.most))
        return movable[allowed], ranks[allowed], np.maximum(left[allowed], 0)

    def walk(
        self, full: bool, add: bool, drop: bool, score: Callable[..., Floats], downhill: bool
    ) -> Iterator[Subset]:
        """Take the best move while there is one or, if `downhill`, while that lowers the score."""
        yield (here := self.go(np.full(len(self.members), full)))
        while len((found := self.moves(add, drop))[0]):
            movable, ranks, left = found
            scores = np.where(ranks == here.rank, -np.inf, score(ranks, left))
            # Of terms that say the same thing, the last goes and the first comes.
            best = len(scores) - 1 - scores[::-1].argmin() if full else scores.argmin()
            if downhill and scores[best] >= score(here.rank, here.unexplained) - 1e-7:
                return
            yield (here := self.go(here.members ^ (np.arange(len(here.members)) == movable[best])))

    def best(self) -> Iterator[Subset]:
        """For each number of columns, the subset that leaves least unexplained."""
        count = len(self.members)
        deficient = self.go(np.ones(count, bool)).rank < len(self.owners)
        # Dependent columns get a little ridge, which ranks subsets as well as they can be ranked.
        matrix = self.correlations + deficient * 1e-9 * np.eye(len(self.correlations))
        for j in range(len(self.owners)):
            _sweep(matrix, j, 1)
        bits = 1 << np.arange(count)
        widths = np.array([len(columns) for columns in self.terms.columns])
        for chosen in dict.fromkeys(best_subsets(matrix, widths, self.terms.needs @ bits).tolist()):
            self.restart()
            yield self.go(chosen & bits > 0)
