"""Shows how far loading, or a batch of requests, has come."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from moonlet.weights.units import size

Progress = Callable[[int, int], object]  # told how much is done so far, and in all

_LOG_SECONDS = 10


@contextmanager
def shown_progress(title: str = "Loading weights", amount: Callable[[int], str] = size) -> Iterator[Progress]:
    """A terminal gets a bar that goes away, and a log a line every ten seconds."""
    if sys.stderr.isatty():
        from rich import console, progress

        columns = title, progress.BarColumn(), "{task.description}", progress.TimeRemainingColumn()
        screen = console.Console(stderr=True)
        with progress.Progress(*columns, console=screen, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task("", total=None, visible=False)
            yield lambda done, total: bar.update(
                task, completed=done, total=total, visible=True, description=f"{amount(done)} of {amount(total)}"
            )
        return
    started = logged = time.monotonic()

    def log(done: int, total: int) -> None:
        nonlocal logged
        if (now := time.monotonic()) >= logged + _LOG_SECONDS and done:
            logged, left = now, (now - started) * (total - done) / done
            print(f"{title}: {amount(done)} of {amount(total)}, about {left:.0f} s left", file=sys.stderr)

    yield log
