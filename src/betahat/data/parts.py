"""One file among those of a source, and naming it when it cannot be read."""

import zlib
from collections.abc import Iterator, Sequence
from compression import zstd
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from betahat.core.errors import BetahatError
from betahat.data.formats.table import Table
from betahat.data.source import SAMPLE_ROWS

_FAULTS = (
    BetahatError,
    pl.exceptions.PolarsError,
    OSError,
    UnicodeError,
    EOFError,
    zlib.error,
    zstd.ZstdError,
)


@dataclass(frozen=True)
class FileVersion:
    """A file's state when it was opened. The change time shows a write that restores the mtime."""

    path: Path
    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def from_path(cls, path: Path) -> FileVersion:
        status = path.stat()
        return cls(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def require_unchanged(self) -> None:
        # Rows that are in memory or spooled outlast a deleted file, and reading others fails.
        with suppress(OSError):
            if FileVersion.from_path(self.path) != self:
                raise BetahatError(
                    f"The file {str(self.path)!r} has changed since it was first read. Let its "
                    "writer finish, then read it or fit again."
                )


@contextmanager
def reading(label: str, version: FileVersion | None = None) -> Iterator[None]:
    """Name the file in whatever goes wrong with it. A change to it explains any other error."""
    require_unchanged = version.require_unchanged if version else lambda: None
    require_unchanged()
    try:
        yield
    except pl.exceptions.PanicException:
        require_unchanged()
        raise
    except _FAULTS as error:
        require_unchanged()
        cause = (getattr(error, "strerror", None) or str(error)).partition("\n")[0].rstrip(".")
        if isinstance(error, UnicodeError):
            cause = "not all of it is in one encoding; name one with encoding=, such as 'cp1252'"
        raise BetahatError(f"Cannot read {label}: {cause}.") from None
    require_unchanged()


@dataclass(frozen=True)
class Part:
    """One table, with the columns that its folders' names give it."""

    table: Table
    label: str
    version: FileVersion | None = None
    constants: dict[str, pl.Series] = field(default_factory=dict)
    # Whatever keeps a temporary file alive.
    keeper: object = None

    @property
    def names(self) -> list[str]:
        return self.table.names + [name for name in self.constants if name not in self.table.names]

    def own(self, names: Sequence[str]) -> list[str]:
        present = set(self.table.names)
        return [name for name in names if name in present] or self.table.names[:1]

    def completed(self, frame: pl.DataFrame, names: Sequence[str]) -> pl.DataFrame:
        own = {column.name: column for column in frame}
        return pl.DataFrame(
            [
                own[n] if n in own else self.constants[n].new_from_index(0, frame.height)
                for n in names
            ]
        )

    def frames(
        self, names: Sequence[str], rows: int, plain: dict[str, pl.DataType]
    ) -> Iterator[pl.DataFrame]:
        with reading(self.label, self.version):
            frames = self.table.frames(self.own(names), rows, plain)
        while True:
            # Each batch is checked, so that no row of a changed file reaches an output.
            with reading(self.label, self.version):
                frame = next(frames, None)
            if frame is None:
                return
            yield self.completed(frame, names)

    def head(self, names: Sequence[str]) -> pl.DataFrame:
        with reading(self.label, self.version):
            return self.completed(self.table.head(self.own(names), SAMPLE_ROWS), names)
