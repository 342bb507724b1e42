"""Random starting values that follow the units and offsets of the data."""

from collections.abc import Sequence

import numpy as np

from betahat.core.arrays import Floats
from betahat.formula.tree import Name, Operation
from betahat.models.curve.frequencies import find_peak_frequencies, find_spacing, solve_frequency
from betahat.models.curve.magnitudes import solve_magnitudes
from betahat.models.curve.problem import CurveProblem, split
from betahat.models.curve.structure import Oscillation, get_structure
from betahat.numerics.marquardt import Bounds

# The share of the draws that ignore the equation's form, in case its analysis misleads.
_BLIND_SHARE = 0.25


def _measure_sizes(column: Floats) -> Floats:
    """Return the sizes that a parameter may have to match."""
    sizes = np.array(
        [np.abs(column).max(), np.ptp(column), np.ptp(column) / 8, np.median(np.abs(column))]
    )
    return np.where(sizes > 0, sizes, sizes.max() or 1)


class StartSampler:
    """Draws points within `bounds`. Parameters that are not NaN in `given` keep that value."""

    def __init__(
        self, problem: CurveProblem, density: float, given: Floats, bounds: Bounds, seed: int
    ) -> None:
        """`problem` is in memory, and a sample of `density` times as many rows."""
        self.problem, self.density, self.given, self.bounds = problem, density, given, bounds
        self.structure, self.random = get_structure(problem.equations), np.random.default_rng(seed)
        self.inputs, self.responses, _ = split(problem.block(), problem.count)
        self.sizes = np.array([_measure_sizes(c) for c in (*self.inputs, *self.responses)])

    def draw_points(self, count: int, best: Floats | None) -> Floats:
        """`best` is the best point so far, whose residuals suggest more frequencies."""
        if self.structure.oscillations:
            # A blind frequency or phase can be so large that the angle is all rounding error.
            return self._constrain(self._draw_by_structure(count, best))
        points = self._draw_blindly(count)
        if self.structure.rights:
            informed = self.random.random(count) > _BLIND_SHARE
            points[informed] = self._draw_by_structure(int(informed.sum()), best)
        return self._constrain(points)

    def _draw_factors(self, count: int) -> Floats:
        random, shape = self.random, (count, len(self.given))
        logs = random.normal(size=shape) * random.choice([0.7, 0.7, 2.5], shape)
        return np.exp(logs) * random.choice([1, 1, 1, -1], shape)

    def _draw_blindly(self, count: int) -> Floats:
        """Values near 1, a power of some column's size, or one of its values."""
        random, shape = self.random, (count, len(self.given))
        columns = [*self.inputs, *self.responses]
        if len(self.structure.linear) and self.inputs:
            columns = self.inputs
        powers = random.choice([0, 0, 0, 1, 1, 1, -1, -1, -1, 2, -2, -3], shape)
        values = random.choice(self.sizes[: len(columns)].ravel(), shape) ** powers
        values *= self._draw_factors(count)
        return np.where(
            random.random(shape) < 0.2, random.choice(np.concatenate(columns), shape), values
        )

    def _constrain(self, values: Floats) -> Floats:
        lower, upper = self.bounds
        inside = np.where(
            np.isfinite(lower - upper),
            lower + (upper - lower) * self.random.random(values.shape),
            np.where(np.isfinite(lower), lower + np.abs(values), upper - np.abs(values)),
        )
        values = np.where((values < lower) | (values > upper), inside, values)
        return np.where(np.isnan(self.given), values, self.given)

    def _draw_magnitudes(self, count: int) -> Floats:
        structure, random = self.structure, self.random
        # In k*x**b, the size of k depends on the value of b.
        powers = [
            structure.parameters.index(node.operands[1].names[0])
            for node in structure.nodes
            if isinstance(node, Operation)
            and node.symbol == "**"
            and isinstance(node.operands[1], Name)
            and structure.list_nonlinear(node.operands[1])
        ]
        exponents = random.choice([1.0, 1.0, 0.5, 2.0, 3.0, -1.0] if powers else [1.0], count)
        logs = np.vstack([np.log(self.sizes), np.ones(4)]).T[random.integers(4, size=count)]
        points = self._draw_factors(count)
        for exponent in np.unique(exponents).tolist():
            own = exponents == exponent
            points[own] *= np.exp(logs[own] @ solve_magnitudes(structure, exponent).T)
        points[:, powers] = exponents[:, None]
        return points

    def _draw_frequencies(
        self, oscillation: Oscillation, row: Sequence[Floats], points: Floats, best: Floats | None
    ) -> Floats:
        random, count, x = self.random, len(points), self.inputs[oscillation.input_index]
        series = list(self.responses)
        if best is not None:
            fitted = self.problem.equations(self.inputs, best)
            series += [
                np.nan_to_num(y - own) for y, (own,) in zip(self.responses, fitted, strict=True)
            ]
        peaks = [find_peak_frequencies(x, y, self.density) for y in series]
        weights = np.concatenate([1 / np.arange(1, len(own) + 1) for own in peaks])
        slopes = random.choice(np.concatenate(peaks), count, p=weights / weights.sum())
        # The peak may be a harmonic, as it is for the square of a sine.
        slopes *= random.choice([1, 1, 1, 1, 1 / 2, 1 / 2, 1 / 3], count)
        slopes += random.normal(size=count) * 0.5 / (np.ptp(x) or 1)
        current = self.structure.evaluate(oscillation.slope, row, points)
        values = solve_frequency(
            self.structure, oscillation, row, points, slopes * np.sign(current)
        )
        # Where the bounds exclude a peak, they may hold one of its aliases.
        period, slopes = (
            2 * np.pi / find_spacing(x, self.density)[0],
            slopes * random.choice([1, -1], count),
        )
        aliases = slopes + period * np.rint((current - slopes) / period)
        lower, upper = (end[oscillation.frequency] for end in self.bounds)
        return np.where(
            (values < lower) | (values > upper),
            solve_frequency(self.structure, oscillation, row, points, aliases),
            values,
        )

    def _draw_by_structure(self, count: int, best: Floats | None) -> Floats:
        structure, random = self.structure, self.random
        points = self._constrain(self._draw_magnitudes(count))
        indices = random.integers(len(self.responses[0]), size=count)
        row = [column[indices] for column in self.inputs]

        def assign(parameter: int, values: Floats, share: float) -> None:
            if np.isnan(self.given[parameter]):
                chosen = np.isfinite(values) & (random.random(count) < share)
                points[:, parameter] = np.where(chosen, values, points[:, parameter])

        for oscillation in structure.oscillations:
            assign(
                oscillation.frequency, self._draw_frequencies(oscillation, row, points, best), 0.85
            )
        for shift in structure.shifts:
            # The sum is zero between two rows, or a little beyond them.
            first, second = (
                [column[own] for column in self.inputs]
                for own in random.integers(len(self.responses[0]), size=(2, count))
            )
            change = structure.evaluate(shift.node, first, points) - structure.evaluate(
                shift.node, second, points
            )
            targets = change * random.normal(size=count) * random.choice([0.05, 0.05, 1.5], count)
            assign(shift.parameter, structure.evaluate(shift.solution, first, points, targets), 0.6)
        return points
