"""Sandwich covariances, as their meat on orthonormal columns.

There the bread is the identity, so an ill-conditioned design costs no digits. Each meat has a row
for each response and orthonormal column, in units of that response's `scale`.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np

from betahat.core.arrays import Floats, Ints
from betahat.core.limits import require_memory
from betahat.numerics.block import Block, Passes, add_each, joint_key, row_numbers
from betahat.numerics.combinations import combine, transform
from betahat.numerics.keyed import KeyedSums
from betahat.numerics.moments import column_sums, moments_of
from betahat.numerics.solution import Whitening, residual_combinations

_LEVERAGE_ONE = 1 - 1e-10


@dataclass(frozen=True)
class Scores:
    """Each row's contribution to the gradient."""

    whitening: Whitening
    scale: Floats

    @cached_property
    def _full_factor(self) -> Floats:
        return self.whitening.basis.working_layout.expand(self.whitening.factor)

    def working(self, block: Block) -> tuple[Block, Floats]:
        """The working block, and for each response the weighted residuals in units of its scale."""
        whitening = self.whitening
        if whitening.prepare:
            block = whitening.prepare(block)
        combinations = residual_combinations(whitening.coefficients)
        residuals = combine(block, whitening.basis.layout, combinations) / self.scale[:, None]
        if block.weights is not None:
            residuals *= np.sqrt(block.weights)
        return whitening.basis.working(block), residuals

    def orthonormal(self, working: Block) -> Floats:
        basis = self.whitening.basis
        rows = transform(working, basis.working_layout, self._full_factor, basis.working_shift)
        return rows if working.weights is None else rows * np.sqrt(working.weights)[:, None]

    def leverages(self, working: Block) -> Floats:
        pieces = map(
            self.orthonormal, working.pieces(self.whitening.factor.shape[1] + working.width)
        )
        own = np.concatenate([np.einsum("ij,ij->i", rows, rows) for rows in pieces])
        absorbed = self.whitening.absorbed_leverage
        return own if absorbed is None else own + absorbed(working)

    def dense(self, working: Block, residuals: Floats) -> Floats:
        rows = self.orthonormal(working)
        return np.hstack([rows * residual[:, None] for residual in residuals])

    def whitened(self, matrix: Floats) -> Floats:
        return self.whitening.factor.T @ matrix @ self.whitening.factor


@dataclass(frozen=True)
class Heteroscedastic:
    meat: Floats
    # Rows of leverage one have no residual to estimate their variance from.
    # These are their numbers.
    lone_rows: Ints


def heteroscedastic(passes: Passes, scores: Scores, leverage_power: int) -> Heteroscedastic:
    """White's (1980) meat, with MacKinnon and White's (1985) division by a power of 1 - h."""
    basis, count = scores.whitening.basis, len(scores.scale)
    layout, side = basis.working_layout, scores.whitening.factor.shape[1]
    pairs = [(i, i) for i in range(count)] + list(combinations(range(count), 2))

    def summarise(block: Block) -> tuple[object, ...]:
        working, residuals = scores.working(block)
        lone_rows = []
        if "frequency" in block.extras:
            residuals /= np.sqrt(block.extras["frequency"])
        if leverage_power:
            leverages = scores.leverages(working) / block.extras.get("frequency", 1)
            lone = leverages > _LEVERAGE_ONE
            residuals = np.where(lone, 0, residuals / (1 - leverages) ** (leverage_power / 2))
            lone_rows = row_numbers(block.rows)[lone].tolist()
        # Weights cannot be negative, so a cross term comes from the square of a sum.
        squares = [(residuals[i] + residuals[j] if i < j else residuals[i]) ** 2 for i, j in pairs]
        blocks = [replace(working, weights=working.weighted(square)) for square in squares]
        moments = [moments_of(each, layout, basis.working_shift) for each in blocks]
        return lone_rows, *moments

    lone_rows, *moments = passes.reduce(summarise, add_each)
    meat = np.zeros((count, side, count, side))
    for (i, j), each in zip(pairs, moments, strict=True):
        part = scores.whitened(each.matrix(layout))
        if i < j:
            part = (part - meat[i, :, i] - meat[j, :, j]) / 2
        meat[i, :, j] = meat[j, :, i] = part
    return Heteroscedastic(meat.reshape(count * side, -1), np.array(lone_rows))


def list_key_subsets(clusters: dict[str, int]) -> list[dict[str, int]]:
    """Each key alone, then each intersection of keys."""
    sizes = range(1, len(clusters) + 1)
    return [dict(subset) for size in sizes for subset in combinations(clusters.items(), size)]


def clustered(passes: Passes, scores: Scores, clusters: dict[str, int]) -> list[tuple[Floats, int]]:
    """For each of `list_key_subsets(clusters)`, its meat with no small-sample factor, and the
    number of clusters seen."""
    basis = scores.whitening.basis
    layout = basis.working_layout
    subsets = list_key_subsets(clusters)
    require_memory(
        32.0 * max(clusters.values()) * layout.full * len(scores.scale),
        f"Keeping {layout.predictors:,} sums for each of {max(clusters.values()):,} clusters",
        "Use coarser clusters or fewer terms.",
    )

    def summarise(block: Block) -> tuple[KeyedSums, ...]:
        working, residuals = scores.working(block)
        roots = 1.0 if working.weights is None else np.sqrt(working.weights)
        signed = [replace(working, weights=residual * roots) for residual in residuals]

        def sums(codes: Ints, cells: int) -> Floats:
            shift = basis.working_shift
            return np.hstack([column_sums(each, layout, shift, codes, cells) for each in signed])

        return tuple(KeyedSums.of(*joint_key(block, subset), sums) for subset in subsets)

    parts = []
    for keyed in passes.reduce(summarise, add_each):
        totals = keyed.totals()[1]
        whitened = totals.reshape(-1, len(layout.pick)) @ scores.whitening.factor
        whitened = whitened.reshape(len(totals), -1)
        parts.append((whitened.T @ whitened, len(totals)))
    return parts


def _window_products(scores: Floats, lags: int) -> Floats:
    """Newey and West's (1987) sum with Bartlett weights: the mean square of the moving sums."""
    running = np.cumsum(np.pad(scores, ((lags + 1, lags), (0, 0))), axis=0)
    windows = running[lags + 1 :] - running[: -lags - 1]
    return windows.T @ windows / (lags + 1)


@dataclass(frozen=True)
class _Stretch:
    """Neighbouring rows: their meat, and the scores at each end that reach into the next."""

    meat: Floats
    head: Floats
    tail: Floats
    lags: int

    def __add__(self, other: _Stretch) -> _Stretch:
        lags = self.lags
        across = _window_products(np.vstack([self.tail, other.head]), lags)
        across -= _window_products(self.tail, lags) + _window_products(other.head, lags)
        head, tail = np.vstack([self.head, other.head]), np.vstack([self.tail, other.tail])
        tail = tail[max(len(tail) - lags, 0) :]
        return _Stretch(self.meat + other.meat + across, head[:lags], tail, lags)


def newey_west(passes: Passes, scores: Scores, lags: int) -> Floats:
    def stretch(block: Block) -> _Stretch:
        rows = scores.dense(*scores.working(block))
        tail = rows[max(len(rows) - lags, 0) :].copy()
        return _Stretch(_window_products(rows, lags), rows[:lags].copy(), tail, lags)

    def summarise(block: Block) -> _Stretch:
        first, *rest = map(stretch, block.pieces(scores.whitening.factor.shape[1] // 4))
        return sum(rest, first)

    return passes.reduce(summarise).meat
