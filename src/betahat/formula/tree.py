"""The expression tree behind formulas, conditions, hypotheses and equations."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

IDENTIFIER = r"\.?[^\W\d][\w.]*"
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=", "in", "not in")
# The call that stands for `features=`. It has no name that a formula would use.
FEATURES = "_features"
_BINDING = {"|": 1, "&": 2, "!": 3, "*": 6, "/": 6, "%": 6, ":": 7, "-": 8, "**": 9}
_BINDING |= dict.fromkeys(COMPARISONS, 4)
_SUM, _ATOM = 5, 10


class Node:
    """A node is identified by its `text`, which parses back to the same tree."""

    @property
    def children(self) -> tuple[Node, ...]:
        return ()

    @property
    def binding(self) -> int:
        return _ATOM

    def _render(self) -> str:
        raise NotImplementedError

    def rebuilt(self, children: tuple[Node, ...]) -> Node:
        return self

    @cached_property
    def text(self) -> str:
        return self._render()

    @property
    def label(self) -> str:
        """How tables name it."""
        return self.text

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(node.name for node in self.walk() if isinstance(node, Name)))

    def walk(self) -> Iterator[Node]:
        waiting: list[Node] = [self]
        while waiting:
            node = waiting.pop()
            yield node
            waiting.extend(reversed(node.children))

    def substituted(self, replacement: Callable[[Node], Node | None]) -> Node:
        """The tree with each outermost node that has a replacement swapped for it."""
        return replacement(self) or self.rebuilt(
            tuple(child.substituted(replacement) for child in self.children)
        )

    def within(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


def quoted(text: str, mark: str) -> str:
    return mark + text.replace("\\", "\\\\").replace(mark, "\\" + mark) + mark


@dataclass(frozen=True, eq=False)
class Number(Node):
    value: float
    spelling: str = ""

    @property
    def binding(self) -> int:
        return _ATOM if self.value >= 0 else _BINDING["-"]

    def _render(self) -> str:
        return self.spelling or repr(self.value).removesuffix(".0")


@dataclass(frozen=True, eq=False)
class Text(Node):
    value: str

    def _render(self) -> str:
        return quoted(self.value, "'")


@dataclass(frozen=True, eq=False)
class Name(Node):
    name: str

    @property
    def label(self) -> str:
        return self.name

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name,)

    def _render(self) -> str:
        plain = re.fullmatch(IDENTIFIER, self.name) and self.name != "not"
        return self.name if plain else quoted(self.name, "`")


class Dot(Node):
    """Every column that is not otherwise in use."""

    def _render(self) -> str:
        return "."


@dataclass(frozen=True, eq=False)
class _Branch(Node):
    operands: tuple[Node, ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return self.operands


@dataclass(frozen=True, eq=False)
class Items(_Branch):
    def rebuilt(self, children: tuple[Node, ...]) -> Node:
        return Items(children)

    def _render(self) -> str:
        return "[" + ", ".join(item.text for item in self.operands) + "]"


@dataclass(frozen=True, eq=False)
class Sum(_Branch):
    """Any number of operands, so that a long sum is not a deep tree. The first sign is +1."""

    signs: tuple[int, ...]

    @property
    def binding(self) -> int:
        return _SUM

    def rebuilt(self, children: tuple[Node, ...]) -> Node:
        return Sum(children, self.signs)

    def _render(self) -> str:
        pairs = zip(self.signs, self.operands, strict=True)
        return "".join(f" {'+' if sign > 0 else '-'} {o.within(_SUM + 1)}" for sign, o in pairs)[3:]


@dataclass(frozen=True, eq=False)
class Operation(_Branch):
    """A binary operator, or the prefix `-` or `!`."""

    symbol: str

    @property
    def binding(self) -> int:
        return _BINDING[self.symbol]

    def rebuilt(self, children: tuple[Node, ...]) -> Node:
        return Operation(children, self.symbol)

    def _render(self) -> str:
        if len(self.operands) == 1:
            return self.symbol + self.operands[0].within(self.binding)
        left, right = self.operands
        if self.symbol == "**":
            return f"{left.within(_ATOM)} ** {right.within(_BINDING['-'])}"
        space = "" if self.symbol == ":" else " "
        first = left.within(self.binding + (self.symbol in COMPARISONS))
        return space.join([first, self.symbol, right.within(self.binding + 1)])


@dataclass(frozen=True, eq=False)
class Call(_Branch):
    """The last operands are the options, one for each of `keywords`."""

    spelling: str
    keywords: tuple[str, ...] = ()

    @property
    def function(self) -> str:
        return self.spelling.removeprefix("np.").removeprefix("numpy.")

    @property
    def label(self) -> str:
        return "features" if self.spelling == FEATURES else self.text

    @property
    def arguments(self) -> tuple[Node, ...]:
        return self.operands[: len(self.operands) - len(self.keywords)]

    @property
    def options(self) -> dict[str, Node]:
        return dict(zip(self.keywords, self.operands[len(self.arguments) :], strict=True))

    def rebuilt(self, children: tuple[Node, ...]) -> Node:
        return Call(children, self.spelling, self.keywords)

    def _render(self) -> str:
        parts = [argument.text for argument in self.arguments]
        parts += [f"{keyword}={value.text}" for keyword, value in self.options.items()]
        return f"{self.spelling}({', '.join(parts)})"


def is_call(node: Node, *functions: str) -> bool:
    return isinstance(node, Call) and node.function in functions
