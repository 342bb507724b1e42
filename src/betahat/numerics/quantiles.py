"""Quantile regression (Koenker and Bassett, 1978) on columns `q` (a row for each) that are about
orthonormal."""

from typing import NamedTuple

import numpy as np
from scipy import special

from betahat.core.arrays import Floats
from betahat.numerics.orthonormal import gram

# Rows beyond the fit, for each term, from which the kernel estimate is used as it is.
_MIN_TAIL_ROWS = 15


class Quantile(NamedTuple):
    coordinates: Floats
    residuals: Floats
    unique: bool


def check_loss(residuals: Floats, tau: float | Floats) -> Floats:
    return residuals * (tau - (residuals < 0))


def _reach(values: Floats, moves: Floats) -> float:
    """The share of the moves, at most all, that keeps the values positive."""
    return 0.99995 / max(-float((moves / values).min()), 0.99995)


def _interior_point(q: Floats, y: Floats, tau: float, start: Floats, tolerance: float) -> Floats:
    """Mehrotra's (1992) method on the dual, as in Portnoy and Koenker (1997)."""
    size, coordinates, residuals = len(y), start, y - start @ q
    # Rows 0 and 1 are the dual variable and its complement; the slacks are the residuals' parts.
    duals = np.array([np.full(size, 1 - tau), np.full(size, tau)])
    margin = float(np.median(np.abs(residuals))) or float(np.abs(residuals).mean()) or 1.0
    slacks, signs = np.maximum([-residuals, residuals], 0) + margin, np.array([[1.0], [-1.0]])
    wanted = q @ duals[0]
    for _ in range(200):
        gap = float(np.vdot(duals, slacks))
        if gap < tolerance * margin * size:
            break
        ratios = slacks / duals
        weights = 1 / ratios.sum(axis=0)
        matrix, shortfall = gram(q, weights), wanted - q @ duals[0]
        matrix[np.diag_indices(len(q))] *= 1 + 1e-14
        pushes = np.zeros_like(duals)
        for corrected in (False, True):
            target = residuals + pushes[0] - pushes[1]
            step = np.linalg.solve(matrix, q @ (weights * target) - shortfall)
            dual_moves = signs * (weights * (target - step @ q))
            slack_moves = pushes - slacks - ratios * dual_moves
            a, b = _reach(duals, dual_moves), _reach(slacks, slack_moves)
            if not corrected:
                hoped = float(np.vdot(duals + a * dual_moves, slacks + b * slack_moves))
                pushes = ((hoped / gap) ** 3 * gap / (2 * size) - dual_moves * slack_moves) / duals
        if not np.isfinite(step).all():
            break
        duals, slacks = duals + a * dual_moves, slacks + b * slack_moves
        coordinates = coordinates + b * step
        residuals = y - coordinates @ q
    return coordinates


def _exact(q: Floats, y: Floats, tau: float, start: Floats) -> tuple[Floats, bool]:
    """The vertex that the interior point has come to, unless the minimum is flat."""
    coordinates = _interior_point(q, y, tau, start, 1e-14)
    residuals = y - coordinates @ q
    sizes = np.abs(residuals)
    touching = np.flatnonzero(sizes <= 1e-8 * np.median(sizes) + 1e-11 * np.median(np.abs(y)))
    step, _, rank, _ = np.linalg.lstsq(q[:, touching].T, residuals[touching], 1e-9)
    if (check_loss(residuals - step @ q, tau) - check_loss(residuals, tau)).sum() <= 0:
        coordinates = coordinates + step
    return coordinates, bool(rank == len(q))


def is_tied(residuals: Floats, tau: float, rank: int, resolution: float) -> bool:
    """Return whether the response has an atom at the fit, so that no density gives its variance.

    A fit passes through `rank` rows. More matter once they reach the binomial standard deviation of
    the count below the fit: the estimate then stays on the atom from sample to sample.
    """
    excess = np.count_nonzero(np.abs(residuals) <= resolution) - rank
    return bool(excess >= max(np.sqrt(len(residuals) * tau * (1 - tau)), 1))


def is_discrete(response: Floats, residuals: Floats, rank: int) -> bool:
    """Return whether the rows that define the fit all have very common responses, such as 0 and 1.

    The fit may then slant from one such value to another, with no tie on it.
    """
    sizes, min_count = np.abs(residuals), max(len(response) / 4, rank + 2)
    if np.count_nonzero(response == response[sizes.argmin()]) <= min_count:
        return False
    values = np.unique(response[sizes.argpartition(rank)[:rank]])
    return all(np.count_nonzero(response == value) > min_count for value in values)


def _bandwidth(residuals: Floats, tau: float) -> float:
    """Hall and Sheather's (1988), in the residuals' units."""
    z = special.ndtri(tau)
    share = (
        1.959963984540054**2 * 1.5 * np.exp(-z * z) / (2 * np.pi) / (2 * z * z + 1) / len(residuals)
    ) ** (1 / 3)
    while not 0 < tau - share < tau + share < 1:
        share /= 2
    some = residuals[:: len(residuals) // 20_000 + 1]
    spread = min(some.std(ddof=1), np.ptp(np.quantile(some, [0.25, 0.75])) / 1.34 or np.inf)
    return float((special.ndtri(tau + share) - special.ndtri(tau - share)) * spread)


def densities(residuals: Floats, tau: float) -> Floats:
    """Powell's (1991) kernel estimate of each row's density at its quantile."""
    width = _bandwidth(residuals, tau)
    return np.exp(-np.minimum((residuals / width) ** 2, 600) / 2) / (width * np.sqrt(2 * np.pi))


def estimate_hessian(q: Floats, residuals: Floats, tau: float, leverages: Floats) -> Floats:
    """Return Powell's Hessian, lowered where few rows would make it overstate the precision."""
    values, tail = densities(residuals, tau), min(tau, 1 - tau)
    # At high leverage, a residual that is zero by construction would decide the variance.
    touching = values >= values.max() * (1 - 1e-9)
    values[touching & (leverages > tail / 2)] = np.mean(values * ~touching)
    hessian = gram(q, values)
    if tail > 0.25 or tail * len(values) >= _MIN_TAIL_ROWS * len(q):
        return hessian
    # In a thin tail the kernel has few rows, and reaches the denser ones inside. So no direction
    # gets more than Siddiqui's (1960) density, from the spacing of the other residuals.
    ends = np.quantile(residuals[~touching], [tau - 0.75 * tail, tau + 0.75 * tail])
    limit = 1.5 * tail / np.ptp(ends) * np.mean(np.einsum("ij,ij->i", q, q))
    eigenvalues, vectors = np.linalg.eigh(hessian)
    return vectors * np.minimum(eigenvalues, limit) @ vectors.T


def _near(q: Floats, y: Floats, tau: float, few: int) -> Floats:
    """A start from a sample, improved by Newton's steps on all the rows while they help."""
    random = np.random.default_rng(0)
    places = random.choice(len(y), few, replace=False)
    # Faint rows at zero hold the directions that the sample lacks.
    own = np.hstack([q[:, places], 1e-3 / np.sqrt(len(y)) * np.eye(len(q))])
    coordinates = _interior_point(
        own, np.append(y[places], np.zeros(len(q))), tau, np.zeros(len(q)), 1e-3
    )
    residuals, every = y - coordinates @ q, len(y) // (8 * few) + 1
    hessian = gram(q[:, ::every], np.nan_to_num(densities(residuals[::every], tau))) * every
    inverse, loss = np.linalg.pinv(hessian, 1e-6, hermitian=True), check_loss(residuals, tau).sum()
    for _ in range(4):
        step = inverse @ (q @ (tau - (residuals < 0)))
        trial = residuals - step @ q
        if not (found := check_loss(trial, tau).sum()) < loss:
            break
        coordinates, residuals, loss = coordinates + step, trial, found
    return coordinates


def quantile_fit(q: Floats, y: Floats, tau: float) -> Quantile:
    """Rows that are clearly above or below the fit are pooled into two, and then checked (Portnoy
    and Koenker, 1997)."""
    count, size = q.shape
    few, coordinates = max(1000, 60 * count), np.zeros(count)
    if size > 5 * few:
        coordinates, lengths = _near(q, y, tau, few), np.sqrt(np.einsum("ij,ij->j", q, q)) + 1e-300
        residuals, inside = y - coordinates @ q, np.zeros(size, bool)
        distances, above = np.abs(residuals) / lengths, residuals > 0
        inside[distances.argpartition(few)[:few]] = True
        while 2 * few < size:
            pools = np.array([above & ~inside, ~above & ~inside], float)
            own = np.hstack([q[:, inside], q @ pools.T]), np.append(y[inside], pools @ y)
            found, unique = _exact(*own, tau, coordinates)
            residuals = y - found @ q
            wrong = ~inside & (np.where(above, -residuals, residuals) > 1e-12)
            if not wrong.any():
                return Quantile(found, residuals, unique)
            if wrong.sum() < few / 4:
                inside |= wrong
            else:
                few *= 2
                inside[distances.argpartition(few - 1)[:few]] = True
    coordinates, unique = _exact(q, y, tau, coordinates)
    return Quantile(coordinates, y - coordinates @ q, unique)
