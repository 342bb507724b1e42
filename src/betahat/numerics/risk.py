"""A loss summed over the rows, as a function of the coefficients.

Blocks have one response. Newton's step is a weighted least-squares problem, so whatever least
squares can do with a design, so can these.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from betahat.core.arrays import Floats, Ints
from betahat.numerics import doubled, tuning
from betahat.numerics.attempt import NOISE_PIVOT
from betahat.numerics.basis import Basis
from betahat.numerics.block import Block, Mapped, Passes, add_each, design_columns
from betahat.numerics.cholesky import inverse_factor
from betahat.numerics.combinations import combine, plain_combination, plain_sums
from betahat.numerics.descent import Objective, Probe
from betahat.numerics.doubled import ROUNDOFF, Doubled
from betahat.numerics.layout import Layout
from betahat.numerics.least_squares import least_squares
from betahat.numerics.losses import Deviance, Information, Local, Loss
from betahat.numerics.moments import Moments, moments_of
from betahat.numerics.solution import Solution
lazy from betahat.numerics.compiled import logistic, packing

# Rows whose weight has underflowed keep this share of the greatest, so that they can be divided by.
_LEAST_CURVATURE = 1e-100


def local_loss(loss: Loss, block: Block, eta: Floats, y: Floats, information: Information) -> Local:
    """With the block's offset and weights."""
    local = loss.at(
        y, eta + block.extras["offset"] if "offset" in block.extras else eta, information
    )
    if block.weights is None:
        return local
    return Local(*(None if part is None else part * block.weights for part in local))  # type: ignore[arg-type]


def _floored(curvatures: Floats) -> Floats:
    return np.maximum(curvatures, _LEAST_CURVATURE * curvatures.max() + 1e-300)


def linearised(
    passes: Passes, layout: Layout, loss: Loss, coefficients: Doubled, information: Information
) -> Passes:
    """The weighted least-squares problem whose solution is the step from these coefficients."""

    def change(block: Block) -> Block:
        eta = combine(block, layout, coefficients)
        local = local_loss(loss, block, eta, block.responses(1)[0], information)
        assert local.curvatures is not None
        weights = _floored(local.curvatures[0])
        extras = block.extras | {"eta": eta[0], "y": block.responses(1)[0]}
        return block.with_responses(1, [local.scores[0] / weights], weights=weights, extras=extras)

    return Mapped(passes, change)


@dataclass(frozen=True)
class Columns:
    """The estimable columns in a well-conditioned basis, which a first least-squares fit found."""

    basis: Basis
    kept: Ints
    # Whether the shift is small enough to be applied to the sums, which saves copying the rows.
    mild: bool
    # The kept columns times this are orthonormal, at that fit's weights.
    factor: Floats

    @classmethod
    def of(cls, first: Solution) -> Columns:
        basis, kept = first.whitening.basis, np.flatnonzero(~first.aliased)
        count = basis.layout.predictors
        basis = replace(basis, replaced={c: v for c, v in basis.replaced.items() if c < count})
        factor = first.whitening.factor[kept]
        shifts = np.abs(basis.layout.per_column(basis.shift)[kept])
        mild = (
            not basis.replaced
            and not basis.scaling
            and (shifts * factor.diagonal() <= 1e3 * factor[0, 0]).all()
            if len(kept)
            else True
        )
        return cls(basis, kept, bool(mild), factor)

    def padded(self, on_kept: Floats) -> Floats:
        """Rows for the kept columns, as rows for all the working columns."""
        result = np.zeros((len(self.basis.layout.pick), on_kept.shape[1]))
        result[self.kept] = on_kept
        return result

    def coefficients(self, point: Floats) -> Doubled:
        """A row on the design columns for each output."""
        basis = self.basis
        found = basis.to_design_exactly(
            self.padded(
                point.reshape(-1, max(len(self.kept), 1)).T if len(point) else np.zeros((0, 1))
            )
        )
        count = basis.layout.predictors
        return Doubled(found.high[:count].T, found.low[:count].T).scaled(-self.exponents)

    @property
    def exponents(self) -> Ints:
        basis = self.basis
        exponents = basis.column_exponents - (basis.scaling.weight_exponent if basis.scaling else 0)
        return exponents[: basis.layout.predictors]

    def root(self, factor: Floats) -> Floats:
        """Coordinates on the kept columns, in design units."""
        found = self.basis.to_design(self.padded(factor))[: self.basis.layout.predictors]
        return np.ldexp(found, -self.exponents[:, None])

    def prepared(self, block: Block) -> Block:
        """With its response as an extra, and its own weights."""
        extras = block.extras | {"y": block.responses(1)[0]}
        if self.mild:
            return replace(block, extras=extras)
        working = self.basis.working(block)
        columns = [working.values(self.basis.working_shift)[1:].T]
        return replace(working, columns=columns, lows={}, weights=block.weights, extras=extras)


def _with_step(probe: Probe, hessian: Floats) -> Probe:
    lengths = np.sqrt(hessian.diagonal())
    lengths = np.where(lengths > 0, lengths, 1.0)
    floors = np.full(len(lengths), NOISE_PIVOT / 1000)
    unit = inverse_factor(hessian / lengths / lengths[:, None], floors)
    factor = unit / lengths[:, None]
    effects = probe.score @ factor
    decrement = float(effects @ effects)
    return probe._replace(step=factor @ effects, decrement=decrement, detail=(factor, unit))


def _totals(local: Local, eta: Floats, curvature: bool) -> Floats:
    """The loss, the `spread` of a probe, and the predictors' weighted squares."""
    losses, scores, curvatures = local
    value = losses.sum()
    if not curvature or curvatures is None or len(scores) > 1:
        return np.array([value, value, 0.0])
    spread = scores[0] @ (scores[0] / _floored(curvatures[0]))
    return np.array([value, spread, curvatures[0] @ (eta[0] * eta[0])])


def _probe(totals: Floats, score: Floats, rows: int) -> Probe:
    return Probe(totals[0], score, totals[1], rows, noise=(32 * ROUNDOFF) ** 2 * totals[2])


def risk_of(passes: Passes, columns: Columns, loss: Loss) -> Objective:
    """The objective in the coefficients of the `Columns`."""
    layout, shift = columns.basis.working_layout, columns.basis.working_shift * columns.mild
    whole = passes.whole()
    if whole is None or whole.size * len(columns.kept) > 1 << 17:
        return _Risk(Mapped(passes, columns.prepared), _Work(layout, shift, loss), columns.kept)
    block = columns.prepared(whole)
    return _SmallRisk(block, design_columns(block, layout, block.values(shift))[columns.kept], loss)


@dataclass(frozen=True)
class _SmallRisk:
    """The twin of `_Risk` for a design that is small enough to build, here transposed."""

    block: Block
    design: Floats
    loss: Loss

    def probe(self, point: Floats, curvature: bool) -> Probe:
        block, design, loss = self.block, self.design, self.loss
        eta = point.reshape(loss.outputs, -1) @ design
        local = local_loss(loss, block, eta, block.extras["y"], "observed" if curvature else None)
        found = _probe(
            _totals(local, eta, curvature), (local.scores @ design.T).ravel(), block.size
        )
        if not curvature or local.curvatures is None or not np.isfinite(found.value):
            return found
        return _with_step(found, loss.assemble([design * w @ design.T for w in local.curvatures]))


@dataclass(frozen=True)
class _Risk:
    passes: Passes
    work: _Work
    kept: Ints

    def probe(self, point: Floats, curvature: bool) -> Probe:
        work, layout, kept = self.work, self.work.layout, self.kept
        on_columns = np.zeros((len(layout.pick), work.loss.outputs))
        on_columns[kept] = point.reshape(work.loss.outputs, -1).T
        shifted = layout.expand(on_columns)
        totals, rows, sums, *moments = self.passes.reduce(
            lambda block: work(block, shifted, curvature), add_each, _is_finite
        )
        found = _probe(totals, layout.contract(sums)[kept].T.ravel(), rows)
        if not curvature or not np.isfinite(found.value):
            return found
        matrices = [each.matrix(layout)[kept][:, kept] for each in moments]
        return _with_step(found, work.loss.assemble(matrices))


def _is_finite(summary: tuple[Any, ...]) -> bool:
    return bool(np.isfinite(summary[0][0]) and np.isfinite(summary[2]).all())


@dataclass(frozen=True)
class _Work:
    """A probe's work on one block. It holds no data, so it can be sent to a cluster."""

    layout: Layout
    shift: Floats
    loss: Loss

    def _unshifted(self, shifted: Floats) -> Floats:
        """Coefficients on the shifted full columns, as those on the columns as they are stored."""
        layout, full = self.layout, shifted.copy()
        full[layout.starts[-1]] -= self.shift @ full[layout.starts[-1] :]
        for (cells, values), start in zip(layout.groupings, layout.starts, strict=False):
            if (shifts := self.shift[list(values)]).any():
                table = full[start : start + cells * len(values)].reshape(cells, len(values), -1)
                table[:, values.index(0)] -= np.einsum("v,cvk->ck", shifts, table)
        return full

    def _piece(self, block: Block, full: Floats, curvature: bool) -> tuple[Any, ...]:
        eta = plain_combination(block, self.layout, full)
        information: Information = "observed" if curvature else None
        local = local_loss(self.loss, block, eta, block.extras["y"], information)
        sums = plain_sums(block, self.layout, local.scores, self.shift)
        return _totals(local, eta, curvature), sums, local.curvatures

    def _compiled(self, block: Block, shifted: Floats, curvature: bool) -> tuple[Any, ...]:
        # The scores take the place of the response, which is the last value.
        width = block.width - 1
        strips, _alive = packing.describe(block.with_responses(1, []).columns, {})
        rows = np.empty((3, block.size))
        rows[0], rows[2] = block.extras["y"], block.extras.get("offset", 0)
        rows[1] = 1 if block.weights is None else block.weights
        buffer, gram = packing.new_buffer(width, tuning.BUFFER_ROWS), np.zeros((width + 4,) * 2)
        coefficients = np.ascontiguousarray(shifted[:width, 0])
        value, size = logistic.logistic_pass(
            strips, self.shift[:width], coefficients, rows, buffer, gram, curvature
        )
        if not curvature:
            sums = np.concatenate([[size], gram[0, 1:width], [0.0]])
            return np.array([value, value, 0.0]), block.size, sums[:, None]
        gram = np.triu(gram[: width + 1, : width + 1])
        gram += np.triu(gram, 1).T
        return np.array([value, gram[-1, -1], size]), block.size, gram[:, -1:], Moments([gram])

    def __call__(self, block: Block, shifted: Floats, curvature: bool) -> tuple[Any, ...]:
        y = block.extras["y"]
        fusable = _is_fused(self.layout, self.loss) and block.columns[-1].ndim == 1
        if fusable and block.is_large and (y * y == y).all():
            return self._compiled(block, shifted, curvature)
        # Each piece is read for its predictor, and is still in the cache for its gradient.
        full, step = self._unshifted(shifted), max(tuning.piece_rows(block.width), len(shifted))
        pieces = (block.take(slice(i, i + step)) for i in range(0, block.size, step))
        totals, sums, curvatures = zip(
            *(self._piece(p, full, curvature) for p in pieces), strict=True
        )
        weighted = [replace(block, weights=w) for w in (np.hstack(curvatures) if curvature else ())]
        moments = [moments_of(each, self.layout, self.shift) for each in weighted]
        return sum(totals), block.size, sum(sums), *moments


def _is_fused(layout: Layout, loss: Loss) -> bool:
    """Whether one kernel gives the gradient and the moments together."""
    dense = not layout.starts[-1] and layout.width < tuning.BLAS_COLUMNS
    return dense and isinstance(loss, Deviance) and loss.link == "logit"


@dataclass(frozen=True)
class LadderRisk:
    """The objective on the design's own columns, with each step from the full least-squares solver.

    It is for absorbed factors, and for weights that make the columns nearly dependent.
    """

    passes: Passes
    layout: Layout
    loss: Loss

    def probe(self, point: Floats, curvature: bool) -> Probe:
        layout, loss, coefficients = self.layout, self.loss, doubled.exact(point[None])

        def summarise(block: Block) -> Floats:
            local = local_loss(
                loss, block, combine(block, layout, coefficients), block.responses(1)[0], None
            )
            return np.array([local.losses.sum(), block.size])

        value, rows = self.passes.reduce(summarise)
        if not np.isfinite(value):
            return Probe(np.inf, point[:0], np.nan, int(rows))
        problem = linearised(self.passes, layout, loss, coefficients, "observed")
        solution = least_squares(problem, layout)
        step = solution.coefficients
        decrement = problem.reduce(
            lambda block: float(block.weighted(combine(block, layout, step)[0] ** 2).sum())
        )
        spread = float(solution.response_norms[0] ** 2)
        return Probe(
            value, point[:0], spread, int(rows), step.high[0], decrement, solution, 1e-22 * spread
        )
