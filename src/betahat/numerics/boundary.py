"""The maximum of a likelihood whose link lets a mean reach the end of its range.

A logarithmic barrier (Fiacco and McCormick, 1968) follows the central path until it is plain which
rows are on the boundary. Newton's method then holds them there, by weighting (Van Loan, 1985).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from betahat.core.arrays import Floats, Mask
from betahat.numerics import doubled
from betahat.numerics.block import Block, Mapped, Passes
from betahat.numerics.combinations import combine, magnitudes
from betahat.numerics.descent import Probe, newton
from betahat.numerics.doubled import Doubled
from betahat.numerics.families import Binomial, Gaussian
from betahat.numerics.layout import Layout
from betahat.numerics.least_squares import least_squares
from betahat.numerics.links import LINKS
from betahat.numerics.losses import Deviance, Information, Local, Loss
from betahat.numerics.minimising import Minimum, minimise
from betahat.numerics.risk import LadderRisk, linearised, local_loss
from betahat.numerics.sandwich import Scores
from betahat.numerics.solution import Solution

# Rows on the boundary stay this far inside it, relative to a typical predictor, so that rounding
# never gives them an impossible mean.
_MARGIN = 1e-13


def get_predictor_bounds(loss: Loss) -> tuple[float, float] | None:
    """The range of the linear predictor, if a row can reach an end of it at a finite loss."""
    if not isinstance(loss, Deviance) or loss.family.outside(np.zeros(1))[0]:
        return None
    if isinstance(loss.family, Binomial):
        return {"log": (-np.inf, 0.0), "identity": (0.0, 1.0)}.get(loss.link)
    is_bounded = loss.link == "sqrt" or (
        loss.link == "identity" and not isinstance(loss.family, Gaussian)
    )
    return (0.0, np.inf) if is_bounded else None


def release_pinned_rows(passes: Passes, layout: Layout, loss: Deviance) -> Passes:
    """A row of zeros may be on the boundary at any coefficients, and fit exactly. Such rows get no
    weight, and an offset that takes them inside."""
    inside = float(LINKS[loss.link].of_mean(np.array(0.5)))
    ones = doubled.exact(np.ones((1, layout.predictors)))

    def change(block: Block) -> Block:
        offset = block.extras.get("offset", np.zeros(block.size))
        is_pinned = _compute_slack(loss, block.responses(1)[0], offset)[0] == 0
        is_pinned &= combine(magnitudes(block), layout, ones)[0] == 0
        if not is_pinned.any():
            return block
        extras = block.extras | {"offset": np.where(is_pinned, inside, offset)}
        return replace(block, weights=block.weighted(1.0 - is_pinned), extras=extras)

    return Mapped(passes, change)


def _compute_slack(loss: Deviance, y: Floats, eta: Floats) -> tuple[Floats, Floats]:
    """Each row's distance from the bound that it can reach, and the sign of a move away from it.

    The distance is infinite where the row's own loss keeps it inside.
    """
    lower, upper = get_predictor_bounds(loss) or (-np.inf, np.inf)
    is_high = (y == 1) & np.isfinite(upper)
    is_low = (y == 0) | isinstance(loss.family, Gaussian)
    slack = np.where(is_high, upper - eta, np.where(is_low, eta - lower, np.inf))
    return slack, np.where(is_high, -1.0, 1.0)


@dataclass(frozen=True)
class _Barrier(Loss):
    loss: Deviance
    scale: float
    strength: float
    canonical = False

    def at(self, y: Floats, eta: Floats, information: Information) -> Local:
        losses, scores, curvatures = self.loss.at(y, eta, information)
        slack, sign = _compute_slack(self.loss, y, eta[0])
        # Unlike -log(slack), this levels off, and so cannot push a row away without limit.
        outer = slack + self.scale
        barrier = np.where(slack > 0, np.log1p(self.scale / slack), np.nan)
        losses = losses + 2 * self.strength * barrier
        scores = scores + sign * self.strength * (1 / slack - 1 / outer)
        if curvatures is not None:
            curvatures = curvatures + self.strength * (slack**-2 - outer**-2)
        return Local(losses, scores, curvatures)

    def start(self, y: Floats, mean: float) -> tuple[Floats, Floats]:
        return self.loss.start(y, mean)

    def advantages(self, y: Floats, moves: Floats) -> Floats | None:
        return self.loss.advantages(y, moves)


@dataclass(frozen=True)
class Boundary:
    """The rows whose distance from the boundary fell with the barrier, from the `earlier`
    coefficients to the `later`."""

    layout: Layout
    loss: Deviance
    # A typical predictor's distance from the boundary, and a typical row's curvature.
    scale: float
    curvature: float
    earlier: Doubled
    later: Doubled
    # The barrier's strength at the `earlier` coefficients.
    strength: float

    def compute_slack(self, block: Block, coefficients: Doubled) -> tuple[Floats, Floats]:
        eta = combine(block, self.layout, coefficients)[0] + block.extras.get("offset", 0)
        return _compute_slack(self.loss, block.extras.get("y", block.responses(1)[0]), eta)

    def get_mask(self, block: Block) -> Mask:
        before, after = (self.compute_slack(block, c)[0] for c in (self.earlier, self.later))
        return (after < 0.3 * before) & (after < 1e-2 * self.scale)

    def replace_rows(
        self, problem: Passes, weight: float, get_target: Callable[[Block], Floats | float]
    ) -> Passes:
        """A least-squares `problem` with this weight and response in the rows on the boundary."""

        def change(block: Block) -> Block:
            mask = self.get_mask(block)
            response = np.where(mask, get_target(block), block.responses(1)[0])
            assert block.weights is not None
            return block.with_responses(
                1, [response], weights=np.where(mask, weight, block.weights)
            )

        return Mapped(problem, change)

    def find_directions(self, problem: Passes, solution: Solution) -> Floats:
        """Orthonormal columns, in the solution's coordinates, that span the boundary's rows."""
        scores = Scores(solution.whitening, np.ones(1))

        def summarise(block: Block) -> Floats:
            side = solution.root.shape[1]
            if not (mask := self.get_mask(block)).any():
                return np.zeros((side, side))
            rows = scores.orthonormal(scores.working(block.take(mask))[0])
            return rows.T @ rows

        shares, directions = np.linalg.eigh(problem.reduce(summarise))
        return directions[:, shares > 1e-12 * shares.max(initial=0)]


def _evaluate(passes: Passes, loss: Loss, boundary: Boundary, coefficients: Doubled) -> Floats:
    """The loss, and the least distance from the boundary."""

    def summarise(block: Block) -> Floats:
        eta = combine(block, boundary.layout, coefficients)
        losses = local_loss(loss, block, eta, block.responses(1)[0], None).losses
        return np.array([losses.sum(), boundary.compute_slack(block, coefficients)[0].min()])

    return passes.reduce(summarise, lambda a, b: np.array([a[0] + b[0], np.minimum(a[1], b[1])]))


def _solve_on_boundary(
    passes: Passes, loss: Loss, boundary: Boundary, row_count: int
) -> tuple[Doubled, float]:
    """The coefficients and their loss. If a step is no better, the barrier's last point stands."""
    coefficients, layout = boundary.later, boundary.layout
    value = _evaluate(passes, loss, boundary, coefficients)[0]
    tolerance = 1e-12 * (value + row_count * boundary.curvature * boundary.scale**2)
    for _ in range(10):

        def get_target(block: Block) -> Floats:
            slack, sign = boundary.compute_slack(block, coefficients)
            return sign * (_MARGIN * boundary.scale - slack)

        problem = boundary.replace_rows(
            linearised(passes, layout, loss, coefficients, "observed"),
            1e16 * row_count * boundary.curvature,
            get_target,
        )
        trial = doubled.add(coefficients, least_squares(problem, layout).coefficients)
        trial_value, slack = _evaluate(passes, loss, boundary, trial)
        if not (slack > 0 and trial_value <= value + tolerance):
            break
        gain, coefficients, value = value - trial_value, trial, trial_value
        if gain <= tolerance / 100:
            break
    return coefficients, float(value)


def _build_boundary(passes: Passes, layout: Layout, loss: Deviance, start: Doubled) -> Boundary:
    def summarise(block: Block) -> Floats:
        weights, y = block.weighted(np.ones(block.size)), np.abs(block.responses(1)[0])
        sums = [weights @ y, weights @ (y > 0), weights[y > 0] @ (1 / y[y > 0])]
        return np.array([*sums, weights.sum(), block.size])

    total, positive, reciprocals, weight, row_count = passes.reduce(summarise)
    if isinstance(loss.family, Binomial):
        mean = np.clip(total / weight, 1e-12, 1 - 1e-12)
    else:
        # A harmonic mean, since the small responses are the ones near the boundary.
        mean = positive / reciprocals * positive / weight if positive else 1.0
    eta = LINKS[loss.link].of_mean(np.array([[mean]]))
    curvatures = loss.at(np.array([mean]), eta, "expected").curvatures
    assert curvatures is not None
    scale = float(np.abs(np.subtract(get_predictor_bounds(loss) or (), eta.item())).min())
    curvature = curvatures.item()
    strength = 1e-2 * curvature * scale**2
    return Boundary(layout, loss, scale, curvature * weight / row_count, start, start, strength)


def minimise_within_bounds(
    passes: Passes,
    layout: Layout,
    loss: Deviance,
    iterations: int,
    start: Minimum,
    previous: Boundary | None = None,
) -> tuple[Minimum, Boundary | None]:
    """Return `start`, from Newton's method, if it is a minimum well inside the range; otherwise the
    constrained minimum, with its rows on the boundary if there are any.

    With the `previous` boundary of a similar loss, the central path is resumed near its end.
    """
    boundary = previous or _build_boundary(passes, layout, loss, start.coefficients)
    barrier = _Barrier(loss, boundary.scale, boundary.strength)
    minimum, point, steps = start, boundary.earlier.high[0], 0
    if previous is None:
        slack = _evaluate(passes, loss, boundary, start.coefficients)[1]
        has_ended = start.outcome.converged or start.divergent is not None
        if has_ended and slack > 1e-4 * boundary.scale:
            return start, None
        if np.isinf(slack):
            return minimise(passes, layout, loss, iterations, after=start), None
        minimum = minimise(passes, layout, barrier, iterations)
        point, steps = minimum.coefficients.high[0], minimum.iterations
        boundary = replace(boundary, later=minimum.coefficients)
    for stage in range(2 if previous else 3):
        strength = barrier.strength
        if stage or not previous:
            barrier = replace(barrier, strength=strength / 100)
        outcome = newton(LadderRisk(passes, layout, barrier), point, 1e-5, iterations)
        if not outcome.converged and minimum.divergent is None:
            failed = replace(start.outcome, converged=False)
            return replace(start, outcome=failed, iterations=iterations), None
        point, steps = outcome.point, steps + len(outcome.path)
        later = doubled.exact(point[None])
        boundary = replace(boundary, earlier=boundary.later, later=later, strength=strength)
        if _evaluate(passes, loss, boundary, later)[1] < 1e-9 * boundary.scale and stage:
            break
    coefficients, value = _solve_on_boundary(passes, loss, boundary, outcome.last.rows)
    outcome = replace(
        outcome,
        point=coefficients.high[0],
        last=Probe(value, outcome.last.score, np.nan, outcome.last.rows),
        converged=minimum.divergent is None,
    )
    minimum = replace(
        minimum, coefficients=coefficients, outcome=outcome, columns=None, iterations=steps
    )
    is_reached = passes.reduce(lambda block: boundary.get_mask(block).sum()) > 0
    return minimum, boundary if is_reached else None
