"""Carries a request's outputs from the engine's thread to an event loop."""

import asyncio
import contextvars
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

from moonlet.engine.outputs import Output
from moonlet.inputs.chat.events import Event, Finish

Step = tuple[int, list[Event]]  # a completion's index with its events of one step
# It is offered steps on the event loop, must not wait, and returns whether it has taken them.
Shortcut = Callable[[list[Step]], bool]


class Mailbox:
    """Waking the loop takes a core from a CPU's kernels, and all their threads then wait for that one.

    So while at least two steps come in each `interval` of seconds, outputs are collected only once in an interval.
    The first two outputs and the last never wait.
    """

    def __init__(self, interval: float, shortcut: Shortcut | None = None) -> None:
        """While `collect` waits, steps are offered to the `shortcut`, which saves waking a task for each token.

        It is not offered any once a completion has ended. What it refuses or raises goes to `collect`.
        """
        self._loop = asyncio.get_running_loop()
        self._waker = _wakers.setdefault(self._loop, _Waker())
        self._interval = interval
        self._outputs: deque[Output] = deque()
        self._woken = asyncio.Event()
        self._collected_at = -math.inf
        self._throttled = False

        self._shortcut = shortcut
        self._context = contextvars.copy_context()
        self._may_skip_task = False
        self._holds_ending = False
        self._shortcut_error: Exception | None = None

    def put(self, output: Output) -> None:
        """Any thread may call this."""
        is_last = not isinstance(output, tuple) or isinstance(output[1][-1], Finish)
        if is_last:
            self._holds_ending = True  # before the output, so that whoever sees the output sees this too
        self._outputs.append(output)
        wake_up_is_due = self._throttled or len(self._outputs) > 1  # from the timer, or from an earlier output
        if is_last or not wake_up_is_due:
            self._waker.call_soon(self._loop, self._wake)

    async def collect(self) -> list[Output]:
        """Returns at least one output."""
        if self._throttled:
            timer = self._loop.call_later(self._interval, self._woken.set)
            await self._woken.wait()
            timer.cancel()
        self._throttled = False  # before looking, or an output that comes in between would wake nobody
        while not self._outputs:
            self._woken.clear()
            self._may_skip_task = self._shortcut is not None
            try:
                await self._woken.wait()
            finally:
                self._may_skip_task = False
            if self._shortcut_error:
                raise self._shortcut_error
        self._woken.clear()

        outputs = [self._outputs.popleft() for _ in range(len(self._outputs))]
        now = time.monotonic()
        self._throttled = now - self._collected_at < self._interval * (_count_steps(outputs) - 0.5)
        self._collected_at = now
        return outputs

    def _wake(self) -> None:
        steps = list(self._outputs)
        now = time.monotonic()
        if steps and self._may_skip_task and not self._holds_ending and now - self._collected_at >= self._interval / 2:
            try:
                is_taken = self._context.run(self._shortcut, steps)  # type: ignore[arg-type]
            except Exception as error:
                self._shortcut_error = error
                is_taken = False
            if is_taken:
                self._collected_at = now
                for _ in steps:
                    self._outputs.popleft()
                if not self._outputs:  # An output that came meanwhile has counted on this wake-up.
                    return
        self._may_skip_task = False
        self._woken.set()


class _Waker:
    """Wakes an event loop once for all the outputs of a step. Each wake-up is a system call and a turn at the GIL."""

    def __init__(self) -> None:
        self._callbacks: deque[Callable[[], None]] = deque()
        self._is_due = False

    def call_soon(self, loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
        """Any thread may call this."""
        self._callbacks.append(callback)
        if not self._is_due:
            self._is_due = True
            try:
                loop.call_soon_threadsafe(self._run)
            except RuntimeError:  # The loop has closed, so nobody is listening.
                self._callbacks.clear()

    def _run(self) -> None:
        self._is_due = False  # before counting, or a callback that comes in between would be left behind
        for _ in range(len(self._callbacks)):
            self._callbacks.popleft()()


_wakers = WeakKeyDictionary[asyncio.AbstractEventLoop, _Waker]()


def _count_steps(outputs: Sequence[Output]) -> int:
    """Each step has an output for each completion, so those of one completion are counted."""
    indices = [output[0] for output in outputs if isinstance(output, tuple)]
    return indices.count(indices[0]) if indices else 0
