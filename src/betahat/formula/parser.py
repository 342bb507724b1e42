"""Text to trees. Nothing is ever evaluated as Python."""

import re
from functools import cache, lru_cache
from typing import Any, NamedTuple

from lark import Lark, Token, Transformer, UnexpectedInput, UnexpectedToken

from betahat.core import limits
from betahat.core.errors import BetahatError
from betahat.formula.tree import (
    IDENTIFIER,
    Call,
    Dot,
    Items,
    Name,
    Node,
    Number,
    Operation,
    Sum,
    Text,
)

_GRAMMAR = rf"""
start: [any] RELATION any -> relation
     | any -> lone
?any: all | any OR all -> binary
?all: negation | all AND negation -> binary
?negation: comparison | NOT negation -> prefix
?comparison: sum | sum (COMPARE | IN) sum -> binary
?sum: product (SIGN product)*
?product: crossing | product TIMES crossing -> binary
?crossing: signed | crossing COLON signed -> binary
?signed: power | SIGN signed -> prefix
?power: atom | atom POWER signed -> binary
?atom: NUMBER -> number
     | STRING -> text
     | NAME -> name
     | BACKTICKED -> backticked
     | "." -> dot
     | call
     | call ATTRIBUTE -> attribute
     | "(" any ")"
     | "(" (any ",")+ any? ")" -> items
     | "[" (any ("," any)* ","?)? "]" -> items
call: NAME "(" (argument ("," argument)* ","?)? ")"
?argument: any | NAME RELATION any -> option

RELATION: /~|=(?!=)/
OR: /\|\|?|or\b/
AND: /&&?|and\b/
NOT.2: /!(?!=)|not\b(?!\.)/
IN.3: /%in%|in\b|not\s+in\b/
COMPARE: /[=!<>]=|[<>]/
SIGN: /[-+]/
POWER.2: /\*\*|\^/
TIMES: /[*\/]|%%?/
COLON: ":"
NUMBER.2: /([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?/
NAME: /{IDENTIFIER}/
ATTRIBUTE: /\.[^\W\d]\w*/
STRING: /'(\\.|[^'\\])*'|"(\\.|[^"\\])*"/s
BACKTICKED: /`(\\.|[^`\\])*`/s
%ignore /\s+/
"""
_SPELLINGS = {
    "^": "**",
    "||": "|",
    "or": "|",
    "&&": "&",
    "and": "&",
    "not": "!",
    "%%": "%",
    "%in%": "in",
}


class Relation(NamedTuple):
    """`left ~ right` or `left = right`. A lone expression has no symbol."""

    left: Node | None
    symbol: str | None
    right: Node


def _unquoted(token: str) -> str:
    return re.sub(r"\\([\\'\"`])", r"\1", token[1:-1])


def _symbol(token: str) -> str:
    return _SPELLINGS.get(token, " ".join(token.split()))


class _Builder(Transformer[Token, Any]):
    def relation(self, parts: list[Any]) -> Relation:
        return Relation(parts[0], str(parts[1]), parts[2])

    def lone(self, parts: list[Node]) -> Relation:
        return Relation(None, None, parts[0])

    def binary(self, parts: list[Any]) -> Node:
        return Operation((parts[0], parts[2]), _symbol(parts[1]))

    def prefix(self, parts: list[Any]) -> Any:
        return parts[1] if parts[0] == "+" else Operation((parts[1],), _symbol(parts[0]))

    def sum(self, parts: list[Any]) -> Node:
        return Sum(tuple(parts[::2]), (1, *(1 if sign == "+" else -1 for sign in parts[1::2])))

    def number(self, parts: list[Token]) -> Node:
        return Number(float(parts[0]), str(parts[0]))

    def text(self, parts: list[Token]) -> Node:
        return Text(_unquoted(parts[0]))

    def name(self, parts: list[Token]) -> Node:
        return Name(str(parts[0]))

    def backticked(self, parts: list[Token]) -> Node:
        return Name(_unquoted(parts[0]))

    def dot(self, parts: list[Token]) -> Node:
        return Dot()

    def items(self, parts: list[Node]) -> Node:
        return Items(tuple(parts))

    def attribute(self, parts: list[Any]) -> Node:
        # No function has such a name, so it is refused along with any others that are not allowed.
        return Call((parts[0],), str(parts[1]))

    def option(self, parts: list[Any]) -> tuple[str, Node]:
        if parts[1] == "~":
            raise BetahatError(
                f"'~' cannot stand inside a call, as it does after {str(parts[0])!r}."
            )
        return str(parts[0]), parts[2]

    def call(self, parts: list[Any]) -> Node:
        arguments = [part for part in parts[1:] if isinstance(part, Node)]
        options: dict[str, Node] = dict(part for part in parts[1:] if isinstance(part, tuple))
        if len(arguments) + len(options) < len(parts) - 1:
            raise BetahatError(f"{parts[0]}() is given the same option twice.")
        if parts[0] == "c" and not options:
            return Items(tuple(arguments))
        return Call((*arguments, *options.values()), str(parts[0]), tuple(options))


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, parser="lalr", transformer=_Builder())


def _syntax_error(text: str, error: UnexpectedInput) -> BetahatError:
    ended = isinstance(error, UnexpectedToken) and error.token.type == "$END"
    place = len(text.rstrip()) if ended else error.pos_in_stream or 0
    if ended:
        unclosed = text.count("(") > text.count(")")
        problem = "a ')' is missing" if unclosed else "it ends too soon"
    elif text[place] in "'\"`" and text[place] not in text[place + 1 :]:
        problem = f"this {text[place]} is never closed"
    elif text[place] == "=":
        problem = "'=' is not expected here; to compare, write '=='"
    else:
        word = re.match(r"[\w.]+|.", text[place:], re.DOTALL)
        problem = (
            f"{word.group()[:40] if word else ''!r} is not expected here. A column name with "
            "spaces or signs goes in backticks, as in `net cost`"
        )
    start = max(0, place - 60)
    shown = "".join(c if c.isprintable() else " " for c in text[start : place + 30])
    return BetahatError(f"Syntax error: {problem}.\n  {shown}\n  {' ' * (place - start)}^")


def _require_shallow(root: Node) -> None:
    level = [root]
    for _ in range(limits.FORMULA_NESTING):
        level = [child for node in level for child in node.children]
        if not level:
            return
    raise BetahatError(
        f"The expression is nested more than {limits.FORMULA_NESTING} deep. "
        "Compute part of it as a column first."
    )


@lru_cache(maxsize=256)
def _parsed(text: str) -> Relation:
    if len(text) > limits.FORMULA_CHARACTERS:
        raise BetahatError(
            f"The formula has {len(text):,} characters; the limit is "
            f"{limits.FORMULA_CHARACTERS:,}. Use '.' for all other columns, or pass a matrix as "
            "one term."
        )
    try:
        relation: Any = _parser().parse(text)
    except UnexpectedInput as error:
        raise _syntax_error(text, error) from None
    for side in (relation.left, relation.right):
        if side is not None:
            _require_shallow(side)
    return relation


def parse_relation(text: object, role: str) -> Relation:
    if not isinstance(text, str):
        raise BetahatError(f"{role} must be text, not {type(text).__name__}.")
    return _parsed(text)


def parse_expression(text: object, role: str) -> Node:
    relation = parse_relation(text, role)
    if relation.symbol is not None:
        advice = "To compare, write '=='." if relation.symbol == "=" else "It is not a formula."
        raise BetahatError(f"{role} cannot contain {relation.symbol!r}, as {text!r} does. {advice}")
    return relation.right
