"""Where a sandwich cannot estimate a variance, or is expected to understate it.

A *unit* is a cluster or, where `keys` is empty, a row.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from betahat.core.arrays import Floats, Ints
from betahat.numerics.block import Block, Passes, add_each, joint_key, row_numbers
from betahat.numerics.cholesky import inverse_factor, row_norms
from betahat.numerics.combinations import transform
from betahat.numerics.distributions import t_quantile
from betahat.numerics.keyed import KeyedSums
from betahat.numerics.moments import Moments, moments_of
from betahat.numerics.sandwich import Scores

_GOLDEN_RATIO = (np.sqrt(5) - 1) / 2


def _get_units(block: Block, keys: dict[str, int]) -> Ints:
    return joint_key(block, keys)[0] if keys else row_numbers(block.rows)


def find_isolated_directions(
    passes: Passes, scores: Scores, keys: dict[str, int], meat: Floats
) -> Floats:
    """Orthonormal columns for the combinations of the design that are nonzero in only one unit.

    Least squares makes that unit's score zero, so no residual bears on their variance. With each
    unit's rows multiplied by a number of its own, they are the eigenvectors that do not vary.
    """
    basis, side = scores.whitening.basis, scores.whitening.factor.shape[1]
    floors = np.full(side, 1e-9 * max(1, meat.diagonal().max()))
    if inverse_factor(meat[:side, :side], floors).diagonal().all():
        return np.zeros((side, 0))

    def summarise(block: Block) -> tuple[Moments, ...]:
        working, uniform = scores.working(block)[0], _get_units(block, keys) * _GOLDEN_RATIO % 1
        # A row with a frequency above 1 stands for several units.
        spread = not keys and block.extras.get("frequency", 1) > 1
        # The other eigenvalues gather near the mean, where this leaves a gap.
        multipliers = 1 + uniform + (uniform > 0.5)
        return tuple(
            moments_of(
                replace(working, weights=working.weighted(weights)),
                basis.working_layout,
                basis.working_shift,
            )
            for weights in (multipliers, multipliers**2 + spread)
        )

    first, second = (
        scores.whitened(moments.matrix(basis.working_layout))
        for moments in passes.reduce(summarise, add_each)
    )
    means, directions = np.linalg.eigh(first)
    variances = np.einsum("ij,ij->j", second @ directions, directions) - means**2
    return directions[:, variances < 1e-10]


def predict_coverage(
    passes: Passes,
    scores: Scores,
    keys: dict[str, int],
    coordinates: Floats,
    factor: float,
    leverage_power: int,
    df: float,
) -> Floats:
    """For each row of `coordinates`, how often its 95% interval would cover if the errors were
    independent and normal. It holds the dense design in memory.

    The sandwich, which has this small-sample `factor`, is matched to a scaled chi-squared, after
    Bell and McCaffrey (2002).
    """

    def summarise(block: Block) -> list[tuple[Floats, Ints, Floats]]:
        copies = block.extras.get("frequency", np.ones(block.size))
        return [(scores.orthonormal(scores.working(block)[0]), _get_units(block, keys), copies)]

    design, units, copies = map(np.concatenate, zip(*passes.reduce(summarise), strict=True))
    influences = design @ (coordinates / row_norms(coordinates)[:, None]).T
    if keys:
        order = np.argsort(units, kind="stable")
        starts = np.flatnonzero(np.diff(units[order], prepend=-1))
        design, influences = design[order], influences[order]
        explained = [
            (np.add.reduceat(design * column[:, None], starts) ** 2).sum(axis=1)
            for column in influences.T
        ]
        means = np.add.reduceat(influences**2, starts) - np.transpose(explained)
        squares = means**2
    else:
        remainders = np.maximum(1 - row_norms(design) ** 2 / copies, 1e-10)
        means = influences**2 * (remainders ** (1 - leverage_power))[:, None]
        squares = means**2 / copies[:, None]
    bias = means.sum(axis=0)
    return _compute_coverage(factor * bias, bias**2 / squares.sum(axis=0), df)


def approximate_coverage(
    passes: Passes,
    scores: Scores,
    keys: dict[str, int],
    coordinates: Floats,
    leverage_power: int,
    df: float,
) -> Floats:
    """As `predict_coverage` in one streamed pass, for many rows and few `coordinates`. It needs
    only the effective number of units (Carter, Schnepel and Steigerwald, 2017)."""
    basis = scores.whitening.basis
    directions = scores.whitening.factor @ (coordinates / row_norms(coordinates)[:, None]).T
    full = basis.working_layout.expand(directions)

    def summarise(block: Block) -> Any:
        working = scores.working(block)[0]
        influences = transform(working, basis.working_layout, full, basis.working_shift)
        shares = working.weighted(influences.T**2)
        if not keys:
            return (shares**2 / block.extras.get("frequency", 1)).sum(axis=1)
        return KeyedSums.of(
            *joint_key(block, keys),
            lambda codes, cells: np.transpose([np.bincount(codes, own, cells) for own in shares]),
        )

    found = passes.reduce(summarise)
    concentration = (found.totals()[1] ** 2).sum(axis=0) if keys else found
    bias = np.maximum(1 - concentration, 1e-10) ** (1 - leverage_power)
    return _compute_coverage(bias, 1 / concentration, df)


def _compute_coverage(bias: Floats, unit_count: Floats, df: float) -> Floats:
    # The units' scores sum to zero, which takes one degree of freedom.
    effective_df = np.maximum(unit_count - 1, 1)
    return 2 * special.stdtr(effective_df, t_quantile(0.95, df) * np.sqrt(bias)) - 1
