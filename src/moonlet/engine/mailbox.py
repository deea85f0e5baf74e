"""Carries a request's outputs from the engine's thread to an event loop."""

import asyncio
import contextlib
import math
from collections import deque
from collections.abc import Sequence

from moonlet.engine.outputs import Output
from moonlet.inputs.chat.events import Finish


class Mailbox:
    """Waking the loop takes a core from a CPU's kernels, and all their threads then wait for that one.

    So while at least two steps come in each `interval` of seconds, outputs are collected only once in an interval.
    The first two outputs and the last never wait.
    """

    def __init__(self, interval: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._interval = interval
        self._outputs: deque[Output] = deque()
        self._woken = asyncio.Event()
        self._collected_at = -math.inf
        self._throttled = False

    def put(self, output: Output) -> None:
        """Any thread may call this."""
        self._outputs.append(output)
        is_last = not isinstance(output, tuple) or isinstance(output[1][-1], Finish)
        wake_up_is_due = self._throttled or len(self._outputs) > 1  # from the timer, or from an earlier output
        if is_last or not wake_up_is_due:
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is listening
                self._loop.call_soon_threadsafe(self._woken.set)

    async def collect(self) -> list[Output]:
        """Returns at least one output."""
        if self._throttled:
            timer = self._loop.call_later(self._interval, self._woken.set)
            await self._woken.wait()
            timer.cancel()
        self._throttled = False  # before looking, or an output that comes in between would wake nobody
        while not self._outputs:
            self._woken.clear()
            await self._woken.wait()
        self._woken.clear()

        outputs = [self._outputs.popleft() for _ in range(len(self._outputs))]
        now = self._loop.time()
        self._throttled = now - self._collected_at < self._interval * (_count_steps(outputs) - 0.5)
        self._collected_at = now
        return outputs


def _count_steps(outputs: Sequence[Output]) -> int:
    """Each step has an output for each completion, so those of one completion are counted."""
    indices = [output[0] for output in outputs if isinstance(output, tuple)]
    return indices.count(indices[0]) if indices else 0
