"""What was done to the data, or went wrong, kept with the result."""

import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from types import FrameType

from betahat.core.errors import BetahatWarning


@dataclass(frozen=True)
class Note:
    """A remark on a fit. It is a `warning` if it puts the answer in doubt."""

    kind: str
    message: str
    warning: bool = False

    def __str__(self) -> str:
        return self.message


def warn(message: str) -> None:
    """Raise a `BetahatWarning` that points at the caller's own line."""
    frame: FrameType | None = sys._getframe()
    depth = 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("betahat."):
        frame, depth = frame.f_back, depth + 1
    warnings.warn(message, BetahatWarning, stacklevel=depth)


def raise_warnings(notes: Iterable[Note]) -> None:
    for note in notes:
        if note.warning:
            warn(note.message)
