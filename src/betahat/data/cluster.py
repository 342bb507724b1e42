"""A Dask frame as a `Source`. Its scheduler runs the same passes, and only summaries travel."""

import copyreg
from collections.abc import Callable, Iterator
from functools import cached_property, reduce
from itertools import accumulate
from operator import itemgetter
from types import LazyImportType
from typing import Any

import dask

from betahat.core.errors import BetahatError
from betahat.core.threads import computing, threads
from betahat.data.columns import Batch
from betahat.data.frames import from_pandas
from betahat.data.source import SAMPLE_ROWS, Kinds, Source

_FAN_IN = 8

# A closure is pickled with the globals that it names, which may be lazy imports not yet resolved.
copyreg.pickle(LazyImportType, lambda proxy: (itemgetter(0), ([proxy.resolve()],)))


def _partition(frame: Any, start: int) -> Source:
    source = from_pandas(frame, start)
    return source.select(source.names)


def _summarise(frame: Any, start: int, task: _Task) -> Any:
    # The cluster already runs a task on each core.
    with threads(1), computing():
        return _partition(frame, start).reduce(task.function, task.merge, task.rows)


class _Task:
    """Opaque to Dask, which would otherwise look inside the functions for collections."""

    def __init__(
        self, function: Callable[[Batch], Any], merge: Callable[[Any, Any], Any], rows: int
    ) -> None:
        self.function, self.merge, self.rows = function, merge, rows


def _merged(task: _Task, *summaries: Any) -> Any:
    with computing():
        return reduce(task.merge, summaries)


def _computed(work: Any) -> Any:
    try:
        return dask.compute(work)[0]
    except Exception as error:
        if type(error).__module__.startswith(("distributed", "concurrent")):
            raise BetahatError(
                f"The cluster could not finish the pass ({type(error).__name__}: {error}). "
                "Check its workers, and fit again."
            ) from error
        raise


class DaskSource(Source):
    def __init__(self, frame: Any) -> None:
        self.frame, self.names = frame, [str(label) for label in frame.columns]

    def _select(self, names: list[str], kinds: Kinds) -> Source:
        labels = {str(label): label for label in self.frame.columns}
        return DaskSource(self.frame[[labels[name] for name in names]])

    @cached_property
    def _partitions(self) -> list[tuple[Any, int]]:
        """Each partition, and the number of its first row."""
        parts = self.frame.to_delayed()
        starts = [0, *accumulate(_computed([dask.delayed(len)(part) for part in parts]))]
        self.size = starts[-1]
        return list(zip(parts, starts, strict=False))

    def reduce[Summary](
        self,
        function: Callable[[Batch], Summary],
        merge: Callable[[Summary, Summary], Summary],
        rows: int,
    ) -> Summary:
        task = _Task(function, merge, rows)
        level = [dask.delayed(_summarise)(part, start, task) for part, start in self._partitions]
        while len(level) > 1:
            level = [
                dask.delayed(_merged)(task, *level[i : i + _FAN_IN])
                for i in range(0, len(level), _FAN_IN)
            ]
        return _computed(level[0])

    def readers(self, rows: int) -> Iterator[Callable[[], Batch]]:
        """For results with a value for each row, the partitions come here, one at a time."""
        for part, start in self._partitions:
            yield from _partition(_computed(part), start).readers(rows)

    def sample(self) -> Batch:
        first = dask.delayed(lambda frame: frame.head(SAMPLE_ROWS // 4))(self._partitions[0][0])
        return _partition(_computed(first), 0).sample()
