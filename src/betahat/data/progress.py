"""A progress bar for passes that take a while, on a terminal only."""

import sys
import threading
import time
from typing import Any

lazy from rich import console, progress

_PATIENCE = 1.0


class Progress:
    def __init__(self, total: int | None) -> None:
        self.total, self.done, self.start = total, 0, time.monotonic()
        self.bar: Any = None

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *error: object) -> None:
        if self.bar is not None:
            self.bar.stop()

    def advance(self, rows: int) -> None:
        self.done += rows
        if self.bar is None and time.monotonic() - self.start > _PATIENCE and _may_draw():
            self.bar = progress.Progress(
                progress.BarColumn(),
                progress.TextColumn("{task.completed:,.0f} rows"),
                progress.TimeRemainingColumn() if self.total else progress.TimeElapsedColumn(),
                console=console.Console(stderr=True),
                transient=True,
                redirect_stdout=False,
            )
            self.bar.add_task("", total=self.total)
            self.bar.start()
        if self.bar is not None:
            self.bar.update(self.bar.task_ids[0], completed=self.done)


def _may_draw() -> bool:
    terminal = sys.stderr is not None and sys.stderr.isatty()
    return terminal and threading.current_thread() is threading.main_thread()
