"""Least squares for many groups at once, on stacks of small moment matrices.

It solves only the groups for which plain float64 keeps the accuracy promise, and says which.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from betahat.core.arrays import Floats, Ints, Mask
from betahat.numerics.attempt import NOISE_PIVOT, SAFETY, keeps_promise, spread
from betahat.numerics.block import Block, Passes, design_columns, joint_key
from betahat.numerics.doubled import ROUNDOFF, Doubled, add, dot
from betahat.numerics.keyed import KeyedSums
from betahat.numerics.layout import Layout
from betahat.numerics.moments import rough_means
from betahat.numerics.products import ByCell, sum_products


@dataclass(frozen=True)
class Stack:
    """Arrays whose first axis is the group."""

    keys: Ints
    counts: Ints
    log_weights: Floats
    solved: Mask
    coefficients: Floats
    corrections: Floats
    roots: Floats
    residual_norms: Floats
    total_norms: Floats


def _dense(block: Block, layout: Layout, intercept: bool) -> Block:
    """The design columns but the intercept, as plain values."""
    if not layout.starts[-1] and len(layout.pick) - intercept == layout.width - 1:
        return block
    columns = list(design_columns(block, layout, block.values())[intercept:])
    lows: Any = (
        design_columns(block, layout, block.low_values(), sparse=False)[intercept:]
        if block.lows
        else []
    )
    return replace(block, columns=columns, lows=dict(enumerate(lows, 1)), codes=[], sparse=None)


def _inverse_factors(unit: Floats) -> Floats:
    """Gram-Schmidt in the inner product of each matrix. The group is the last axis, for speed."""
    size = len(unit)
    factors = np.zeros_like(unit)
    for j in range(size):
        effects = np.einsum("ikg,ig->kg", factors[:j, :j], unit[:j, j])
        factors[:j, j] = -np.einsum("ikg,kg->ig", factors[:j, :j], effects)
        factors[j, j] = 1
        pivots = unit[j, j] - np.einsum("kg,kg->g", effects, effects)
        factors[: j + 1, j] /= np.sqrt(np.where(pivots > NOISE_PIVOT, pivots, np.nan))
    return factors


def _solve(
    keys: Ints, sums: Floats, shifts: Floats, intercept: bool, single: bool
) -> tuple[Stack, Floats]:
    """The solutions, and each group's means. `shifts` has a column for each group, or one for
    all."""
    width, first = len(shifts), int(not intercept)
    upper = np.triu_indices(width)
    gram = np.empty((width, width, len(keys)))
    gram[upper] = gram[upper[::-1]] = sums.T[: len(upper[0])]
    counts = np.rint(sums[:, -2] if sums.shape[1] > len(upper[0]) else sums[:, 0]).astype(np.int64)
    log_weights = sums[:, -1] if sums.shape[1] > len(upper[0]) else np.zeros(len(keys))
    squares = np.einsum("iig->ig", gram)
    lengths = np.sqrt(squares[first:])
    factors = _inverse_factors(gram[first:, first:] / lengths / lengths[:, None])
    count, own = len(lengths) - 1, factors[:-1, :-1]
    roots, leftover = own / lengths[:-1, None], factors[:, -1] / factors[-1, -1] * lengths[-1]
    coefficients = Doubled(-leftover[:-1] / lengths[:-1], np.zeros((count, len(keys))))
    if intercept:
        roots[0] -= np.einsum(
            "ig,ikg->kg", np.broadcast_to(shifts[1:-1], (count - 1, len(keys))), roots[1:]
        )
        moved = dot(Doubled(coefficients.high[1:], 0.0), Doubled(-shifts[1:-1], 0.0), axis=0)
        coefficients.high[0], coefficients.low[0] = add(
            add(moved, coefficients.at(0)), Doubled(shifts[-1], 0.0)
        )
    remainders = lengths[-1] / factors[-1, -1]
    sensitivity, variances = (
        spread(np.einsum("ikg,jkg->ijg", roots, own), 1),
        np.einsum("ikg,ikg->ig", roots, roots),
    )
    noise = 4 * SAFETY * ROUNDOFF
    sound = keeps_promise(
        noise,
        sensitivity,
        variances,
        spread(leftover, 0),
        remainders**2,
        coefficients.high,
        counts - count,
    )
    sound &= noise * sensitivity**2 <= 1e-8 * variances
    uncentred = lengths + np.abs(shifts[first:]) * np.sqrt(gram[0, 0])
    rounding = SAFETY * (2.0**-24 if single else ROUNDOFF)
    sound &= rounding * np.einsum("ig,ikg->kg", uncentred[:-1], np.abs(roots)) < 1
    in_range = ((squares > 2.0**-300) & (squares < 2.0**300)).all(axis=0)
    solved = (
        sound.all(axis=0)
        & in_range
        & (counts > count)
        & (remainders > SAFETY * ROUNDOFF * uncentred[-1])
    )
    totals = np.sqrt(squares[-1] - intercept * gram[0, -1] ** 2 / gram[0, 0])
    stack = Stack(
        keys,
        counts,
        log_weights,
        solved,
        coefficients.high.T,
        coefficients.low.T,
        roots.transpose(2, 0, 1),
        remainders,
        totals,
    )
    return stack, gram[0] / gram[0, 0]


def solve_groups(passes: Passes, layout: Layout, keys: dict[str, int], intercept: bool) -> Stack:
    """Fit one response in each group that the keys make."""
    sample = _dense(passes.sample(), layout, intercept)
    width, shift = sample.width, rough_means(sample) * intercept
    shift[0] = 0
    pairs = list(zip(*(indices.tolist() for indices in np.triu_indices(width)), strict=True))

    def summed(centres: tuple[Ints, Floats] | None) -> tuple[Ints, Floats]:
        def summarise(block: Block) -> KeyedSums:
            (joint, span), block = joint_key(block, keys), _dense(block, layout, intercept)
            if centres is not None:
                values = block.values() - centres[1][:, np.searchsorted(centres[0], joint)]
                block = replace(block, columns=list(values[1:]))

            def sums(codes: Ints, cells: int) -> Floats:
                table = sum_products(
                    block, shift * (centres is None), [ByCell(codes, cells, pairs)], leading=0
                )[1][0]
                if block.weights is None:
                    return table
                return np.column_stack(
                    [
                        table,
                        np.bincount(codes, None, cells),
                        np.bincount(codes, np.log(block.weights), cells),
                    ]
                )

            return KeyedSums.of(joint, span, sums)

        return passes.reduce(
            summarise, finite=lambda found: bool(np.isfinite(found.parts[0][1].sum()))
        ).totals()

    groups, sums = summed(None)
    stack, means = _solve(groups, sums, shift[:, None], intercept, bool(layout.single))
    if (
        intercept
        and (~stack.solved & (stack.counts > layout.predictors)).sum()
        > 20 + stack.counts.sum() / 20_000
    ):
        # One shift suits groups that lie far apart poorly. A pass is cheaper than fitting each.
        means = np.nan_to_num(means + shift[:, None], posinf=0, neginf=0)
        means[0] = 0
        stack = _solve(groups, summed((groups, means))[1], means, intercept, bool(layout.single))[0]
    return stack
