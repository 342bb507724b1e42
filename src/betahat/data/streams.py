"""Tables as a `Source`: typed consistently, streamed, and spooled if text is read again."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import polars as pl

from betahat.core.errors import BetahatError, listing
from betahat.data.column_types import ColumnTypes, FinalSpellings
from betahat.data.columns import Batch, merge_declared_levels
from betahat.data.formats.table import ReadOptions
from betahat.data.frames import from_polars, polars_batch
from betahat.data.parts import Part
from betahat.data.source import SAMPLE_ROWS, Kinds, Source, find_index_names, retry_on_type_change
from betahat.data.spool import PendingFrames, Spool

# Several small files with up to this many rows in all are read whole.
_FEW_ROWS = 1 << 17
_COLLECTED_ROWS = 1 << 18


def _unify_enums(frames: list[pl.DataFrame]) -> list[pl.DataFrame]:
    """Give one dtype to each column whose levels the files declare differently."""
    for index, name in enumerate(frames[0].columns if len(frames) > 1 else ()):
        dtypes = [frame.to_series(index).dtype for frame in frames]
        declared = [dtype.categories.to_list() for dtype in dtypes if isinstance(dtype, pl.Enum)]
        if declared and any(dtype != dtypes[0] for dtype in dtypes):
            levels = merge_declared_levels(declared) if len(declared) == len(dtypes) else None
            common = pl.String if levels is None else pl.Enum(levels)
            frames = [frame.with_columns(frame[name].cast(common)) for frame in frames]
    return frames


class TableSource(Source):
    def __init__(
        self,
        parts: list[Part],
        options: ReadOptions,
        names: list[str] | None = None,
        kinds: Kinds | None = None,
        final_spellings: FinalSpellings | None = None,
    ) -> None:
        self.parts, self.options = parts, options
        first = parts[0]
        known = set(first.names)
        later = dict.fromkeys(name for part in parts for name in part.names if name not in known)
        self.names = [*first.names, *later] if names is None else names
        sizes = [part.table.size for part in parts]
        self.size = None if None in sizes else sum(size or 0 for size in sizes)
        self.own_weights = first.table.weights
        self.unlisted = find_index_names(self.names).union(*(part.table.unlisted for part in parts))
        if len(parts) == 1:  # Its folders' names are the same in every row.
            self.unlisted |= first.constants.keys() - first.table.names
        self._kinds = kinds or {}
        self._final_spellings = {} if final_spellings is None else final_spellings
        self._types = ColumnTypes(parts, self.names, self._kinds, options, self._final_spellings)
        self._spool = Spool()
        self._spooling = self._has_yielded_rows = self._has_yielded_sample = False

    @property
    def paths(self) -> list[Path]:
        return [part.version.path for part in self.parts if part.version]

    def narrowed(self, names: list[str], kinds: Kinds) -> TableSource:
        for part in self.parts:
            own = set(part.names)
            if lacking := [name for name in names if name not in own]:
                other = next(other for other in self.parts if lacking[0] in other.names)
                raise BetahatError(
                    f"The files' columns disagree: {part.label} lacks {listing(lacking)}, "
                    f"which {other.label} has."
                )
        return TableSource(self.parts, self.options, names, kinds, self._final_spellings)

    def _select(self, names: list[str], kinds: Kinds) -> Source:
        selected = self.narrowed(names, kinds)
        if all(part.table.is_small for part in self.parts) and (
            len(self.parts) == 1 or 0 < (self.size or 0) < _FEW_ROWS
        ):
            return from_polars(selected.collect(), keep_frame=True)
        return selected

    def _require_unchanged(self) -> None:
        """A file that this pass has finished with, or took from the spool, may have changed too."""
        for part in self.parts:
            if part.version:
                part.version.require_unchanged()

    def frames(self) -> Iterator[pl.DataFrame]:
        return (typed() for _, typed in self._frames(_COLLECTED_ROWS))

    def collect(self) -> pl.DataFrame:
        frames = retry_on_type_change(lambda: list(self.narrowed(self.names, self._kinds).frames()))
        self._require_unchanged()
        try:
            return pl.concat(_unify_enums(frames), how="vertical_relaxed")
        except pl.exceptions.PolarsError:
            raise BetahatError(
                "The files declare different levels or types for a column. Read them one by one."
            ) from None

    def _frames(self, rows: int) -> PendingFrames:
        if not self._has_yielded_rows:
            self._types.verify_kept_columns()
        self._has_yielded_rows = True
        for part in self.parts:
            start = 0
            for frame in part.frames(self.names, rows, self._types.plain()):
                yield frame.height, partial(self._types.typed, part, frame, start)
                start += frame.height

    def gather(self, function: Callable[[Batch], Batch], purpose: str) -> Batch:
        """If nothing yet relies on the columns' types, a change of type restarts the pass."""
        if self._has_yielded_rows or self._has_yielded_sample:
            return super().gather(function, purpose)
        return retry_on_type_change(
            lambda: Source.gather(self.narrowed(self.names, self._kinds), function, purpose)
        )

    def expect_passes(self) -> None:
        self._spooling = not all(part.table.rereads_cheaply for part in self.parts)

    def readers(self, rows: int) -> Iterator[Callable[[], Batch]]:
        # These batches are copies, and Polars keeps several ready, so they are made smaller.
        rows = -(-rows // 3)

        def batch(pending: Callable[[], pl.DataFrame], start: int) -> Batch:
            return polars_batch(pending(), start)

        if self._spool.is_complete:
            frames = self._spool.replaying()
        elif self._spooling:
            self._spool = Spool()
            frames = self._spool.recording(self._frames(rows))
        else:
            frames = self._frames(rows)
        start = 0
        for height, pending in frames:
            yield partial(batch, pending, start)
            start += height
        self._require_unchanged()
        self.size = start
        # Rows that are read a second time are likely to be read a third.
        self.expect_passes()

    def sample(self) -> Batch:
        self._has_yielded_sample = True
        head = self._types.head.head(SAMPLE_ROWS)
        return polars_batch(self._types.typed(self.parts[0], head, 0), 0)
