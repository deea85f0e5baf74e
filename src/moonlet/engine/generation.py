"""One request's life on the caller's side, for threads and for asyncio alike."""

import asyncio
import contextlib
import queue
from collections.abc import AsyncGenerator, Generator
from dataclasses import dataclass

from moonlet.chat.events import Event
from moonlet.engine.stage import Job, Output, is_last
from moonlet.engine.worker import Worker
from moonlet.errors import EngineError


@dataclass(frozen=True)
class Generation:
    """Nothing runs until it is iterated, once. Leaving the iteration early cancels the work."""

    worker: Worker
    job: Job

    def events(self) -> Generator[Event, None, None]:
        outputs: queue.SimpleQueue[Output] = queue.SimpleQueue()
        id = self.worker.submit(self.job, outputs.put)
        try:
            while not is_last(output := outputs.get()):
                yield from _events(output)
            yield from _events(output)
        finally:
            self.worker.cancel(id)

    async def steps(self) -> AsyncGenerator[list[Event], None]:
        """The events of each step together."""
        loop, outputs = asyncio.get_running_loop(), asyncio.Queue[Output]()

        def deliver(output: Output) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is listening
                loop.call_soon_threadsafe(outputs.put_nowait, output)

        id = self.worker.submit(self.job, deliver)
        try:
            while not is_last(output := await outputs.get()):
                yield _events(output)
            yield _events(output)
        finally:
            self.worker.cancel(id)


def _events(output: Output) -> list[Event]:
    if isinstance(output, EngineError):
        raise output
    return output
