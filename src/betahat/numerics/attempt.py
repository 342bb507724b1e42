"""Solve from one set of moments, and judge how far the answer can be trusted."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from betahat.core.arrays import Floats, Ints, Mask
from betahat.numerics.basis import Basis
from betahat.numerics.cholesky import inverse_factor
from betahat.numerics.doubled import ROUNDOFF
from betahat.numerics.layout import Layout

SAFETY = 32
# What a double-double column is good to, with room left to measure a remainder of that size.
EXTENDED_ROUNDOFF = 2.0**-73
# A pivot under this, relative to its column, is mostly rounding.
NOISE_PIVOT = 1e-11


@dataclass(frozen=True)
class Norms:
    """Roots of weighted sums of squares of the design columns and responses, in scaled units."""

    uncentred: Floats
    centred: Floats
    constant: float
    # What an earlier step may have left of a column that is truly zero.
    slack: Floats | None = None


def spread(coefficients: Floats, axis: int) -> Floats:
    """How much a combination of unit columns magnifies the rounding in their moments.

    The worst case is the 1-norm. Over many columns roundings cancel, and 8 times the 2-norm is
    safe.
    """
    sizes = np.abs(coefficients)
    worst = sizes.sum(axis)
    if sizes.shape[axis] <= 64:
        return worst
    return np.minimum(worst, 8 * np.sqrt((sizes * sizes).sum(axis)))


def keeps_promise(
    noise: float,
    sensitivity: Floats,
    variances: Floats,
    reach: Floats,
    rss: Floats,
    coefficients: Floats,
    freedom: Floats | float,
) -> Mask:
    """For each coefficient, whether it and the RSS are as good as promised.

    Moments of unit columns that are wrong by `noise` move a coefficient by `noise * sensitivity *
    reach`, and the RSS by `noise * reach**2`, where `reach` is the `spread` of the residual.
    """
    errors = np.sqrt(variances * np.maximum(rss, 0) / np.maximum(freedom, 1))
    allowed = np.maximum(1e-10 * np.abs(coefficients), 1e-6 * errors)
    return (noise * sensitivity * reach <= allowed) & (noise * reach**2 <= 1e-8 * rss)


def alias_tolerances(
    layout: Layout, norms: Norms, columns: Ints, combinations: Floats, roundoff: Floats | float
) -> Floats:
    """The remainders under which these columns are zero to within the rounding of the data."""
    sizes = np.abs(combinations) * norms.uncentred[:, None]
    rounding = np.reshape(roundoff, (-1, 1))
    if layout.extended:
        family = layout.per_column(
            np.array([layout.families.get(v, 0) for v in range(layout.width)])
        )
        extended = layout.per_column(np.array([v in layout.extended for v in range(layout.width)]))
        related = (family[:, None] == family[columns]) | (layout.value_of == 0)[:, None]
        exact = related & (extended[columns] > 0) & (family[columns] > 0)
        rounding = np.where(exact, EXTENDED_ROUNDOFF, rounding)
    tolerances = SAFETY * (sizes * rounding).sum(axis=0)
    return tolerances if norms.slack is None else tolerances + norms.slack @ np.abs(combinations)


class Attempt:
    """The regression of each working column on the trusted ones before it.

    Columns are scaled to unit length here. `factor` and `leftovers` are on those unit columns.
    """

    def __init__(self, basis: Basis, matrix: Floats, norms: Norms, counted: bool) -> None:
        self.basis, self.norms, self.matrix = basis, norms, matrix
        self.count = basis.layout.predictors
        # Sums by cell are longer runs of additions than the tile's.
        self.noise = SAFETY * ROUNDOFF * (4 if basis.layout.starts[-1] else 1)
        lengths = np.sqrt(matrix.diagonal())
        self.lengths = np.where(lengths > 0, lengths, 1.0)
        self.unit = matrix / self.lengths / self.lengths[:, None]
        self.aliased = dict(basis.aliased)
        self._factorise()
        self._regress_the_rest(counted)

    def _tolerances(self, columns: Ints, combinations: Floats) -> Floats:
        return alias_tolerances(self.basis.layout, self.norms, columns, combinations, ROUNDOFF)

    def _factorise(self) -> None:
        basis, count = self.basis, self.count
        floors = np.full(len(self.unit), NOISE_PIVOT)
        if basis.replaced:
            columns = basis.replaced_columns
            limits = self._tolerances(columns, basis.combinations.high.T) / self.lengths[columns]
            floors[columns] = np.maximum(NOISE_PIVOT, limits**2)
        floors[list(self.aliased)] = np.inf
        while True:
            self.factor = np.zeros((len(self.unit), count))
            self.factor[:count] = inverse_factor(self.unit[:count, :count], floors[:count])
            self.kept = np.flatnonzero(self.factor.diagonal())
            if len(self.kept) < count:
                self.factor = self.factor[:, self.kept]
            self.root = basis.to_design(self.factor / self.lengths[:, None])
            # Each column of the root makes a remainder of length one.
            negligible = self.kept[self._tolerances(self.kept, self.root) >= 1]
            if not len(negligible):
                return
            # Only the first: it inflates the combinations of the columns after it.
            floors[negligible[0]] = np.inf

    def _regress_the_rest(self, counted: bool) -> None:
        """Regress the responses and the columns that were passed over, and see which are
        aliased."""
        waiting = np.ones(len(self.unit), bool)
        waiting[self.kept] = waiting[list(self.aliased)] = False
        self.rest = rest = np.flatnonzero(waiting)
        self.effects = self.factor.T @ self.unit[:, rest]
        self.unresolved = np.zeros(len(rest), bool)
        skipped = rest[rest < self.count]
        if len(skipped):
            self.effects[self.kept[:, None] > rest] = 0
        self.leftovers = -self.factor @ self.effects
        self.leftovers[rest, np.arange(len(rest))] = 1
        self.squares = self.unit[rest, rest] - (self.effects**2).sum(axis=0)
        self.reach = spread(self.leftovers, 0)
        self.on_working = self.leftovers / self.lengths[:, None] * self.lengths[rest]
        self.on_design = self.basis.to_design(self.on_working)
        bounds = np.maximum(self.squares, 0) + self.noise * self.reach**2 * self.unit[rest, rest]
        self.largest_remainders = np.sqrt(bounds) * self.lengths[rest]
        self.tolerances = self._tolerances(rest, self.on_design)
        for i, column in enumerate(skipped.tolist()):
            if self.largest_remainders[i] <= self.tolerances[i]:
                self.aliased[column] = self.on_design[:, i]
            elif counted and (whole := self._counting_identity(i)) is not None:
                self.aliased[column] = whole
            else:
                self.unresolved[i] = True

    def _counting_identity(self, i: int) -> Floats | None:
        """A whole-number relation among indicators, which unweighted counts prove exactly."""
        whole = np.round(self.on_working[:, i])
        used = np.flatnonzero(whole)
        counts = (self.basis.working_layout.value_of[used] == 0).all()
        if counts and np.abs(whole).sum() ** 2 * self.norms.constant**2 < 2**53:
            if whole[used] @ self.matrix[np.ix_(used, used)] @ whole[used] == 0:
                return whole
        return None

    @property
    def responses(self) -> slice:
        """Where the responses are among the `rest`."""
        return slice(len(self.rest) - self.basis.layout.responses, None)

    @cached_property
    def exact_fits(self) -> Mask:
        """The responses with no residual at all."""
        limits = self.tolerances * (EXTENDED_ROUNDOFF / ROUNDOFF)
        return (self.largest_remainders <= limits)[self.responses]

    def doubts(self, rows: int, variance_tolerance: float) -> tuple[bool, Mask]:
        """Whether the variances are in doubt, and which responses' solutions are."""
        root = self.root[: self.count]
        sensitivity = spread(root @ self.factor.T, 1)
        variances = (root * root).sum(axis=1)
        lengths = self.lengths[self.count :]
        sound = keeps_promise(
            self.noise,
            sensitivity[:, None],
            variances[:, None],
            self.reach[self.responses] * lengths,
            self.squares[self.responses] * lengths**2,
            self.on_design[: self.count, self.responses],
            rows - len(self.kept),
        )
        unsure = (self.noise * sensitivity**2 > variance_tolerance * variances).any()
        return bool(unsure or self.unresolved.any()), ~(sound.all(axis=0) | self.exact_fits)

    def improved(self, growth: float | None) -> Basis:
        """The basis with the responses, and the columns that magnify rounding, replaced."""
        chosen = self.unresolved.copy()
        chosen[self.responses] = True
        columns, on_working = self.rest[chosen], self.on_working[:, chosen]
        if growth is not None:
            worst = np.flatnonzero(spread(self.factor, 0) > growth)
            factor = self.factor[:, worst] / self.lengths[:, None]
            columns = np.append(columns, self.kept[worst])
            own = factor[self.kept[worst], np.arange(len(worst))]
            on_working = np.hstack([on_working, factor / own])
        return self.basis.replacing(columns, on_working).without(self.aliased)
