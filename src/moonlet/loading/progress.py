"""Shows how far loading, or a batch of requests, has come."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from moonlet.weights.units import size

Progress = Callable[[int, int], object]  # is called with the amount done so far, and the total

_LOG_SECONDS = 10


@contextmanager
def shown_progress(title: str = "Loading weights", amount: Callable[[int], str] = size) -> Iterator[Progress]:
    """A terminal gets a bar that disappears at the end. A log file gets a line every ten seconds."""
    if not sys.stderr.isatty():
        yield _line_printer(title, amount)
        return

    from rich import console, progress

    columns = title, progress.BarColumn(), "{task.description}", progress.TimeRemainingColumn()
    screen = console.Console(stderr=True)
    with progress.Progress(*columns, console=screen, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=None, visible=False)

        def update(done: int, total: int) -> None:
            description = f"{amount(done)} of {amount(total)}"
            bar.update(task, completed=done, total=total, visible=True, description=description)

        yield update


def _line_printer(title: str, amount: Callable[[int], str]) -> Progress:
    started_at = time.monotonic()
    printed_at = started_at

    def update(done: int, total: int) -> None:
        nonlocal printed_at
        now = time.monotonic()
        if done and now >= printed_at + _LOG_SECONDS:
            printed_at = now
            seconds_left = (now - started_at) * (total - done) / done
            print(f"{title}: {amount(done)} of {amount(total)}, about {seconds_left:.0f} s left", file=sys.stderr)

    return update
