"""Shows how far loading has come."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from moonlet.weights.units import size

Progress = Callable[[int, int], object]  # told the bytes loaded so far and in all

_LOG_SECONDS = 10


@contextmanager
def shown_progress() -> Iterator[Progress]:
    """A terminal gets a bar that goes away, and a log a line every ten seconds."""
    if sys.stderr.isatty():
        from rich import console, progress

        columns = "Loading weights", progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
        screen = console.Console(stderr=True)
        with progress.Progress(*columns, console=screen, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task("", total=None, visible=False)
            yield lambda done, total: bar.update(task, completed=done, total=total, visible=True)
        return
    started = logged = time.monotonic()

    def log(done: int, total: int) -> None:
        nonlocal logged
        if (now := time.monotonic()) >= logged + _LOG_SECONDS and done:
            logged, left = now, (now - started) * (total - done) / done
            print(f"Loading weights: {size(done)} of {size(total)}, about {left:.0f} s left", file=sys.stderr)

    yield log
