"""The choice among parameters that give the same curve.

The equation's structure proposes moves: changes of sign, half turns of a phase, swaps of like terms
and aliases of a frequency. The linear parameters are solved for again after each, and a move counts
only if the fit is as good. Each `problem` is in memory, and `remainder` is its residual norm.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice

import numpy as np

from betahat.core.arrays import Floats
from betahat.models.curve.frequencies import find_spacing, solve_frequency
from betahat.models.curve.problem import CurveProblem, split
from betahat.models.curve.structure import Oscillation, get_structure
from betahat.numerics.marquardt import Bounds, descend

_MAX_ALIAS_TRIALS = 6


class _Chooser:
    def __init__(self, problem: CurveProblem, start: Floats, bounds: Bounds) -> None:
        self.problem, self.start, self.bounds = problem, start, bounds
        self.structure = get_structure(problem.equations)
        self.inputs = split(problem.block(), problem.count)[0]

    @cached_property
    def origin(self) -> list[np.float64]:
        """The row whose inputs are nearest to zero."""
        index = np.abs(self.inputs[self.input_index]).argmin() if self.inputs else 0
        return [column[index] for column in self.inputs]

    @property
    def input_index(self) -> int:
        return next((each.input_index for each in self.structure.oscillations), 0)

    def is_feasible(self, point: Floats) -> bool:
        return bool(((point >= self.bounds.lower) & (point <= self.bounds.upper)).all())

    def compute_cost(self, point: Floats) -> list[float]:
        """Return the distance from the start, then the count of each broken convention by rank."""
        structure, start, free = self.structure, self.start, np.isnan(self.start)
        ratios = np.log(np.abs(point / start))
        distances = np.where(np.isfinite(ratios), ratios, 0) ** 2 + 4 * (point * np.sign(start) < 0)
        negative, far_phases = (point < 0) & free, 0
        for index in structure.phases:
            turns = self.measure_phase(point, index)[0]
            distances[index], negative[index] = 0 if free[index] else 4 * turns**2, False
            far_phases += free[index] and abs(turns) > 0.25
        counts = [
            round(float(distances.sum()), 6),
            sum(negative[each.frequency] for each in structure.oscillations),
            negative[structure.normalizers].sum(),
            sum(free[[a, b]].all() for a, b in structure.ordered_pairs if point[a] < point[b]),
            negative[structure.amplitudes].sum(),
            negative[structure.nonlinear].sum(),
            sum(free[a + b].all() for a, b in structure.swaps if point[a[0]] > point[b[0]]),
            far_phases,
        ]
        return np.array(counts, float).tolist()

    def measure_phase(self, point: Floats, index: int) -> tuple[float, float]:
        """Return how many turns a phase is from its start, or else from zero; and one turn."""
        angle, rate = self.structure.phases[index]
        turn = 2 * np.pi / self.structure.evaluate(rate, self.origin, point)
        if np.isnan(self.start[index]) and rate.names:
            # A shift of the input itself, as in w*(t - t0), stays beside the data.
            return self.structure.evaluate(angle, self.origin, point) / (2 * np.pi), turn
        return (point[index] - np.nan_to_num(self.start[index])) / turn, turn

    def wrap_phases(self, point: Floats) -> Floats:
        """Return `point` with each phase as few whole turns from its target as the bounds allow."""
        point = point.copy()
        for index in self.structure.phases:
            turns, turn = self.measure_phase(point, index)
            lowest, highest = sorted((end[index] - point[index]) / turn for end in self.bounds)
            move = np.clip(-np.rint(turns), np.ceil(lowest), np.floor(highest)) * turn
            point[index] += move if np.isfinite(move) else 0
        return point

    def retune(self, point: Floats, oscillation: Oscillation, slope: float, sign: float) -> Floats:
        """Return `point` with this slope, and with the angles that change at the `origin` restored
        to `sign` times their values."""
        structure, trial = self.structure, point.copy()
        trial[oscillation.frequency] = solve_frequency(
            structure, oscillation, self.origin, point, slope
        )
        for index, (angle, rate) in structure.phases.items():
            if structure.parameters[oscillation.frequency] in angle.names:
                old, new = (structure.evaluate(angle, self.origin, p) for p in (point, trial))
                trial[index] += (sign * old - new) / structure.evaluate(rate, self.origin, trial)
        return trial

    def propose_moves(self, point: Floats) -> Iterator[Floats]:
        structure = self.structure
        for oscillation in structure.oscillations:
            slope = structure.evaluate(oscillation.slope, self.origin, point)
            yield self.retune(point, oscillation, -slope, -1)
        for index, (_, rate) in structure.phases.items():
            # A quarter turn exchanges the square of a sine for that of a cosine.
            for radians in (np.pi, np.pi / 2):
                trial = point.copy()
                trial[index] += radians / structure.evaluate(rate, self.origin, point)
                yield trial
        for group in structure.sign_groups:
            trial = point.copy()
            trial[group] *= -1
            yield trial
        for first, second in structure.swaps:
            trial = point.copy()
            trial[first + second] = point[second + first]
            yield trial

    def refit_linear(self, point: Floats, trial: Floats) -> Floats:
        """Return `trial` with the linear parameters that best reproduce the curve of `point`."""
        linear = self.structure.linear
        if not len(linear):
            return trial
        equations, trial = self.problem.equations, trial.copy()
        trial[linear], zeros = 0, np.zeros(self.problem.block().size)
        pairs = zip(
            equations(self.inputs, trial, linear.tolist()),
            equations(self.inputs, point),
            strict=True,
        )
        matrix = np.hstack(
            [[c + zeros for c in (*parts[:-1], curve - parts[-1])] for parts, (curve,) in pairs]
        )
        if np.isfinite(matrix).all():
            scales = np.maximum(np.abs(matrix[:-1]).max(axis=1), np.finfo(float).tiny)
            trial[linear] = np.linalg.lstsq(matrix[:-1].T / scales, matrix[-1])[0] / scales
        return trial

    def is_same_curve(self, point: Floats, trial: Floats, remainder: float) -> bool:
        equations = self.problem.equations
        pairs = zip(equations(self.inputs, trial), equations(self.inputs, point), strict=True)
        # Far from the origin an angle is rounded by much more than the curve's own last digit.
        tolerance = 1e-11 + 1e-3 * remainder / self.problem.response_norm
        return all(np.abs(a - b).max() <= tolerance * np.abs(b).max() for (a,), (b,) in pairs)

    def apply_conventions(self, point: Floats, remainder: float) -> Floats:
        if self.structure.phases and ((wrapped := self.wrap_phases(point)) != point).any():
            point = wrapped if self.is_same_curve(point, wrapped, remainder) else point
        while any(cost := self.compute_cost(point)):
            if not any(cost[1:]) and not (
                self.structure.phases or self.structure.swaps or (point * self.start < 0).any()
            ):
                break
            for move in self.propose_moves(point):
                trial = self.refit_linear(point, self.wrap_phases(move))
                if (
                    self.is_feasible(trial)
                    and self.compute_cost(trial) < cost
                    and self.is_same_curve(point, trial, remainder)
                ):
                    point = trial
                    break
            else:
                break
        return point

    def propose_aliases(self, point: Floats, oscillation: Oscillation) -> Iterator[Floats]:
        """Yield those that are lower, or nearer to a given start, the best first."""
        structure, index = self.structure, oscillation.frequency
        step, is_even = find_spacing(self.inputs[oscillation.input_index])
        slope = structure.evaluate(oscillation.slope, self.origin, point)
        preferred = point.copy()
        preferred[index] = self.start[index]
        target = np.nan_to_num(abs(structure.evaluate(oscillation.slope, self.origin, preferred)))
        # Half the sampling frequency, since tan and the square of a sine repeat every half turn.
        period = np.pi / step
        aliases = (
            slope
            + period
            * (
                np.rint((np.array([[target], [-target]]) - slope) / period) + np.arange(-200, 201)
            ).ravel()
        )
        distances = np.abs(np.abs(aliases) - target)
        for i in np.argsort(distances).tolist() if is_even else []:
            if distances[i] >= abs(abs(slope) - target) - 1e-6 * period:
                return
            sign = np.sign(aliases[i] * slope)
            trial = self.wrap_phases(self.retune(point, oscillation, sign * aliases[i], sign))
            if self.is_feasible(trial):
                yield trial

    def remove_aliases(self, point: Floats, remainder: float) -> Floats:
        lower, upper = self.bounds
        linear = self.structure.linear
        linear = linear[np.isinf(lower[linear]) & np.isinf(upper[linear])]
        for oscillation in self.structure.oscillations:
            # On nearly even times an alias fits differently by chance: up to 4 variances of noise.
            limit = (
                remainder * np.sqrt(1 + 4 / self.problem.size) + 1e-9 * self.problem.response_norm
            )
            for trial in islice(self.propose_aliases(point, oscillation), _MAX_ALIAS_TRIALS):
                if descend(self.problem, trial, linear, self.bounds, 0, 1e-3).remainder <= limit:
                    found = descend(self.problem, trial, linear, self.bounds, 50, 1e-9)
                    point, remainder = found.point, found.remainder
                    break
        return point


def choose_lowest_alias(
    problem: CurveProblem, point: Floats, remainder: float, start: Floats, bounds: Bounds
) -> Floats:
    """Return the alias of `point` whose frequencies are nearest to `start`, or else lowest."""
    return _Chooser(problem, start, bounds).remove_aliases(point, remainder)


def choose_equivalent(
    problem: CurveProblem, point: Floats, remainder: float, start: Floats, bounds: Bounds
) -> Floats:
    """Return the equivalent of `point` that is nearest to `start`, and otherwise conventional."""
    return _Chooser(problem, start, bounds).apply_conventions(point, remainder)
