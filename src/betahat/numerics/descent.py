"""Minimising a smooth loss: Newton's method and gradient descent, with one line search.

Every stopping rule is a ratio of like quantities, so none depends on units.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from betahat.core.arrays import Floats


class Probe(NamedTuple):
    """The loss at a point, and minus half its gradient."""

    value: float
    score: Floats
    # The sum of the rows' squared scores over their curvatures; the Pearson statistic of a GLM.
    spread: float
    rows: int
    # With curvature: Newton's step, the fall in the loss that it predicts, and how it was found.
    step: Floats | None = None
    decrement: float = np.nan
    detail: Any = None
    # The size of a decrement that rounding alone could give.
    noise: float = 0.0


class Objective(Protocol):
    def probe(self, point: Floats, curvature: bool) -> Probe: ...


@dataclass
class Outcome:
    point: Floats
    # At the last point that was probed, which is one negligible step short of `point`.
    last: Probe
    converged: bool
    path: list[float] = field(default_factory=list)
    # What the `watch` found, if it ended the descent.
    finding: Any = None


def line_search(
    objective: Objective, point: Floats, here: Probe, step: Floats, fall: float, curvature: bool
) -> tuple[Floats, Probe] | None:
    """Backtrack until Armijo's condition holds. `fall` is half the loss's slope along the step."""
    length = 1.0
    for _ in range(60):
        trial = point + length * step
        there = objective.probe(trial, curvature)
        # The second term lets a step through whose gain is too small for the loss to show.
        if there.value <= here.value - 1e-4 * length * fall + 1e-13 * abs(here.value) + here.noise:
            return trial, there
        excess = there.value - here.value + 2 * length * fall
        length *= float(np.clip(length * fall / excess, 0.1, 0.5)) if np.isfinite(excess) else 0.25
    return None


def _run_out(objective: Objective, outcome: Outcome) -> Outcome:
    """With no minimum the loss still has a limit, which deviances and tests need."""
    for _ in range(40):
        here = outcome.last
        if here.step is None or not here.decrement > 1e-10 * (1 + abs(here.value)):
            break
        found = line_search(objective, outcome.point, here, here.step, here.decrement, True)
        if found is None:
            break
        outcome.point, outcome.last = found
        outcome.path.append(outcome.last.value)
    return outcome


def newton(
    objective: Objective,
    point: Floats,
    tolerance: float,
    iterations: int,
    watch: Callable[[list[Floats]], Any] | None = None,
) -> Outcome:
    """`tolerance` is the last step's size, as a share of one row's standard deviation. It is
    tighter for few rows, where one row can decide a standard error.

    Near a finite minimum the steps shrink ever faster. While they do not, `watch` is shown
    directions in which the point may be running away.
    """
    here = objective.probe(point, True)
    path, points, before = [here.value], [point], np.inf
    for iteration in range(iterations + 1):
        if here.step is None or not np.isfinite(here.value + here.decrement):
            break
        shrinking = here.decrement < 0.02 * before
        small = here.decrement <= tolerance**2 * here.spread * np.clip(here.rows / 1e5, 1e-4, 1)
        if watch and iteration >= 5 and not shrinking:
            if finding := watch([here.step, point - points[-4], point]):
                return _run_out(objective, Outcome(point, here, False, path, finding))
        if (
            small and (shrinking or here.decrement <= 1e-22 * here.spread)
        ) or here.decrement <= here.noise:
            return Outcome(point + here.step, here, True, path)
        found = (
            None
            if iteration == iterations
            else line_search(objective, point, here, here.step, here.decrement, True)
        )
        if found is None:
            break
        before = here.decrement
        point, here = found
        path.append(here.value)
        points = [*points[-4:], point]
    return Outcome(point, here, False, path)


def quasi_newton(
    objective: Objective, point: Floats, inverse: Floats, tolerance: float
) -> tuple[Floats, int]:
    """A few BFGS steps from a rough inverse Hessian, for as long as they shrink quickly."""
    here, before = objective.probe(point, False), np.inf
    for iteration in range(20):
        step = inverse @ here.score
        fall = float(step @ here.score)
        if not fall < 0.5 * before:
            return point, iteration
        # The step after this one would be as much smaller again.
        if iteration and fall * fall / before <= tolerance**2 * here.value:
            return point + step, iteration + 1
        there = objective.probe(point + step, False)
        change = here.score - there.score
        if not (there.value <= here.value and (bend := step @ change) > 0):
            return point, iteration
        image = inverse @ change
        inverse = (
            inverse
            + (
                (1 + change @ image / bend) * np.outer(step, step)
                - np.outer(image, step)
                - np.outer(step, image)
            )
            / bend
        )
        point, here, before = point + step, there, fall
    return point, 20


def gradient_descent(
    objective: Objective,
    point: Floats,
    metric: Floats,
    tolerance: float,
    iterations: int,
    watch: Callable[[list[Floats]], Any] | None = None,
) -> Outcome:
    """Steepest descent in the coordinates that `metric` whitens, so that no column's units matter.

    Each line search starts at the length that Barzilai and Borwein (1988) derive from the last
    step.
    """
    here, length = objective.probe(point, False), 1.0
    path = [here.value]
    for iteration in range(iterations + 1):
        direction = metric @ here.score
        slope = float(direction @ here.score)
        if slope * max(length, 1) <= tolerance**2 * here.value + here.noise:
            return Outcome(point, here, True, path)
        found = (
            None
            if iteration == iterations
            else line_search(objective, point, here, length * direction, length * slope, False)
        )
        if found is None or (watch and iteration % 20 == 19 and watch([point])):
            break
        moved, change = found[0] - point, here.score - found[1].score
        bend = float(change @ metric @ change)
        length = float(moved @ change) / bend if bend > 0 and moved @ change > 0 else 2 * length
        point, here = found
        path.append(here.value)
    return Outcome(point, here, False, path)
