"""Typed batches kept on disk, so that a second pass need not parse text again."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import polars as pl

from betahat.core.errors import BetahatError
from betahat.core.files import create_temporary_directory

# Each batch's number of rows, and a function that gives the batch on any thread.
type PendingFrames = Iterator[tuple[int, Callable[[], pl.DataFrame]]]


class Spool:
    def __init__(self) -> None:
        self._heights: list[int] = []
        self._written: dict[int, Path] = {}
        self._ended = False

    @property
    def is_complete(self) -> bool:
        """A pass may be given up before its last batches are written."""
        return self._ended and len(self._written) == len(self._heights)

    def recording(self, frames: PendingFrames) -> PendingFrames:
        directory = create_temporary_directory(self)
        for number, (height, pending) in enumerate(frames):
            self._heights.append(height)
            yield height, partial(self._write, pending, directory, number)
        self._ended = True

    def replaying(self) -> PendingFrames:
        for number, height in enumerate(self._heights):
            yield height, partial(self._read, number)

    def _read(self, number: int) -> pl.DataFrame:
        # Mapped instead, the files would count towards the process's memory.
        return pl.read_ipc(self._written[number].read_bytes())

    def _write(
        self, pending: Callable[[], pl.DataFrame], directory: Path, number: int
    ) -> pl.DataFrame:
        frame, path = pending(), directory / f"{number}.arrow"
        try:
            frame.write_ipc(path)
        except OSError as error:
            raise BetahatError(
                f"Cannot keep a temporary copy of the columns ({error}). "
                "Point TMPDIR at a disk with room."
            ) from None
        self._written[number] = path
        return frame
