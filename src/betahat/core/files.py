"""Atomic output files, and temporary paths that do not outlive the process."""

import errno
import os
import shutil
import signal
import threading
import uuid
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO
lazy import subprocess
lazy import tempfile

from betahat.core.errors import BetahatError

type FilePath = str | os.PathLike[str]

_temporary_paths: set[Path] = set()
# Windows terminates a process without running a handler.
_TERMINATION_SIGNALS = (signal.SIGTERM, signal.SIGHUP) if os.name == "posix" else ()
if os.name == "posix":
    # A forked child must not remove its parent's files.
    os.register_at_fork(after_in_child=_temporary_paths.clear)


def expand_path(path: FilePath) -> Path:
    # Path.expanduser raises for a name such as "~draft.json".
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _remove_path(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def _handle_termination(signal_number: int, frame: object) -> None:
    """Remove every temporary path, then terminate as the signal's default action does."""
    for path in _temporary_paths.copy():
        _remove_path(path)
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)
    os._exit(128 + signal_number)  # PID 1 is exempt from the default action.


def _swap_handlers(expected: signal._HANDLER, replacement: signal._HANDLER) -> bool:
    """Install `replacement` for each termination signal whose handler is `expected`.

    Return whether it now handles all of them. Only the main thread can install a handler.
    """
    if threading.current_thread() is not threading.main_thread():
        return not _TERMINATION_SIGNALS
    for number in _TERMINATION_SIGNALS:
        if signal.getsignal(number) is expected:
            signal.signal(number, replacement)
    return all(signal.getsignal(number) is replacement for number in _TERMINATION_SIGNALS)


def _start_watchdog(path: Path) -> subprocess.Popen[bytes]:
    """Start a shell that removes `path` when this process's exit closes its standard input."""
    return subprocess.Popen(
        ["/bin/sh", "-c", 'trap "" TERM HUP; read -r line; rm -rf -- "$0"', path],
        stdin=subprocess.PIPE,
        start_new_session=True,
    )


@contextmanager
def _reserve_temporary_path(path: Path) -> Iterator[Path]:
    """Remove `path` on exit from the block, or on SIGTERM or SIGHUP.

    The program's own signal handlers stay. Where it has any, and in other threads than the main
    one, a watchdog process does the handler's work.
    """
    _temporary_paths.add(path)
    watchdog = None
    try:
        if not _swap_handlers(signal.SIG_DFL, _handle_termination):
            with suppress(OSError):  # A minimal container has no shell.
                watchdog = _start_watchdog(path)
        yield path
    finally:
        if path in _temporary_paths:  # False in a forked child.
            _remove_path(path)
            _temporary_paths.remove(path)
            if watchdog is not None:
                with watchdog:
                    watchdog.kill()
        if not _temporary_paths:
            # The default action does not wait for a native call to return.
            _swap_handlers(_handle_termination, signal.SIG_DFL)


@contextmanager
def open_temporary_directory() -> Iterator[Path]:
    """Create a private directory, removed on exit from the block or on SIGTERM or SIGHUP."""
    name = f"betahat-{uuid.uuid4().hex}"
    with _reserve_temporary_path(Path(tempfile.gettempdir(), name)) as directory:
        directory.mkdir(mode=0o700)
        yield directory


def create_temporary_directory(owner: object) -> Path:
    """As `open_temporary_directory`, but it lasts until `owner` is collected or Python exits."""
    cleanup = ExitStack()
    weakref.finalize(owner, cleanup.close)
    return cleanup.enter_context(open_temporary_directory())


@contextmanager
def _translate_write_errors(path: FilePath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BetahatError(
            f"Cannot write {os.fspath(path)!r}: {error.strerror or error}."
        ) from None


def require_writable_file(path: FilePath) -> None:
    """Refuse a read-only file, which a rename would replace, and a path that cannot be a file."""
    target = expand_path(path)
    with _translate_write_errors(path):
        if target.is_dir():
            raise OSError(os.strerror(errno.EISDIR))
        if not target.exists():
            target.resolve().parent.stat()
        # The mode is checked too, since `os.access` is always true for the superuser.
        elif not (os.access(target, os.W_OK) and target.stat().st_mode & 0o222):
            raise OSError("the file is read-only. Make it writable, or choose another path")


class _Transaction(ExitStack):
    """Complete temporary files, each with the path that it will replace."""

    def __init__(self) -> None:
        super().__init__()
        self.replacements: list[tuple[Path, Path]] = []


_current_transaction: ContextVar[_Transaction | None] = ContextVar("transaction", default=None)


@contextmanager
def defer_replacements() -> Iterator[_Transaction]:
    """Rename every file from `replacing` only if the outermost such block succeeds."""
    if (outer := _current_transaction.get()) is not None:
        yield outer
        return
    with _Transaction() as transaction, _current_transaction.set(transaction):
        yield transaction
        for temporary, target in transaction.replacements:
            with _translate_write_errors(target):
                temporary.replace(target)


@contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """Open a temporary file that atomically replaces `path` once it is complete."""
    require_writable_file(path)
    given = expand_path(path)
    with defer_replacements() as transaction, _translate_write_errors(path):
        if given.exists() and not given.is_file():  # A pipe or a device cannot be replaced.
            with given.open("wb") as stream:
                yield stream
            return
        target = given.resolve()
        temporary = target.with_name(f".betahat-{uuid.uuid4().hex}.tmp")
        with transaction.enter_context(_reserve_temporary_path(temporary)).open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        transaction.replacements.append((temporary, target))


def require_not_an_input(path: FilePath, inputs: list[Path]) -> None:
    for source in inputs:
        try:
            is_input = expand_path(path).samefile(expand_path(source))
        except OSError:
            continue
        if is_input:
            raise BetahatError(
                f"{os.fspath(path)!r} is also an input, and would be lost. Write to another file."
            )
