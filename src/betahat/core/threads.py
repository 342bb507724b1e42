"""Our own threads, and keeping BLAS's out of their way."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import chain, islice
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from betahat.core.errors import require_count

_FIRST_PROCESS = os.getpid()
_chosen: ContextVar[int | None] = ContextVar("threads", default=None)


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Run the calls inside a `with` block on `count` threads. Results do not depend on it."""
    token = _chosen.set(require_count("threads", count))
    try:
        yield
    finally:
        _chosen.reset(token)


def was_forked() -> bool:
    processes = sys.modules.get("multiprocessing")
    return os.getpid() != _FIRST_PROCESS or bool(processes and processes.parent_process())


def thread_count() -> int:
    if chosen := _chosen.get():
        return chosen
    if setting := os.environ.get("BETAHAT_THREADS"):
        return require_count("BETAHAT_THREADS", int(setting) if setting.isdigit() else setting)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ordered_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Map on threads, a few items ahead, yielding in order.

    The pool lives for one call, so a forked child inherits no dead threads.
    """
    remaining = iter(items)
    first = list(islice(remaining, 2))
    workers = thread_count() if len(first) == 2 else 1
    queue = chain(iter(first), remaining)
    del first
    if workers == 1:
        yield from map(function, queue)
        return

    def run(item: Item) -> Result:
        _chosen.set(1)
        with np.errstate(all="ignore"):
            return function(item)

    pool = ThreadPoolExecutor(workers, "betahat")
    pending: deque[Future[Result]] = deque()
    try:
        for item in queue:
            pending.append(pool.submit(run, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas").lib_controllers


class _SerialBlas:
    """BLAS's thread count is global, so the first caller in sets it and the last restores it."""

    def __init__(self) -> None:
        self.saved: list[int] = []
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.callers = 0

    def __enter__(self) -> None:
        with self.lock:
            if not self.callers:
                self.saved = [library.get_num_threads() for library in _blas()]
                for library in _blas():
                    library.set_num_threads(1)
            self.callers += 1

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.callers -= 1
            if not self.callers:
                for library, count in zip(_blas(), self.saved, strict=True):
                    library.set_num_threads(count)


_serial_blas = _SerialBlas()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_serial_blas.reset)


@contextmanager
def computing() -> Iterator[None]:
    """The setting for our arithmetic.

    Threaded BLAS would change the last bits with the thread count. NumPy's warnings are off
    because results are checked for NaN and infinity where a message can name the cause.
    """
    with _serial_blas, np.errstate(all="ignore"):
        yield
