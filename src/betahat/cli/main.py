"""The entry point. A user's mistake is one message and a non-zero exit."""

import gc
import os
import sys
from contextlib import suppress

from cyclopts import App, CycloptsError, Parameter

import betahat
from betahat.cli import commands, judging
from betahat.cli.arguments import spell_as_flags
from betahat.cli.fitting import fitting_command
from betahat.cli.session import OUTPUT
from betahat.core.catalogue import MODULES
from betahat.core.errors import BetahatError
from betahat.core.files import defer_replacements
lazy from betahat.cli.output import tell

_MODELS = {name.removeprefix("model_").replace("_", "-"): name for name in MODULES}
_COMMANDS = (
    commands.predict,
    commands.forecast,
    commands.show,
    commands.anova,
    commands.evaluate,
    commands.cv,
    judging.check,
    judging.compare,
    judging.table,
    judging.plot,
    commands.describe,
)


def _app(wanted: str | None) -> App:
    app = App(
        name="betahat",
        help=betahat.__doc__,
        version=betahat.__version__,
        default_parameter=Parameter(negative=()),
        help_format="plaintext",
    )
    known = (*_MODELS, *(command.__name__ for command in _COMMANDS), "--version")
    # Only the model that is asked for is imported.
    for name, model in _MODELS.items():
        if name == wanted or wanted not in known:
            app.command(fitting_command(getattr(betahat, model)), name=name, group="Fit a model")
    for command in _COMMANDS:
        app.command(command, group="Use a model or a file")
    return app


def _execute(arguments: list[str]) -> None:
    if arguments and arguments[0] in MODULES:
        arguments = [next(k for k, v in _MODELS.items() if v == arguments[0]), *arguments[1:]]
    command, bound, _ = _app(next(iter(arguments), None)).parse_args(
        arguments, print_error=False, exit_on_error=False
    )
    with defer_replacements(), bound.kwargs.get("output", OUTPUT).handle_warnings():
        command(*bound.args, **bound.kwargs)
        sys.stdout.flush()


def run(arguments: list[str]) -> int:
    """Run one command and return its exit status. Output files are replaced only if that is 0."""
    try:
        _execute(arguments)
        return 0
    except BetahatError as error:
        status, message = 1, spell_as_flags(str(error))
    except CycloptsError as error:
        status, message = 2, str(error)
    except MemoryError:
        status, message = (
            1,
            "out of memory. Use fewer terms, or Parquet or CSV files, which stream.",
        )
    except KeyboardInterrupt:
        status, message = 130, "interrupted; no file was written."
    except BrokenPipeError:
        return 141
    except OSError as error:
        action = f"access {error.filename!r}" if error.filename else "write the output"
        status, message = 1, f"Cannot {action}: {error.strerror or error}."
    with suppress(OSError):
        tell(f"betahat: {message}")
    return status


def _open_standard_streams() -> None:
    # A stream is None if its descriptor was closed, and `print` would then discard standard output
    # and send standard error there. Writing to a read-only descriptor fails, as it should.
    descriptor = sys.stdout.fileno() if sys.stdout else os.open(os.devnull, os.O_RDONLY)
    encoding = sys.stdout.encoding if sys.stdout else None
    # Always buffered: under PYTHONUNBUFFERED a partial write to a full disk raises no error.
    sys.stdout = os.fdopen(
        descriptor, "w", encoding=encoding, errors="backslashreplace", closefd=False
    )
    sys.stderr = sys.stderr or os.fdopen(os.open(os.devnull, os.O_WRONLY), "w")


def main() -> None:
    # Imports make only long-lived objects, and collecting among them takes a tenth of a small run.
    gc.set_threshold(200_000)
    _open_standard_streams()
    status = run(sys.argv[1:])
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # Discard the buffer, or Python reports the error again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    gc.freeze()
    sys.exit(status)
