"""The estimates of an equation's parameters, by whichever route its form allows."""

from dataclasses import dataclass, field, replace

import numpy as np
lazy from scipy.optimize import brentq

from betahat.core.arrays import Floats, Ints, Mask
from betahat.core.errors import BetahatError, listing
from betahat.core.notes import Note
from betahat.models.curve.centering import Centering
from betahat.models.curve.equivalents import choose_equivalent, choose_lowest_alias
from betahat.models.curve.problem import CurveProblem, split
from betahat.models.curve.search import better, search
from betahat.numerics.block import Block, Mapped
from betahat.numerics.distributions import t_quantile
from betahat.numerics.ladder import climb
from betahat.numerics.layout import plain_layout
from betahat.numerics.marquardt import Bounds, Descent, covariance_root, descend

_SAMPLE_ROWS = 4000
_NONE = np.zeros(0, np.int64)


@dataclass(frozen=True)
class Answer:
    point: Floats
    remainder: float
    # A root of the inverse of J'J on the free parameters, and those that it does not determine.
    root: Floats
    free: Ints
    undetermined: Mask
    method: str
    iterations: int = 0
    converged: bool = True
    notes: list[Note] = field(default_factory=list)
    # The triangle of the Jacobian and the residuals, for a nonlinear equation.
    factor: Floats | None = None


def solve_linear(problem: CurveProblem, inputs: list[str]) -> Answer:
    """On the accuracy ladder, with each equation's rows under the last one's."""
    equations, count = problem.equations, problem.count
    size = len(equations.parameters)

    def stacked(block: Block) -> Block:
        own, responses, roots = split(block, count)
        found = equations(own, np.zeros(size), range(size))
        columns = [[*parts[:-1], y - parts[-1]] for parts, y in zip(found, responses, strict=True)]
        joined = [
            np.concatenate([np.broadcast_to(part, block.size) for part in each])
            for each in zip(*columns, strict=True)
        ]
        if not all(np.isfinite(column).all() for column in joined):
            row = block.rows[int(np.argmin(np.isfinite(joined).all(axis=0))) % block.size]
            raise BetahatError(
                f"The equation is undefined in row {row} (counting from 0). Leave such rows "
                "out with where=."
            )
        texts = [slope.text for slope in equations.slopes[0]] if count == 1 else []
        lows = {
            i: block.lows[v]
            for i, text in enumerate(texts, 1)
            if text in inputs and (v := inputs.index(text) + 1) in block.lows
        }
        weights = None if roots[0] is None else np.concatenate(roots) ** 2
        return Block(range(block.size * count), joined, lows, weights=weights)

    # The scan for gaps cannot be skipped here, but the problem's first pass has made it.
    solution = climb(Mapped(problem.passes, stacked), plain_layout(size, 1))
    shares = np.abs(solution.null) * np.where(solution.sizes > 0, solution.sizes, 1)
    undetermined = (shares > 1e-9 * shares.max(axis=1, keepdims=True, initial=0)).any(axis=0)
    return Answer(
        solution.coefficients.high[0],
        float(solution.residual_norms[0]),
        solution.root,
        np.arange(size),
        undetermined,
        "linear",
    )


def _from_start(
    problem: CurveProblem,
    start: Floats,
    linear: Ints,
    bounds: Bounds,
    iterations: int,
    precision: float,
) -> Descent:
    found = descend(problem, np.nan_to_num(start), linear, bounds, iterations, precision)
    if (
        len(linear)
        and not np.isnan(start).any()
        and not found.is_regular(problem.equations.resolution)
    ):
        found = better(
            found,
            descend(problem, start, _NONE, bounds, iterations, precision),
            problem.equations.resolution,
        )
    return found


def _find_minimum(
    sample: CurveProblem,
    density: float,
    start: Floats,
    linear: Ints,
    bounds: Bounds,
    iterations: int,
    seed: int,
) -> tuple[Descent, list[Note]]:
    """`sample` is in memory, and stands for `density` times as many rows."""
    resolution, notes, precision = sample.equations.resolution, [], 1e-9 if density == 1 else 1e-3
    complete = not np.isnan(np.delete(start, linear)).any()
    best = first = (
        _from_start(sample, start, linear, bounds, iterations, precision) if complete else None
    )
    if best is None or (not best.is_regular(resolution) and best.iterations < iterations):
        given = start if best is None else np.full(len(start), np.nan)
        if (found := search(sample, density, given, linear, bounds, seed)) is not None:
            found = descend(sample, found.point, linear, bounds, iterations, precision)
            best = found if best is None else better(best, found, resolution)
        if first is not None and best is not first:
            notes.append(
                Note(
                    "start",
                    "The given start led to no minimum, so a seeded search found another start.",
                )
            )
    if best is None or not np.isfinite(best.remainder):
        raise BetahatError(
            "The equation is undefined or infinite on these rows at every start that was tried. "
            "Give start= values at which it is defined, and look for a division by zero or the "
            "log of a number that is not positive."
        )
    return best, notes


def solve_nonlinear(
    problem: CurveProblem, start: Floats, linear: Ints, bounds: Bounds, iterations: int, seed: int
) -> Answer:
    """Find the minimum on a sample, where trial and error is cheap; then finish on all the rows."""
    sample, resolution = problem.thinned(_SAMPLE_ROWS), problem.equations.resolution
    centering = Centering.choose(sample, start, bounds)
    centered_sample = centering.transform_problem(sample)
    best, notes = _find_minimum(
        centered_sample,
        problem.size / sample.size,
        centering.center_point(start),
        linear,
        bounds,
        iterations,
        seed,
    )
    steps, point = best.iterations, centering.restore_point(best.point)
    lowest = choose_lowest_alias(sample, point, best.remainder, start, bounds)
    sample_remainder = best.remainder
    if sample is not problem or lowest is not point:
        centered, point = centering.transform_problem(problem), centering.center_point(lowest)
        precision = 1e-9 if sample is problem else 1e-5
        best = descend(
            centered, point, _NONE, bounds, min(iterations, 20), precision, damping=1e-12
        )
        if not best.converged:
            best = descend(centered, best.point, linear, bounds, iterations, 1e-5)
        if not np.isfinite(best.remainder):
            raise BetahatError(
                "The equation is undefined in some rows at the best parameters for the "
                "others. Restrict them with bounds=."
            )
        steps += best.iterations
    point = choose_equivalent(
        sample, centering.restore_point(best.point), sample_remainder, start, bounds
    )
    if point is not best.point:
        # The Jacobian is needed in the parameters that are reported.
        best = replace(descend(problem, point, _NONE, bounds, 0, 0.0), converged=best.converged)
    root, null = covariance_root(best, resolution)
    undetermined = np.zeros(len(start), bool)
    undetermined[best.free] = (np.abs(null) > 1e-6).any(axis=0)
    method = "variable projection" if len(linear) else "Levenberg-Marquardt"
    return Answer(
        best.point,
        best.remainder,
        root,
        best.free,
        undetermined,
        method,
        steps,
        best.converged,
        notes,
        best.factor,
    )


def answer_notes(answer: Answer, parameters: list[str]) -> list[Note]:
    notes = list(answer.notes)
    if not answer.converged:
        message = (
            f"The fit did not converge after {answer.iterations} iterations: the gradient is not "
            "zero, so these are not the estimates. Try another start=, bounds=, a larger "
            "max_iterations= or a simpler equation."
        )
        notes.append(Note("not_converged", message, warning=True))
    if len(
        names := [name for name, lost in zip(parameters, answer.undetermined, strict=True) if lost]
    ):
        problem = "cannot be told apart" if len(names) > 1 else "has no effect on the fit"
        message = (
            f"{listing(names, 12)} {problem} on these rows, so there is no estimate. Fix one with "
            "constants=, or check for a mistyped column."
        )
        notes.append(Note("aliased", message, warning=True))
    if held := [name for i, name in enumerate(parameters) if i not in answer.free]:
        notes.append(
            Note(
                "at_bound",
                f"{listing(held)} stopped at a bound and has no standard error; the others' "
                "treat it as known.",
                warning=True,
            )
        )
    return notes


def profile_intervals(
    problem: CurveProblem,
    answer: Answer,
    bounds: Bounds,
    linear: Ints,
    errors: Floats,
    scale: float,
    df: float,
    level: float,
) -> Floats:
    """Where the profile t function (Bates and Watts, 1988) reaches its quantile, on either side."""
    target, ends = float(t_quantile(level, df)), np.full((2, len(errors)), np.nan)

    def end(i: int, side: int) -> float:
        nearest, limit = [answer.point], bounds[side > 0][i]

        def excess(value: float) -> float:
            held = Bounds(*(np.where(np.arange(len(errors)) == i, value, each) for each in bounds))
            start = min(nearest, key=lambda point: abs(point[i] - value))
            found = descend(problem, np.clip(start, *held), linear[linear != i], held, 200, 1e-4)
            if not np.isfinite(found.remainder):
                return target
            nearest.append(found.point)
            return (
                float(
                    np.sqrt(
                        max((found.remainder / scale) ** 2 - (answer.remainder / scale) ** 2, 0)
                    )
                )
                - target
            )

        inner, step = answer.point[i], side * errors[i] * target / 2
        for _ in range(30):
            outer = float(np.clip(inner + step, bounds.lower[i], bounds.upper[i]))
            if excess(outer) > 0:
                return float(brentq(excess, inner, outer, xtol=1e-7 * errors[i]))
            if outer == limit:
                break
            inner, step = outer, step * 1.6
        return float(limit)

    for i in np.flatnonzero(errors > 0).tolist():
        ends[:, i] = end(i, -1), end(i, 1)
    return ends
