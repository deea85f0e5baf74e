"""Carries a request's outputs from the engine's thread to an event loop."""

import asyncio
import contextlib
import math
from collections import deque

from moonlet.engine.outputs import Output
from moonlet.inputs.chat.events import Finish


class Mailbox:
    """Waking the loop takes a core from a CPU's kernels, and all their threads then wait for that one.

    So while steps come at least twice in an `interval` of seconds, they are collected only that often.
    The first two and the last never wait.
    """

    def __init__(self, interval: float) -> None:
        self._loop, self._interval = asyncio.get_running_loop(), interval
        self._outputs: deque[Output] = deque()
        self._woken = asyncio.Event()
        self._collected_at, self._resting = -math.inf, False

    def put(self, output: Output) -> None:
        """From any thread."""
        self._outputs.append(output)
        last = not isinstance(output, tuple) or isinstance(output[1][-1], Finish)
        if last or not (self._resting or len(self._outputs) > 1):  # else it will be collected with an earlier one
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is listening
                self._loop.call_soon_threadsafe(self._woken.set)

    async def collect(self) -> list[Output]:
        """At least one output."""
        if self._resting:
            timer = self._loop.call_later(self._interval, self._woken.set)
            await self._woken.wait()
            timer.cancel()
        self._resting = False  # before looking, or an output that comes in between would wake nobody
        while not self._outputs:
            self._woken.clear()
            await self._woken.wait()
        self._woken.clear()
        outputs, now = [self._outputs.popleft() for _ in range(len(self._outputs))], self._loop.time()
        replies = [output[0] for output in outputs if isinstance(output, tuple)]
        steps = replies.count(replies[0]) if replies else 0
        self._resting = now - self._collected_at < self._interval * (steps - 0.5)
        self._collected_at = now
        return outputs
