"""Flags as the command parses them, and options in messages as the command spells them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any

from cyclopts import Parameter, Token

from betahat.core.errors import BetahatError


def _parse_integer(annotation: Any, tokens: Sequence[Token]) -> int:
    """Cyclopts's own conversion rounds 1.7 to 2."""
    text = tokens[0].value
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        if float(text).is_integer():
            return int(float(text))
    raise ValueError(f"Expected a whole number, got {text!r}.")


def reject_flag(annotation: Any, value: str | Sequence[str] | None) -> None:
    """A parameter that allows a leading hyphen would take a flag for its value."""
    for text in [value] if isinstance(value, str) else value or ():
        if re.fullmatch(r"--[a-z][\w-]*(=.*)?", text):
            raise ValueError(f"Expected a value, got the flag {text}.")


WHOLE_NUMBER = Parameter(converter=_parse_integer)
Integer = Annotated[int, WHOLE_NUMBER]
Text = Annotated[str, Parameter(allow_leading_hyphen=True, validator=reject_flag)]


def parse_folds(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def parse_numbers(option: str, text: str) -> Any:
    """Parse "auto", or a comma-separated list of numbers, which may be empty."""
    if text == "auto":
        return text
    try:
        return [float(part) for part in text.split(",")] if text.strip() else []
    except ValueError:
        raise BetahatError(f"--{option} takes numbers with commas between, not {text!r}.") from None


def parse_assignments(option: str, items: list[str]) -> dict[str, Any]:
    """Parse `a=1`, or for bounds `a=0:5` with optional ends. Commas or repeats give several."""
    flag, is_range = f"--{option.replace('_', '-')}", option == "bounds"
    assignments: dict[str, Any] = {}
    # A comma inside parentheses belongs to a term's name, as in poly(x, 2).
    for item in (part for each in items for part in re.split(r",(?![^(]*\))", each)):
        name, _, value = (piece.strip() for piece in item.rpartition("="))
        if name in assignments:
            raise BetahatError(f"{flag} gives {name!r} more than once.")
        try:
            if is_range:
                lower, upper = (float(end) if end else None for end in value.split(":"))
            assignments[name] = [lower, upper] if is_range else float(value)
        except ValueError:
            name = ""
        if not name:
            expected = "name=low:high" if is_range else "name=number"
            raise BetahatError(f"{flag} takes {expected}, not {item!r}.")
    return assignments


def parse_columns(items: list[str] | None, column_names: Sequence[str]) -> list[str]:
    """Columns given by repeating a flag, or with commas between."""
    return [
        part
        for item in items or ()
        for part in ([item] if item in column_names or "(" in item else item.split(","))
    ]


_FLAGS = (
    "separator|decimal|dates|text|missing|encoding|sheet|where|by|unseen|weights|weight_type|"
    "cluster|se|lags|start|bounds|constants|sigma|family|link|trials|power|theta|positive|firth|"
    "solver|method|max_iterations|min_bucket|distribution|loss|delta|folds|groups|time|penalty|"
    "penalty_factors|components|criterion|size|features|impute|hidden|tau|order|seasonal|drift|"
    "keep|offset|base|coverage|rule|seed|horizon|metric|kind|term|type|test|interval|intervals|"
    "l1_ratio|standardize|nonnegative|scale|smooth|kernel|gamma|degree|landmarks|steps"
)
_OPTION = re.compile(
    r"\w+\((?:[^()]|\([^()]*\))*\)|"  # A call, such as bs(x, degree=2), keeps its arguments.
    rf"(?<![\w/'])(?P<name>{_FLAGS})=(?![={{]|None)"
    r"(?:'(?P<word>[\w.,]+)'|[(\[](?P<numbers>[\d., ]+)[)\]]|(?P<other>-?\w+|'[^']*'|(?![(\['])))"
)


def spell_as_flags(message: str) -> str:
    """Rewrite each `option=value` in `message` as `--option value`."""

    def format_flag(match: re.Match[str]) -> str:
        if match["name"] is None:
            return match[0]
        name = match["name"].replace("_", "-")
        value = match["word"] or match["other"] or (match["numbers"] or "").replace(" ", "")
        if value == "False":
            return f"--no-{name}"
        return f"--{name}" if value in ("True", "") else f"--{name} {value.rstrip(',') or value}"

    return _OPTION.sub(format_flag, message)
