"""A seeded search for the best minimum."""

import numpy as np

from betahat.core.arrays import Floats, Ints
from betahat.models.curve.problem import CurveProblem, split
from betahat.models.curve.starts import StartSampler
from betahat.numerics.marquardt import Bounds, Descent, descend, project_linear

_ROUNDS = 8
_DESCENTS = 10


def _sums_of_squares(problem: CurveProblem, points: Floats, linear: Ints) -> Floats:
    """Roughly, for many points at once, each with its best linear parameters."""
    if not problem.equations.broadcasts:
        return np.array(
            [
                (problem.separated(point, linear)[0, 0] / problem.response_norm) ** 2
                for point in points
            ]
        )
    block = problem.block()
    inputs, responses, roots = split(block, problem.count)
    points = np.where(np.isin(np.arange(points.shape[1]), linear), 0, points)
    found = problem.equations(inputs, list(points.T[:, :, None]), linear.tolist())
    zeros = np.zeros((len(points), block.size))
    parts = [
        [
            (column + zeros) * (1 if root is None else root)
            for column in (*own[:-1], (y - own[-1]) / (problem.response_norm or 1))
        ]
        for own, y, root in zip(found, responses, roots, strict=True)
    ]
    columns = [np.hstack(each) for each in zip(*parts, strict=True)]
    for i, column in enumerate(columns[:-1]):
        # Its squares could overflow or underflow.
        unit = column / np.abs(column).max(axis=1, keepdims=True)
        unit /= np.sqrt(np.einsum("ij,ij->i", unit, unit))[:, None]
        for later in columns[i + 1 :]:
            later -= unit * np.einsum("ij,ij->i", unit, later)[:, None]
    return np.einsum("ij,ij->i", columns[-1], columns[-1])


def better(a: Descent, b: Descent, resolution: float) -> Descent:
    """The lower one; of two as low, a regular one, and otherwise the first."""
    if abs(a.remainder - b.remainder) <= 1e-7 * min(a.remainder, b.remainder):
        return b if b.is_regular(resolution) and not a.is_regular(resolution) else a
    return b if b.remainder < a.remainder else a


def search(
    problem: CurveProblem, density: float, given: Floats, linear: Ints, bounds: Bounds, seed: int
) -> Descent | None:
    """The best of many descents. Parameters that are not NaN in `given` start there.
    `problem` is a sample of `density` times as many rows.

    Each round screens random points, and from the second on also changes of the best so far. It
    ends when a round has found the best minimum again and nothing better.
    """
    sampler, few = StartSampler(problem, density, given, bounds, seed), problem.thinned(300)
    # Points are screened with all the linear parameters solved for, even those that have bounds.
    random, affine = sampler.random, sampler.structure.linear
    nonlinear = len(given) - len(linear)
    count = min(400 * nonlinear, 2000) if problem.equations.broadcasts else 400
    best, quiet = None, 0
    for _ in range(_ROUNDS):
        points = sampler.draw_points(count, None if best is None else best.point)
        groups = [np.arange(count)]
        if best is not None and nonlinear > 1:
            groups = np.array_split(groups[0], 2)
            changed = random.random((len(groups[0]), len(given))) < 1.5 / nonlinear
            changed[:, linear] = False
            points[groups[0]] = np.where(changed, points[groups[0]], best.point)
            groups[0] = groups[0][changed.any(axis=1)]
        squares = np.nan_to_num(_sums_of_squares(few, points, affine), nan=np.inf, posinf=np.inf)
        chosen = []
        for group in groups:
            # The very best often lie on one plateau, so go some way down the ranking too.
            ranks = (
                np.unique(
                    np.geomspace(1, len(group) / 8 + 1, _DESCENTS // len(groups) + 2).astype(int)
                )
                - 1
            )
            chosen += [
                i for i in group[np.argsort(squares[group])[ranks]] if np.isfinite(squares[i])
            ]
        starts = list(points[chosen])
        if len(affine) > len(linear):
            starts = [np.clip(project_linear(few, start, affine)[0], *bounds) for start in starts]
        found = [descend(few, start, linear, bounds, 40, 1e-4) for start in starts]
        earlier = np.inf if best is None else best.remainder
        for each in found:
            best = each if best is None else better(best, each, few.equations.resolution)
        if best is not None:
            slack = 1e-6 * best.remainder + 1e-12 * few.response_norm
            quiet = quiet + 1 if best.remainder > earlier - slack else 0
            if best.converged and quiet >= (1 if nonlinear < 3 else 3):
                break
    return best if best is not None and np.isfinite(best.remainder) else None
