"""Regression that resists outliers, on orthonormal columns `q` (a row for each).

M-estimates are Huber's (1981), S-estimates Rousseeuw and Yohai's (1984), MM Yohai's (1987) and
least trimmed squares Rousseeuw's (1984).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from betahat.core.arrays import Floats
from betahat.numerics.orthonormal import gram

# Keeps a step finite along directions that the weighted rows do not determine.
_DAMPING = 1e-10
_MOST_ITERATIONS = 1000
# From here on the scale's updates are halved, since it and the fit can otherwise cycle.
_UNDAMPED_ITERATIONS = 50
# Residuals come in units of least squares' own, so a scale under this is an exact fit.
LEAST_SCALE = 1e-14


class Psi(Protocol):
    """Each takes residuals in units of the scale."""

    def loss(self, u: Floats) -> Floats: ...
    def weight(self, u: Floats) -> Floats: ...
    def slope(self, u: Floats) -> Floats: ...


@dataclass(frozen=True)
class HuberPsi:
    width: float = 1.345

    def loss(self, u: Floats) -> Floats:
        clipped = np.clip(u, -self.width, self.width)
        return clipped * (u - clipped / 2)

    def weight(self, u: Floats) -> Floats:
        return self.width / np.maximum(np.abs(u), self.width)

    def slope(self, u: Floats) -> Floats:
        return (np.abs(u) <= self.width) * 1.0


@dataclass(frozen=True)
class Bisquare:
    width: float

    def _inside(self, u: Floats) -> Floats:
        return np.maximum(1 - u * u / self.width**2, 0)

    def share(self, u: Floats) -> Floats:
        """The loss as a share of its greatest."""
        inside = self._inside(u)
        return 1 - inside * inside * inside

    def loss(self, u: Floats) -> Floats:
        return self.share(u) * (self.width**2 / 6)

    def weight(self, u: Floats) -> Floats:
        return self._inside(u) ** 2

    def slope(self, u: Floats) -> Floats:
        inside = self._inside(u)
        return inside * (5 * inside - 4)


# In scales: the residual from which the MM loss gives a row no weight.
OUTLIER_CUTOFF = 4.685061
# Each is 95% efficient for normal errors, but the last, which has a breakdown point of a half.
PSI: dict[str, Psi] = {
    "huber": HuberPsi(),
    "bisquare": Bisquare(4.685),
    "mm": Bisquare(OUTLIER_CUTOFF),
}
S_LOSS = Bisquare(1.54764)


class Estimate(NamedTuple):
    coordinates: Floats
    residuals: Floats
    scale: float
    converged: bool = True


def median_scale(residuals: Floats, earlier: float = 0.0) -> float:
    sizes, middle = np.abs(residuals), len(residuals) // 2
    sizes.partition(middle)
    median = sizes[middle] if len(sizes) % 2 else (sizes[middle] + sizes[:middle].max()) / 2
    return max(float(median) / 0.6745, LEAST_SCALE)


def m_scales(residuals: Floats, columns: int, scales: Floats, tolerance: float) -> Floats:
    """For each row of residuals, the scale at which their loss is half its greatest."""
    target, squares = (residuals.shape[1] - columns) / 2, (residuals / S_LOSS.width) ** 2
    for _ in range(200):
        inside = np.maximum(1 - squares * (1 / scales**2)[:, None], 0)
        weights = inside * inside
        cubes = np.einsum("ij,ij->i", weights, inside)
        slopes = 6 * (weights.sum(axis=1) - cubes) + 1e-300
        steps = np.clip((residuals.shape[1] - cubes - target) / slopes, -0.5, 0.5)
        earlier, scales = scales, np.maximum(scales * np.exp(steps), LEAST_SCALE)
        if (np.abs(scales / earlier - 1) ** 2 <= tolerance).all():
            break
    return scales


def m_estimate(
    q: Floats,
    y: Floats,
    start: Floats,
    psi: Psi,
    rescale: Callable[[Floats, float], float],
    tolerance: float = 1e-11,
) -> Estimate:
    """Newton's method, keeping its Hessian while that serves. Where a step does not lower the loss,
    it takes one of reweighted least squares, which always does."""
    coordinates, residuals, scale = start, y - start @ q, 0.0
    damping, hessian, last = _DAMPING * np.eye(len(q)), None, np.inf
    for iteration in range(_MOST_ITERATIONS):
        earlier, scale = scale, rescale(residuals, scale)
        if iteration >= _UNDAMPED_ITERATIONS:
            scale = (earlier + scale) / 2
        u = residuals / scale
        weights = psi.weight(u)
        pull = q @ (weights * residuals)
        # Far from the minimum of a loss that is not convex, Newton's step could leave its basin.
        if hessian is None and (last < 0.05 or isinstance(psi, HuberPsi)):
            slopes = psi.slope(u)
            many = not iteration and len(y) > 1000 * len(q)
            hessian = (slopes.mean() * np.eye(len(q)) if many else gram(q, slopes)) + damping
        accepted = False
        if hessian is not None and np.linalg.eigvalsh(hessian)[0] > 1e-3:
            step = np.linalg.solve(hessian, pull)
            trial = residuals - step @ q
            # Row by row, since one extreme row would swamp the sum of the losses.
            accepted = (psi.loss(trial / scale) - psi.loss(u)).sum() <= 1e-14 * len(y)
        if not accepted:
            step = np.linalg.solve(gram(q, weights) + damping, pull)
            trial = residuals - step @ q
        size = float(np.linalg.norm(step)) / (scale * np.sqrt(len(y)))
        coordinates, residuals = coordinates + step, trial
        if size < tolerance and abs(earlier / scale - 1) < 10 * tolerance:
            return Estimate(coordinates, residuals, scale)
        if scale <= LEAST_SCALE and iteration > 5:
            return Estimate(coordinates, residuals, scale)
        hessian, last = hessian if accepted and size < last / 3 else None, size
    return Estimate(coordinates, residuals, scale, converged=False)


def _reweighted(q: Floats, residuals: Floats, weights: Floats) -> Floats:
    """A least-squares step for each row of residuals and of weights."""
    if len(weights) > len(q) and q.size * len(q) < 1 << 22:
        grams = (weights @ (q[:, None] * q).reshape(-1, q.shape[1]).T).reshape(-1, len(q), len(q))
    else:
        grams = np.array([gram(q, own) for own in weights])
    pulls = (weights * residuals) @ q.T
    return np.linalg.solve(grams + 1e-13 * np.eye(len(q)), pulls[..., None])[..., 0]


# From rows of residuals, the objective of each and its weights.
Judge = Callable[[Floats], tuple[Floats, Floats]]


def _concentrated(
    q: Floats, y: Floats, starts: Floats, judge: Judge, steps: int, kept: int
) -> tuple[Floats, Floats]:
    """The best few after some steps of reweighting, and their objectives."""
    for _ in range(steps):
        residuals = y - starts @ q
        starts = starts + _reweighted(q, residuals, judge(residuals)[1])
    objectives = judge(y - starts @ q)[0]
    best = np.argsort(objectives, kind="stable")[:kept]
    return starts[best], objectives[best]


def _search(q: Floats, y: Floats, judge: Judge, trials: int, seed: int) -> Floats:
    """A few good starts, from exact fits to random rows that are improved on ever more of the rows
    (Rousseeuw and Van Driessen, 2006; Salibian-Barrera and Yohai, 2006).

    Where the chosen rows miss a factor's level, that direction keeps its value from Huber's fit.
    """
    random, (count, size) = np.random.default_rng(seed), q.shape
    order = random.choice(size, min(size, max(2500, 50 * count)), replace=False)
    trials = max(min(trials, int(2e8 / count**3)), 10)
    base = m_estimate(q[:, order], y[order], np.zeros(count), PSI["huber"], median_scale, 1e-3)
    picks = random.random((trials, min(len(order), 20 * count + 500))).argpartition(count)[
        :, :count
    ]
    rows = q[:, order[picks]].transpose(1, 0, 2)
    grams = rows @ rows.transpose(0, 2, 1) + 1e-9 / size * np.eye(count)
    starts = (
        base.coordinates + np.linalg.solve(grams, rows @ base.residuals[picks][..., None])[..., 0]
    )
    starts = np.vstack([starts, base.coordinates])
    for used, steps, kept in (
        (max(400, 10 * count), 2, 20),
        (len(order), 6, 2 if size > len(order) else 10),
    ):
        own, target = q[:, order[:used]], y[order[:used]]
        starts, objectives = _concentrated(own, target, starts, judge, steps, kept)
    # A level whose outliers were fitted is freed by moving the fit to one of its rejected rows.
    for _ in range(count if size > 4 * count else 0):
        residuals = target - starts[0] @ own
        weights = judge(residuals[None])[1][0]
        rejected = np.flatnonzero(weights == 0)
        moves = np.linalg.solve(gram(own, weights) + 1e-13 * np.eye(count), own[:, rejected])
        leverages = np.einsum("ij,ij->j", moves, own[:, rejected]) + 1e-300
        tried = np.argsort(-leverages)[:100]
        tried = tried[:: 1 + len(tried) // (40 if len(target) < 1000 else 10)]
        if not len(tried):
            break
        others = starts[0] + (moves * (residuals[rejected] / leverages)).T[tried]
        best, found = _concentrated(own, target, others, judge, 3, 1)
        if not found[0] < objectives[0] * (1 - 1e-3):
            break
        starts, objectives = np.vstack([best, starts[:-1]]), found
    return starts


def s_estimate(
    q: Floats, y: Floats, seed: int, trials: int = 500, tolerance: float = 1e-11
) -> Estimate:
    def scales(residuals: Floats, earlier: float, tolerance: float) -> Floats:
        guess = np.array([earlier]) if earlier else np.median(np.abs(residuals), axis=1) / 0.6745
        return m_scales(residuals, len(q), np.maximum(guess, LEAST_SCALE), tolerance)

    def judge(residuals: Floats) -> tuple[Floats, Floats]:
        found = scales(residuals, 0.0, 1e-3)
        return found, S_LOSS.weight(residuals / found[:, None])

    def refined(start: Floats, tolerance: float) -> Estimate:
        return m_estimate(
            q,
            y,
            start,
            S_LOSS,
            lambda r, s: float(scales(r[None], s, tolerance / 100)[0]),
            tolerance,
        )

    rough = [refined(start, 1e-3) for start in _search(q, y, judge, trials, seed)]
    return refined(min(rough, key=lambda found: found.scale).coordinates, tolerance)


def mm_estimate(q: Floats, y: Floats, initial: Estimate, tolerance: float = 1e-11) -> Estimate:
    found = m_estimate(q, y, initial.coordinates, PSI["mm"], lambda *_: initial.scale, tolerance)
    return found._replace(converged=found.converged and initial.converged)


def trimmed_estimate(q: Floats, y: Floats, kept: int, seed: int) -> Estimate:
    """The `scale` is the root mean square of the `kept` smallest residuals."""

    def judge(residuals: Floats) -> tuple[Floats, Floats]:
        squares, count = residuals**2, -(-kept * residuals.shape[1] // len(y))
        places, weights = squares.argpartition(count - 1)[:, :count], np.zeros_like(squares)
        np.put_along_axis(weights, places, 1, axis=1)
        return np.take_along_axis(squares, places, axis=1).mean(axis=1), weights

    starts, least = _search(q, y, judge, 3000 if len(y) <= 100 else 500, seed), np.inf
    for _ in range(_MOST_ITERATIONS):
        objectives, weights = judge(residuals := y - starts @ q)
        if objectives.sum() >= least * (1 - 1e-13):
            break
        starts, least = starts + _reweighted(q, residuals, weights), objectives.sum()
    best = starts[objectives.argmin()]
    return Estimate(best, y - best @ q, max(float(np.sqrt(objectives.min())), LEAST_SCALE))


def m_variance(found: Estimate, psi: Psi, columns: int) -> float:
    """Of each coordinate, over the squared scale, with Huber's (1981, section 7.6) correction."""
    u, size = found.residuals / found.scale, len(found.residuals)
    slopes, pulls = psi.slope(u), psi.weight(u) * u
    correction = 1 + columns * slopes.var(ddof=1) / (size * slopes.mean() ** 2)
    return float(pulls @ pulls / (size - columns) * (correction / slopes.mean()) ** 2)


def mm_covariance(q: Floats, found: Estimate, initial: Estimate) -> Floats:
    """Of the coordinates, over the squared scale. It allows for the scale's own error, unequal
    variances and skew (Croux, Dhaene and Hoorelbeke, 2003)."""
    psi, u, first = PSI["mm"], found.residuals / found.scale, initial.residuals / found.scale
    slopes, pulls, shares = psi.slope(u), psi.weight(u) * u, S_LOSS.share(first)
    bread = np.linalg.pinv(gram(q, slopes), hermitian=True)
    stiffness = (S_LOSS.weight(first) * first**2).sum() * 6 / S_LOSS.width**2
    by_scale = bread @ (q @ (slopes * u)) / stiffness
    crossed = np.outer(by_scale, bread @ (q @ (pulls * shares)))
    own = (shares**2 - 0.25).sum() * np.outer(by_scale, by_scale)
    values, vectors = np.linalg.eigh(bread @ gram(q, pulls**2) @ bread - crossed - crossed.T + own)
    # With few rows for each column, the fit can pass through all the rows that bear on a direction.
    return vectors * np.maximum(values, (len(q) / q.shape[1]) ** 2 / 4) @ vectors.T


def floor_sandwich(sandwich: Floats, q: Floats, leverages: Floats, variance: float) -> Floats:
    """Raise `sandwich` to at least what the rows of high leverage give at the common `variance`.

    The fit follows such rows, so their residuals, and the sandwich, can be near zero by chance.
    """
    mean = len(q) / len(leverages)
    high = leverages > min(max(0.15, 2.5 * mean), max(0.05, 8 * mean))
    if not high.any():
        return sandwich
    values, vectors = np.linalg.eigh(variance * q[:, high] @ q[:, high].T - sandwich)
    return sandwich + vectors * np.maximum(values, 0) @ vectors.T
