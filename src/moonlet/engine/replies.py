"""The replies to a caller's requests, for threads and for asyncio alike."""

import queue
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager

from moonlet.common.errors import MoonletError
from moonlet.engine.intake import Intake
from moonlet.engine.mailbox import Mailbox
from moonlet.engine.outputs import OpenReply, Output, OutputProcessor
from moonlet.engine.request import Request
from moonlet.inputs.chat.events import Event, Finish


class Replies:
    """They are numbered through all the requests. Nothing runs until they are iterated, once.

    Leaving the iteration early cancels the work, and so does the failure of any of them.
    """

    def __init__(
        self, requests: Sequence[Request], intake: Intake, processor: OutputProcessor, interval: float
    ) -> None:
        self.requests, self._processor, self._interval = requests, processor, interval
        self._replies: list[OpenReply] = []
        for request in requests:
            for _ in range(request.n):
                writer, guide = intake.writer_and_guide(request)
                allowed = guide.allowed() if guide else None
                self._replies.append(OpenReply(len(self), writer, guide, allowed, bool(request.voice)))

    def __len__(self) -> int:
        return len(self._replies)

    def scheduled_at(self, index: int) -> float:
        """When a reply that has started was first part of a step, by `time.monotonic`."""
        return self._replies[index].scheduled_at

    def engine_of(self, index: int) -> int:
        """The data-parallel rank that a reply has gone to."""
        return self._replies[index].engine

    def fetched(self, index: int) -> Mapping[str, int]:
        """Of the cached tokens of a reply that has started, those that came from each slower tier."""
        return self._replies[index].fetched

    def events(self) -> Generator[Event, None, None]:
        """For a single reply."""
        outputs: queue.SimpleQueue[Output] = queue.SimpleQueue()
        with self.running(outputs.put):
            events: list[Event] = []
            while not (events and isinstance(events[-1], Finish)):
                if isinstance(output := outputs.get(), MoonletError):
                    raise output
                yield from (events := output[1])

    async def steps(self) -> AsyncGenerator[list[tuple[int, list[Event]]], None]:
        """Each reply's events, a step at a time, and the steps that are ready together."""
        mailbox, running = Mailbox(self._interval), len(self)
        with self.running(mailbox.put):
            while running:
                outputs = await mailbox.collect()
                yield (steps := [output for output in outputs if isinstance(output, tuple)])
                if len(steps) < len(outputs):
                    raise next(output for output in outputs if isinstance(output, MoonletError))
                running -= sum(isinstance(events[-1], Finish) for _, events in steps)

    @contextmanager
    def running(self, put: Callable[[Output], object]) -> Iterator[None]:
        """`put` is called on the engine's thread, so it must be quick."""
        ids: list[int] = []
        for reply in self._replies:
            reply.put = put
        try:
            for request in self.requests:
                ids += self._processor.submit(request, self._replies[len(ids) : len(ids) + request.n])
            yield
        finally:
            self._processor.cancel(ids)
