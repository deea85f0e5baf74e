"""One request's life on the caller's side, for threads and for asyncio alike."""

import queue
from collections.abc import AsyncGenerator, Generator
from dataclasses import dataclass

from moonlet.chat.events import Event
from moonlet.engine.loop import EngineLoop
from moonlet.engine.mailbox import Mailbox
from moonlet.engine.stages.stage import Job, Output, is_last
from moonlet.errors import EngineError


@dataclass(frozen=True)
class Generation:
    """Nothing runs until it is iterated, once. Leaving the iteration early cancels the work."""

    loop: EngineLoop
    job: Job
    interval: float  # of its `Mailbox`

    def events(self) -> Generator[Event, None, None]:
        outputs: queue.SimpleQueue[Output] = queue.SimpleQueue()
        id = self.loop.submit(self.job, outputs.put)
        try:
            while not is_last(output := outputs.get()):
                yield from _events(output)
            yield from _events(output)
        finally:
            self.loop.cancel(id)

    async def steps(self) -> AsyncGenerator[list[Event], None]:
        """The events of each step together."""
        mailbox = Mailbox(self.interval)
        id = self.loop.submit(self.job, mailbox.put)
        try:
            while True:
                for output in await mailbox.collect():
                    yield _events(output)
                    if is_last(output):
                        return
        finally:
            self.loop.cancel(id)


def _events(output: Output) -> list[Event]:
    if isinstance(output, EngineError):
        raise output
    return output
