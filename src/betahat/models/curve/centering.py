"""A change of parameters for inputs that are far from zero, such as years or timestamps.

In `a + b*t` the two parameters are then nearly collinear, and damped steps crawl. So the value of
the sum at a central row takes the place of `a`.
"""

from dataclasses import dataclass, replace

import numpy as np

from betahat.core.arrays import Floats
from betahat.formula.program import is_affine
from betahat.formula.tree import Name, Node, Number
from betahat.models.curve.problem import CurveProblem, split
from betahat.models.curve.structure import TARGET, Shift, Structure, get_structure
from betahat.numerics.marquardt import Bounds
from betahat.results.curve import Equations


@dataclass(frozen=True)
class Centering:
    structure: Structure
    shifts: list[Shift]
    center: list[np.float64]

    @classmethod
    def choose(cls, problem: CurveProblem, start: Floats, bounds: Bounds) -> Centering:
        """Return the change for `problem`, which is in memory. Usually it has no shifts."""
        structure = get_structure(problem.equations)
        shifted = {shift.parameter for shift in structure.shifts}
        shifts = []
        for shift in structure.shifts:
            index = shift.parameter
            others = [i for i in structure.list_nonlinear(shift.node) if i != index]
            if (
                others
                and shifted.isdisjoint(others)
                and is_affine(shift.node, {structure.parameters[index]})
                and np.isinf([bounds.lower[index], bounds.upper[index]]).all()
                and (np.isnan(start[index]) or not np.isnan(start[others]).any())
            ):
                shifts.append(shift)
        if not shifts:
            return cls(structure, [], [])
        inputs = split(problem.block(), problem.count)[0]
        center = [np.median(column) for column in inputs]
        far = {
            name
            for name, column, middle in zip(structure.inputs, inputs, center, strict=True)
            if abs(middle) > 3 * np.ptp(column)
        }
        shifts = [shift for shift in shifts if not far.isdisjoint(shift.node.names)]
        return cls(structure, shifts, center)

    def transform_problem(self, problem: CurveProblem) -> CurveProblem:
        if not self.shifts:
            return problem
        structure = self.structure
        numbers = {
            name: Number(float(x)) for name, x in zip(structure.inputs, self.center, strict=True)
        }
        solutions: dict[str, Node] = {}
        for shift in self.shifts:
            name = structure.parameters[shift.parameter]
            leaves: dict[str, Node] = {**numbers, TARGET.name: Name(name)}
            solutions[name] = shift.solution.substituted(lambda n: leaves.get(n.label))
        rights = [right.substituted(lambda n: solutions.get(n.label)) for right in structure.rights]
        inputs = [Name(name).text for name in structure.inputs]
        return replace(problem, equations=Equations(rights, structure.parameters, inputs))

    def center_point(self, point: Floats) -> Floats:
        result = point.copy() if self.shifts else point
        for shift in self.shifts:
            result[shift.parameter] = self.structure.evaluate(shift.node, self.center, point)
        return result

    def restore_point(self, point: Floats) -> Floats:
        result = point.copy() if self.shifts else point
        for shift in self.shifts:
            target = point[shift.parameter]
            result[shift.parameter] = self.structure.evaluate(
                shift.solution, self.center, point, target
            )
        return result
