"""The roles that an equation's tree gives its parameters: shift, frequency, phase, amplitude."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import combinations
from typing import Any

import numpy as np

from betahat.core.arrays import Floats
from betahat.formula.calculus import derivative, instance, inverse, total
from betahat.formula.program import Program, is_affine
from betahat.formula.tree import Call, Name, Node, Operation, Sum, is_call
from betahat.results.curve import Equations

TARGET = Name("#target")
_UPPER_NAME = re.compile(r"top|max|upper|^hi(gh)?$", re.IGNORECASE)
_LOWER_NAME = re.compile(r"bot|min|lower|^low?$", re.IGNORECASE)


@dataclass(frozen=True)
class Shift:
    """A sum in which one parameter is added to something that varies by row, as in `x - m`."""

    parameter: int
    node: Node
    # The parameter's value at which `node` equals `TARGET`.
    solution: Node


@dataclass(frozen=True)
class Oscillation:
    """A periodic function whose frequency along one input depends on a parameter."""

    # In radians, and its derivative in the input.
    angle: Node
    slope: Node
    input_index: int
    frequency: int


class Structure:
    """The right sides, with input i written as the name `#i`. A Python function has none."""

    def __init__(self, equations: Equations) -> None:
        self.parameters = list(equations.parameters)
        self.inputs = [f"#{i}" for i in range(len(equations.inputs))]
        names = dict(zip(equations.inputs, map(Name, self.inputs), strict=True))
        self.rights = [right.substituted(lambda n: names.get(n.text)) for right in equations.rights]
        self.nodes = list({n.text: n for right in self.rights for n in right.walk()}.values())
        self.linear = equations.linear(range(len(self.parameters)))
        self.nonlinear = [i for i in range(len(self.parameters)) if i not in self.linear]
        self._programs: dict[str, Program] = {}

    def evaluate(self, node: Node, inputs: Sequence[Any], points: Floats, target: Any = 0.0) -> Any:
        """`points` is one point, or has a row for each."""
        if node.text not in self._programs:
            leaves = [Name(name).text for name in (*self.inputs, *self.parameters, TARGET.name)]
            self._programs[node.text] = Program([node], leaves)
        return self._programs[node.text](*inputs, *points.T, target)[0]

    def has_inputs(self, node: Node) -> bool:
        return any(name in self.inputs for name in node.names)

    def list_nonlinear(self, node: Node) -> list[int]:
        return [i for i in self.nonlinear if self.parameters[i] in node.names]

    @cached_property
    def shifts(self) -> list[Shift]:
        """One for each parameter, inner sums first."""
        found: dict[int, Shift] = {}
        for node in reversed(self.nodes):
            if not (isinstance(node, Sum) and self.has_inputs(node)):
                continue
            terms = list(zip(node.signs, node.operands, strict=True))
            for i, (sign, operand) in enumerate(terms):
                rest, indices = total(terms[:i] + terms[i + 1 :]), self.list_nonlinear(operand)
                if len(operand.names) != 1 or not indices or operand.names[0] in rest.names:
                    continue
                if solution := inverse(operand, total([(sign, TARGET), (-sign, rest)])):
                    found.setdefault(indices[0], Shift(indices[0], node, solution))
        return list(found.values())

    @cached_property
    def angles(self) -> list[Node]:
        """The arguments of the periodic functions that have parameters, in radians."""
        angles = [node.children[0] for node in self.nodes if is_call(node, "sin", "cos", "tan")]
        angles += [
            instance(f"{2 * np.pi!r}*u/v", *node.operands)
            for node in self.nodes
            if isinstance(node, Operation) and node.symbol == "%"
        ]
        return list({angle.text: angle for angle in angles if self.list_nonlinear(angle)}.values())

    @cached_property
    def oscillations(self) -> list[Oscillation]:
        """One for each frequency parameter."""
        found: dict[int, Oscillation] = {}
        for angle in self.angles:
            for input_index, name in enumerate(self.inputs):
                slope = derivative(angle, name)
                if indices := self.list_nonlinear(slope):
                    found.setdefault(indices[0], Oscillation(angle, slope, input_index, indices[0]))
        return list(found.values())

    @cached_property
    def phases(self) -> dict[int, tuple[Node, Node]]:
        """For each parameter that only moves an angle: the angle, and its derivative in it."""
        found: dict[int, tuple[Node, Node]] = {}
        for angle in self.angles:
            for index in self.list_nonlinear(angle):
                rate = derivative(angle, name := self.parameters[index])
                if is_affine(angle, {name}) and not self.has_inputs(rate):
                    found.setdefault(index, (angle, rate))
                    break
        return found

    @cached_property
    def ordered_pairs(self) -> list[tuple[int, int]]:
        """Parameters of which the first should be the greater: by their names, as `top` and
        `bottom`, or else because their difference is taken."""
        upper, lower = (
            [i for i, name in enumerate(self.parameters) if pattern.search(name)]
            for pattern in (_UPPER_NAME, _LOWER_NAME)
        )
        pairs = list(zip(upper, lower, strict=False))
        for node in self.nodes:
            if isinstance(node, Sum) and node.signs == (1, -1):
                if all(isinstance(n, Name) and n.name in self.parameters for n in node.operands):
                    first, second = (self.parameters.index(n.names[0]) for n in node.operands)
                    pairs += [(first, second)] * ((second, first) not in pairs)
        return pairs

    @cached_property
    def amplitudes(self) -> list[int]:
        """The linear parameters that multiply something with a nonlinear one."""
        paired = {index for pair in self.ordered_pairs for index in pair}
        return [
            i
            for i in self.linear.tolist()
            if i not in paired
            and any(self.list_nonlinear(derivative(r, self.parameters[i])) for r in self.rights)
        ]

    @cached_property
    def normalizers(self) -> list[int]:
        """The nonlinear parameters that multiply or divide a whole term, as a peak's width does."""

        def walk_factors(node: Node, is_factor: bool) -> Iterator[Node]:
            if isinstance(node, Operation) and node.symbol in ("*", "/", "-"):
                for child in node.operands:
                    yield from walk_factors(child, True)
            elif isinstance(node, Sum) and not is_factor:
                for child in node.operands:
                    yield from walk_factors(child, False)
            elif isinstance(node, Name) and is_factor:
                yield node

        factors = (node for right in self.rights for node in walk_factors(right, False))
        return sorted({index for node in factors for index in self.list_nonlinear(node)})

    @cached_property
    def sign_groups(self) -> list[list[int]]:
        """Sets of parameters whose signs may change together and leave the curve as it is."""
        pools = [self.list_nonlinear(node) for node in self.nodes if isinstance(node, Call)]
        pools = [pool for pool in (*pools, self.nonlinear) if len(pool) <= 6]
        groups: set[tuple[int, ...]] = {(index,) for index in self.nonlinear}
        groups |= {group for pool in pools for size in (2, 3) for group in combinations(pool, size)}
        return [list(group) for group in sorted(groups, key=lambda group: (len(group), group))]

    @cached_property
    def swaps(self) -> list[tuple[list[int], list[int]]]:
        """Pairs of lists of nonlinear parameters that play the same parts in two terms of a sum."""
        found = []
        for node in self.nodes:
            if isinstance(node, Sum):
                found += self._pair_terms(node.operands)
        if not self.rights and len(self.nonlinear) <= 6:
            groups = (group for group in self.sign_groups if len(group) < 3)
            found = [
                (a, b) for a, b in combinations(groups, 2) if len(a) == len(b) and a[-1] < b[0]
            ]
        return found

    def _pair_terms(self, operands: Sequence[Node]) -> list[tuple[list[int], list[int]]]:
        clusters: list[list[Node]] = []
        for operand in operands:
            own = set(self.list_nonlinear(operand))
            linked = next((c for c in clusters if own & set(self.list_nonlinear(c[0]))), None)
            clusters.append([operand]) if linked is None else linked.append(operand)
        shapes: dict[str, list[list[int]]] = {}
        for cluster in clusters:
            # Only the functions count, since linear parameters are solved for after a swap.
            parts = [n for part in cluster for n in part.walk() if isinstance(n, Call)] or cluster
            ordered = dict.fromkeys(name for part in (*parts, *cluster) for name in part.names)
            names = [name for name in ordered if self.list_nonlinear(Name(name))]
            blanks = {name: Name("#") for name in self.parameters}
            shape = " ".join(p.substituted(lambda n: blanks.get(n.label)).text for p in parts)
            if names:
                indices = [self.parameters.index(name) for name in names]
                shapes.setdefault(f"{len(names)} {shape}", []).append(indices)
        return [pair for twins in shapes.values() for pair in combinations(twins, 2)]


@lru_cache(maxsize=32)
def get_structure(equations: Equations) -> Structure:
    return Structure(equations)
