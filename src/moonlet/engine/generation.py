"""One request's life on the caller's side, for threads and for asyncio alike."""

import asyncio
import contextlib
import queue
from collections.abc import AsyncGenerator, Generator

from moonlet.chat.events import Event, Token
from moonlet.chat.writer import ReplyWriter
from moonlet.engine.core import Output
from moonlet.engine.worker import Worker
from moonlet.errors import EngineError
from moonlet.runner.runner import Request


class Generation:
    """Nothing runs until it is iterated. Leaving the iteration early cancels the work."""

    def __init__(self, worker: Worker, request: Request, writer: ReplyWriter) -> None:
        self._worker, self.request, self._writer = worker, request, writer
        self._started = False

    def events(self) -> Generator[Event, None, None]:
        outputs: queue.SimpleQueue[Output] = queue.SimpleQueue()
        id = self._worker.submit(self.request, outputs.put)
        try:
            while not self._writer.finished:
                yield from self._read(outputs.get())
        finally:
            self._worker.cancel(id)

    async def steps(self) -> AsyncGenerator[list[Event], None]:
        """The events of each token together."""
        loop, outputs = asyncio.get_running_loop(), asyncio.Queue[Output]()

        def deliver(output: Output) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is listening
                loop.call_soon_threadsafe(outputs.put_nowait, output)

        id = self._worker.submit(self.request, deliver)
        try:
            while not self._writer.finished:
                yield self._read(await outputs.get())
        finally:
            self._worker.cancel(id)

    def _read(self, output: Output) -> list[Event]:
        if isinstance(output, EngineError):
            raise output
        sample = output.sample
        start = [] if self._started else [self._writer.start(output.cached_tokens, sample.prompt_logprobs)]
        self._started = True
        return [*start, *self._writer.add(Token(sample.token, sample.logprobs), output.end)]
