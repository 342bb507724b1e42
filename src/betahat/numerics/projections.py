"""Regression on a few directions among the predictors, for each number of them in turn."""

from typing import NamedTuple

import numpy as np

from betahat.core.arrays import Floats
from betahat.numerics.samples import Sample


class Projections(NamedTuple):
    # By number of components from 0, response, and intercept then column.
    coefficients: Floats
    # The share of the scaled predictors' variance that each component accounts for.
    shares: Floats


def _accumulated(
    sample: Sample, scales: Floats, directions: Floats, effects: Floats, variances: Floats
) -> Projections:
    steps = np.einsum("pk,kr->krp", directions / scales[:, None], effects)
    slopes = np.cumsum(np.concatenate([np.zeros((1, *steps.shape[1:])), steps]), axis=0)
    return Projections(
        sample.with_intercepts(slopes), variances / (sample.squares / scales**2).sum()
    )


def principal(sample: Sample, scales: Floats, count: int) -> Projections:
    values, vectors = sample.spectrum(scales, count)
    effects = vectors.T @ (sample.with_responses / scales[:, None]) / values[:, None]
    return _accumulated(sample, scales, vectors, effects, values)


def partial(sample: Sample, scales: Floats, count: int) -> Projections:
    """The kernel algorithm of Dayal and MacGregor (1997), which deflates only X'Y."""
    factors = (sample.squares > 0) / scales
    left, total = sample.with_responses * factors[:, None], (sample.squares * factors**2).sum()
    directions, loadings = np.zeros((2, len(scales), count))
    effects, variances = np.zeros((count, left.shape[1])), np.zeros(count)
    relative = sample.units.relative_responses
    floor, found = 1e-15 * np.linalg.norm(left * relative), 0
    while found < count and np.linalg.norm(comparable := left * relative) > floor:
        direction = comparable @ np.linalg.eigh(comparable.T @ comparable)[1][:, -1]
        direction /= np.linalg.norm(direction)
        # Twice is enough to keep the scores orthogonal.
        for _ in range(2):
            direction -= directions @ (direction @ loadings)
        image = factors * sample.times((factors * direction)[:, None])[:, 0]
        if (variance := direction @ image) <= 1e-15 * total * (direction @ direction):
            break
        directions[:, found], loadings[:, found] = direction, image / variance
        effects[found], variances[found] = direction @ left / variance, image @ image / variance
        left = left - np.outer(image, effects[found])
        found += 1
    return _accumulated(sample, scales, directions[:, :found], effects[:found], variances[:found])
