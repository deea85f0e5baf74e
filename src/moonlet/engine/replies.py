"""The replies to one caller's requests, for threads and for asyncio alike."""

import queue
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager

from moonlet.common.errors import MoonletError
from moonlet.engine.intake import Intake
from moonlet.engine.mailbox import Mailbox, Shortcut, Step
from moonlet.engine.outputs import CompletionState, Output, OutputProcessor
from moonlet.engine.request import Request
from moonlet.inputs.chat.events import Event, Finish


class Replies:
    """Each request has `n` completions, and they are numbered through all the requests.

    Nothing runs until they are iterated, which can be done once. Leaving the iteration early cancels the work, and so
    does the failure of any completion.
    """

    def __init__(
        self, requests: Sequence[Request], intake: Intake, processor: OutputProcessor, interval: float
    ) -> None:
        """`interval` is the `Mailbox`'s."""
        self.requests = requests
        self._processor = processor
        self._interval = interval
        self._completions: list[CompletionState] = []
        for request in requests:
            for _ in range(request.n):
                writer, guide = intake.writer_and_guide(request)
                first_allowed = guide.allowed() if guide else None
                self._completions.append(CompletionState(len(self), writer, guide, first_allowed, bool(request.voice)))

    def __len__(self) -> int:
        return len(self._completions)

    def scheduled_at(self, index: int) -> float:
        """Returns when a completion that has started was first part of a step, by `time.monotonic`."""
        return self._completions[index].scheduled_at

    def engine_of(self, index: int) -> int:
        """Returns the data-parallel rank that a completion has gone to."""
        return self._completions[index].engine

    def fetched(self, index: int) -> Mapping[str, int]:
        """Returns how many of a started completion's cached tokens came from each slower tier."""
        return self._completions[index].fetched

    def events(self) -> Generator[Event, None, None]:
        """Yields the events of a single completion."""
        outputs: queue.SimpleQueue[Output] = queue.SimpleQueue()
        with self.running(outputs.put):
            while True:
                output = outputs.get()
                if isinstance(output, MoonletError):
                    raise output
                _, events = output
                yield from events
                if _is_final(events):
                    return

    async def steps(self, shortcut: Shortcut | None = None) -> AsyncGenerator[list[Step], None]:
        """Yields the steps that are ready, except for those that the `Mailbox`'s `shortcut` takes."""
        mailbox = Mailbox(self._interval, shortcut)
        unfinished = len(self)
        with self.running(mailbox.put):
            while unfinished:
                outputs = await mailbox.collect()
                steps = [output for output in outputs if isinstance(output, tuple)]
                yield steps
                if len(steps) < len(outputs):
                    raise next(output for output in outputs if isinstance(output, MoonletError))
                unfinished -= sum(_is_final(events) for _, events in steps)

    @contextmanager
    def running(self, put: Callable[[Output], object]) -> Iterator[None]:
        """`put` is called on the engine's thread, so it must be quick."""
        ids: list[int] = []
        for completion in self._completions:
            completion.put = put
        try:
            for request in self.requests:
                ids += self._processor.submit(request, self._completions[len(ids) : len(ids) + request.n])
            yield
        finally:
            self._processor.cancel(ids)


def _is_final(events: Sequence[Event]) -> bool:
    return bool(events) and isinstance(events[-1], Finish)
