"""Predicting with model trees, and printing them as trees and as rules."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from betahat.core.arrays import Floats
from betahat.core.errors import BetahatError, counted
from betahat.design.design import Design
from betahat.design.ordering import cumulative
from betahat.design.variables import Variable
from betahat.formula.tree import Name, is_call, quoted
from betahat.numerics.block import Block
from betahat.numerics.trees import Tree
from betahat.results import summary
from betahat.results.classes import class_names
from betahat.results.estimates import Estimates
from betahat.results.predictor import Predictor, Request, Scores
from betahat.results.printing import Printable, Printout, number, printable
from betahat.results.single import SingleFit

_MOST_LEAVES = 12
_MOST_LINES = 40
_DEEPEST_INDENT = 20


def _factors(design: Design) -> list[Variable]:
    return [factors[0] for factors in design.coding.groupings]


def _label(factor: Variable) -> str:
    return (
        factor.node.children[0].label if is_call(factor.node, "C", "factor") else factor.node.label
    )


@dataclass(frozen=True, eq=False)
class Coding:
    """A tree's columns: the numbers, then some cumulative indicators of each factor's levels."""

    # For each factor, each level's place by mean response; and the places that start an indicator.
    places: list[Any]
    starts: list[Any]

    def columns(self, block: Block, design: Design) -> Floats:
        parts = [
            cumulative(places[codes], starts)
            for places, starts, codes in zip(self.places, self.starts, block.codes, strict=True)
        ]
        numbers = block.values()[1 : design.coding.width]
        return np.vstack([numbers, *parts]) if parts else numbers

    def levels(self, design: Design) -> Iterator[tuple[str, list[str], Any]]:
        """Each factor's label, its levels in order, and its starts."""
        for factor, places, starts in zip(_factors(design), self.places, self.starts, strict=True):
            assert factor.levels is not None
            yield _label(factor), [factor.levels.names[i] for i in np.argsort(places)], starts

    def names(self, design: Design) -> list[str]:
        numbers = [name for term in design.coding.terms if term.numbers for name in term.names()]
        return numbers + [
            f"{g}[>={names[i]}]" for g, names, starts in self.levels(design) for i in starts
        ]

    def sides(self, design: Design) -> dict[int, tuple[str, list[str], int]]:
        """For each indicator's column: its factor, the levels in order, and its start."""
        own = [(g, names, int(i)) for g, names, starts in self.levels(design) for i in starts]
        return dict(enumerate(own, design.coding.width - 1))


@dataclass(frozen=True, eq=False)
class Trees(Predictor):
    """One tree for a number."""

    kind = "tree"

    # The fields of a `Tree`, and of its `Coding`.
    trees: list[dict[str, Any]]
    codings: list[dict[str, Any]]

    @cached_property
    def parts(self) -> list[tuple[Tree, Coding]]:
        return [(Tree(**t), Coding(**c)) for t, c in zip(self.trees, self.codings, strict=True)]

    def verify(self) -> None:
        for tree, coding in self.parts:
            splits, leaves = np.flatnonzero(tree.features >= 0), tree.seconds[tree.features < 0]
            children = np.sort(np.append(splits + 1, tree.seconds[splits]))
            if (
                (tree.seconds[splits] <= splits).any()
                or not np.array_equal(children, np.arange(1, len(tree.features)))
                or not np.array_equal(leaves, np.arange(len(tree.models)))
                or not len(leaves) == len(tree.limits) == len(tree.sizes)
                or any(not np.array_equal(np.sort(p), np.arange(len(p))) for p in coding.places)
                or len(tree.cuts) != len(tree.features)
                or tree.features.max() >= tree.models.shape[1] - 1
            ):
                raise ValueError("not a tree")

    def detail_names(self, design: Design) -> list[str]:
        return ["leaf"]

    def score(self, block: Block, design: Design, estimates: Estimates, request: Request) -> Scores:
        if request.interval == "prediction":
            raise BetahatError("A tree has no intervals. cross_validate gives its typical error.")
        ((tree, coding),) = self.parts
        values, leaves = tree.predict(x := coding.columns(block, design))
        return Scores(values[None] + 0 * x.sum(axis=0), details={"leaf": leaves + 1})


@dataclass(frozen=True, eq=False)
class ClassTrees(Trees):
    """A tree for each class's indicator. The largest output wins."""

    kind = "class_trees"
    classifies = True
    has_noise = False

    def detail_names(self, design: Design) -> list[str]:
        return [f"score_{name}" for name in class_names(design)]

    def score(self, block: Block, design: Design, estimates: Estimates, request: Request) -> Scores:
        one = (Trees([t], [c]) for t, c in zip(self.trees, self.codings, strict=True))
        outputs = np.vstack(
            [own.score(block, design, estimates, request).prediction for own in one]
        )
        details = dict(zip(self.detail_names(design), outputs, strict=True))
        return Scores(outputs.argmax(axis=0) + 0 * outputs[:1], details=details)

    def deviances(self, block: Block, scores: Scores) -> Floats:
        return (block.responses(1)[0] != scores.prediction) * 1.0

    def residuals(self, block: Block, design: Design, scores: Scores, kind: str) -> Floats:
        raise BetahatError("A classifier has no residuals. Use augment for each row's scores.")


class Wording:
    """A tree's tests and equations. Numbers have the digits that it takes to predict with them."""

    def __init__(self, tree: Tree, coding: Coding, design: Design) -> None:
        self.tree, self.names, self.sides = tree, coding.names(design), coding.sides(design)
        self.orders = [(g, names) for g, names, _ in coding.levels(design)]
        self.response, self.columns = design.responses[0].node.label, design.kinds

    def condition(self, feature: int, low: float, high: float) -> str:
        """That a number is above `low`, and at most `high`."""
        name = self.names[feature]
        name = Name(name).text if name in self.columns else name
        ends = [
            f"{name} {sign} {cut:.15g}"
            for sign, cut in ((">", low), ("<=", high))
            if np.isfinite(cut)
        ]
        return " & ".join(ends)

    def among(self, factor: str, levels: list[str]) -> str:
        name = Name(factor).text if factor in self.columns else factor
        listed = ", ".join(
            level if self.columns.get(factor) == "number" else quoted(level, "'")
            for level in levels
        )
        return f"{name} == {listed}" if len(levels) == 1 else f"{name} in ({listed})"

    def test(self, node: int, first: bool = True) -> str:
        feature, cut = int(self.tree.features[node]), float(self.tree.cuts[node])
        if feature not in self.sides:
            return self.condition(feature, *((-np.inf, cut) if first else (cut, np.inf)))
        factor, levels, start = self.sides[feature]
        return self.among(factor, levels[:start] if first else levels[start:])

    def equation(self, leaf: int) -> str:
        (intercept, *slopes), (low, high) = self.tree.models[leaf].tolist(), self.tree.limits[leaf]
        pairs = zip(slopes, self.names, strict=True)
        text = f"{self.response} = {intercept:.7g}"
        text += "".join(f" {'+-'[b < 0]} {abs(b):.7g}*{name}" for b, name in pairs if b)
        return text + f", kept from {low:.7g} to {high:.7g}" * bool(np.isfinite(low))

    def outline(self) -> Iterator[str]:
        tree, waiting = self.tree, [(0, 0, "")]
        while waiting:
            node, depth, test = waiting.pop()
            indent = "|  " * min(depth - 1, _DEEPEST_INDENT) + f"({depth}) " * (
                depth > _DEEPEST_INDENT
            )
            if tree.features[node] < 0:
                leaf = int(tree.seconds[node])
                yield (
                    f"{indent}{test}{': ' * bool(test)}leaf {leaf + 1} "
                    f"({counted(int(tree.sizes[leaf]), 'row')})"
                )
                continue
            yield from [indent + test] * bool(test)
            waiting += [
                (int(tree.seconds[node]), depth + 1, self.test(node, False)),
                (node + 1, depth + 1, self.test(node)),
            ]

    def conditions(self) -> Iterator[str]:
        """For each leaf in turn, with only the tightest tests of each column."""
        tree, waiting = self.tree, [(0, dict[Any, tuple[float, float]]())]
        while waiting:
            node, bounds = waiting.pop()
            if (feature := int(tree.features[node])) < 0:
                orders = dict(self.orders)
                yield (
                    " & ".join(
                        self.among(
                            key, orders[key][int(max(low, 0)) : int(min(high, len(orders[key])))]
                        )
                        if isinstance(key, str)
                        else self.condition(key, low, high)
                        for key, (low, high) in bounds.items()
                    )
                    or "True"
                )
                continue
            key, _, cut = self.sides.get(feature, (feature, None, float(tree.cuts[node])))
            low, high = bounds.get(key, (-np.inf, np.inf))
            waiting += [
                (int(tree.seconds[node]), bounds | {key: (cut, high)}),
                (node + 1, bounds | {key: (low, cut)}),
            ]


@dataclass(frozen=True, repr=False)
class Rules(Printable):
    """For each leaf, its condition, which `where=` would take, and its equation."""

    title: str
    conditions: list[str]
    equations: list[str]

    def printout(self) -> Printout:
        pairs = enumerate(zip(self.conditions, self.equations, strict=True), 1)
        return Printout(
            self.title,
            blocks=[[f"Rule {i}: if {test}", f"  then {own}"] for i, (test, own) in pairs],
        )


@dataclass(frozen=True, eq=False, repr=False)
class TreeFit(SingleFit):
    """What `model_tree` returns. `terms` has each leaf's coefficients."""

    predictor: Trees

    @cached_property
    def wording(self) -> Wording:
        return Wording(*self.predictor.parts[0], self.design)

    @property
    def tree(self) -> str:
        """The whole tree as text."""
        return "\n".join(map(printable, self.wording.outline()))

    @property
    def rules(self) -> Rules:
        """The whole tree as one rule for each leaf."""
        wording = self.wording
        equations = [wording.equation(leaf) for leaf in range(len(wording.tree.models))]
        return Rules(f"{self.title}: {self.recipe.text}", list(wording.conditions()), equations)

    def printout(self) -> Printout:
        wording, count = self.wording, len(self.wording.tree.models)
        outline = [line for line, _ in zip(wording.outline(), range(_MOST_LINES + 1), strict=False)]
        outline[_MOST_LINES:] = ["... the rest is in .tree"] * (len(outline) > _MOST_LINES)
        equations = [
            f"leaf {i + 1}: {wording.equation(i)}" for i in range(min(count, _MOST_LEAVES))
        ]
        equations += [f"... {count - _MOST_LEAVES:,} more in .rules and .terms"] * (
            count > _MOST_LEAVES
        )
        orders = [
            f"{g}[>=v] is 1 for v and the levels after it: "
            f"{', '.join(names[:40])}{', ...' * (len(names) > 40)}"
            for g, names in wording.orders
        ]
        smoothing = "on, and is in the equations" if self.recipe["smooth"] else "off"
        facts = [
            f"{summary.sample_line(self.stats)}; {number(count)} "
            f"{'leaves' if count > 1 else 'leaf'}; smoothing is {smoothing}"
        ]
        blocks = [outline, equations, *[orders] * bool(orders)]
        return Printout(
            f"{self.title}: {self.recipe.text}",
            facts,
            [],
            summary.figure_lines(self.stats),
            self.notes,
            blocks=blocks,
        )
