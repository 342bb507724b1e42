"""The algebra of terms, after Wilkinson and Rogers (1973) and Chambers and Hastie (1992)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from betahat.core import limits
from betahat.core.errors import BetahatError
from betahat.core.notes import Note
from betahat.formula.tree import Dot, Items, Name, Node, Number, Operation, Sum, is_call

Term = tuple[Node, ...]
_Terms = dict[frozenset[str], Term]


@dataclass(frozen=True)
class RightSide:
    # Main effects first, then pairs and so on, each in the order written.
    terms: tuple[Term, ...]
    intercept: bool
    offsets: tuple[Node, ...]
    notes: tuple[Note, ...]


def term_label(term: Term) -> str:
    return ":".join(variable.label for variable in term)


def _require_few(count: int) -> None:
    if count > limits.FORMULA_TERMS:
        raise BetahatError(
            f"The formula expands to more than {limits.FORMULA_TERMS:,} terms. Ask for fewer "
            "interactions, or pass many columns as one matrix."
        )


def _collected(terms: Iterable[Term]) -> _Terms:
    result: _Terms = {}
    for term in terms:
        variables = {variable.text: variable for variable in term}
        result.setdefault(frozenset(variables), tuple(variables.values()))
        _require_few(len(result))
    return result


def _crossed(left: _Terms, right: _Terms) -> _Terms:
    _require_few(len(left) * len(right) // 10)
    return _collected(a + b for a in left.values() for b in right.values())


def _union(*parts: _Terms) -> _Terms:
    return _collected(term for part in parts for term in part.values())


@dataclass
class _Expansion:
    others: Sequence[str]
    intercept: bool = True
    offsets: list[Node] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)

    def added(self, node: Node, sign: int, terms: _Terms) -> None:
        """Add or remove a node at the top, where numbers and offsets have a meaning."""
        if isinstance(node, Sum) and (sign > 0 and not terms):
            for own, operand in zip(node.signs, node.operands, strict=True):
                self.added(operand, own, terms)
        elif isinstance(node, Operation) and node.symbol == "-":
            self.added(node.operands[0], -sign, terms)
        elif isinstance(node, Number) and node.value in (0, 1):
            self.intercept = (node.value == 1) == (sign > 0)
        elif is_call(node, "offset"):
            if sign < 0 or len(node.children) != 1:
                raise BetahatError(f"{node.text} must be added, with one argument: + offset(-x).")
            self.offsets.append(node.children[0])
        elif sign > 0:
            for key, term in self.expanded(node).items():
                terms.setdefault(key, term)
            _require_few(len(terms))
        else:
            for key in self.expanded(node):
                terms.pop(key, None)

    def expanded(self, node: Node) -> _Terms:
        if isinstance(node, Sum):
            terms: _Terms = {}
            self.added(node, 1, terms)
            return terms
        if isinstance(node, Dot):
            return _collected((Name(name),) for name in self.others)
        if isinstance(node, Operation) and node.symbol in (":", "*", "/", "**"):
            return self._combined(node)
        if is_call(node, "offset"):
            raise BetahatError(f"{node.text} cannot be part of an interaction.")
        if isinstance(node, Operation) and node.symbol == "|":
            raise BetahatError(
                "'|' has no meaning between terms. Add a factor as + C(g), of any size."
            )
        if not node.names or isinstance(node, Items) or node.text.startswith("-"):
            raise BetahatError(
                f"{node.text} is not a term. Arithmetic goes inside I(), as in I(2*x), and a "
                "column name that is not a plain word goes in backticks."
            )
        return {frozenset([node.text]): (node,)}

    def _combined(self, node: Operation) -> _Terms:
        left = self.expanded(node.operands[0])
        if node.symbol == "**":
            return self._raised(node, left)
        right = self.expanded(node.operands[1])
        if node.symbol == ":":
            return _crossed(left, right)
        if node.symbol == "*":
            return _union(left, right, _crossed(left, right))
        everything = _collected([tuple(variable for term in left.values() for variable in term)])
        return _union(left, _crossed(everything, right))

    def _raised(self, node: Operation, base: _Terms) -> _Terms:
        order = node.operands[1]
        if not (isinstance(order, Number) and order.value >= 1 and order.value.is_integer()):
            raise BetahatError(
                f"In {node.text}, the order must be a whole number. For a power: I({node.text})."
            )
        if len(base) == 1 and order.value > 1:
            power = node.text.replace(" ** ", "**")
            message = (
                f"{power} adds no term: outside I(), ** crosses terms. For the power, write "
                f"I({power})."
            )
            self.notes.append(Note("formula", message, warning=True))
        result = base
        for _ in range(min(int(order.value), len(base)) - 1):
            result = _union(result, _crossed(result, base))
        return result


def expand(right: Node, others: Sequence[str]) -> RightSide:
    """The terms of a formula's right side, where `.` stands for the `others`."""
    expansion, terms = _Expansion(others), _Terms()
    expansion.added(right, 1, terms)
    ordered = tuple(sorted(terms.values(), key=len))
    return RightSide(ordered, expansion.intercept, tuple(expansion.offsets), tuple(expansion.notes))


def split_responses(left: Node | None) -> tuple[Node, ...]:
    """`y + z` and `cbind(y, z)` are several responses; other arithmetic is one."""
    if left is None:
        return ()
    several = isinstance(left, Sum) and min(left.signs) > 0 and all(o.names for o in left.operands)
    return left.children if several or is_call(left, "cbind") else (left,)


def contrasted(terms: Sequence[Term], factors: set[str], intercept: bool) -> list[frozenset[str]]:
    """For each term, the factors coded by contrasts: those whose margin is already spanned."""
    spanned: dict[frozenset[str], list[frozenset[str]]] = {frozenset(): [frozenset()] * intercept}
    result = []
    for term in terms:
        variables = frozenset(variable.text for variable in term)
        own = variables & factors
        earlier = spanned.setdefault(variables - own, [])
        result.append(frozenset(f for f in own if any(own - {f} <= other for other in earlier)))
        earlier.append(own)
    return result
