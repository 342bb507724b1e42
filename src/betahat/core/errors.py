"""Errors that a user can cause, and the wording that they share."""

import difflib
from collections.abc import Iterable, Sequence
from numbers import Integral, Real


class BetahatError(ValueError):
    """A mistake in a formula, an option or the data. The message says how to mend it."""


class BetahatWarning(UserWarning):
    """Something that puts an answer in doubt."""


def near_matches(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names closest to a mistyped one."""
    names = list(known)
    by_lower_case = {candidate.lower(): candidate for candidate in names}
    close = difflib.get_close_matches(str(name).lower()[:200], by_lower_case, n=3, cutoff=0.6)
    if close:
        return "Did you mean " + " or ".join(repr(by_lower_case[match]) for match in close) + "?"
    return f"The choices are {listing(names, most=12)}." if names else "There are none."


def listing(names: Sequence[object], most: int = 6) -> str:
    shown = ", ".join(repr(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def require_choice(option: str, value: object, choices: Iterable[object]) -> None:
    allowed = list(choices)
    if value not in allowed:
        advice = near_matches(str(value), [str(choice) for choice in allowed if choice is not None])
        raise BetahatError(f"{option}={value!r} is not known. {advice}")


def require_count(option: str, value: object, least: int = 1, most: int | None = None) -> int:
    """The value as an int, if it is a whole number in range."""
    whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if whole and not isinstance(value, bool):
        count = int(value)  # type: ignore[call-overload]
        if count >= least and (most is None or count <= most):
            return int(count)
    value = int(value) if isinstance(value, float) and whole else value
    span = f"of at least {least}" if most is None else f"from {least} to {most:,}"
    raise BetahatError(f"{option} must be a whole number {span}, not {value!r}.")


def require_level(level: object) -> None:
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise BetahatError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")
