"""Ends the process at once on Ctrl-C, for the times when there is nothing to save."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

INTERRUPTED = 128 + signal.SIGINT  # the exit status


@contextmanager
def leaving_on_interrupt() -> Iterator[None]:
    """A KeyboardInterrupt would be swallowed by some imports and finalizers, and turned into a crash by others."""

    def leave(*arguments: object) -> None:
        if os.isatty(2):
            os.write(2, b"\n\x1b[?25h")  # shows the cursor, which a progress bar hides
        os._exit(INTERRUPTED)

    before = signal.getsignal(signal.SIGINT)
    ours = before is signal.default_int_handler and threading.current_thread() is threading.main_thread()
    if ours:
        signal.signal(signal.SIGINT, leave)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGINT, before)
