"""Checking the keyword options of public functions."""

import functools
import inspect
import reprlib
from annotationlib import Format
from collections.abc import Callable

import numpy as np

from betahat.core.errors import BetahatError, near_matches


def checks_options[**Options, Result](
    function: Callable[Options, Result],
) -> Callable[Options, Result]:
    """Refuse an unknown option, naming the near matches, and a flag that is not a boolean."""
    known = inspect.signature(function, annotation_format=Format.FORWARDREF).parameters

    @functools.wraps(function)
    def checked(*arguments: Options.args, **options: Options.kwargs) -> Result:
        for name, value in options.items():
            if name not in known:
                raise BetahatError(
                    f"{function.__name__}() has no option {name!r}. {near_matches(name, known)}"
                )
            if isinstance(known[name].default, bool) and not isinstance(value, bool | np.bool_):
                raise BetahatError(f"{name} must be True or False, got {reprlib.repr(value)}.")
        return function(*arguments, **options)

    return checked
