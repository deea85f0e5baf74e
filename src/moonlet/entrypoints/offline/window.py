"""Runs a list of any length from the caller's thread, with only a window of it in the engine."""

import queue
from collections.abc import Callable, Generator
from contextlib import ExitStack

from moonlet.common.errors import MoonletError
from moonlet.engine.engine import Engine
from moonlet.engine.outputs import Output
from moonlet.engine.request import Request
from moonlet.inputs.chat.events import Event, Finish

_MEDIA_BYTES = 2**30  # prepared, in the window

Outcome = tuple[Request, list[list[Event]]] | MoonletError  # with the events of each reply


def run_all(
    engine: Engine, count: int, prepare: Callable[[int], Request]
) -> Generator[tuple[int, Outcome], None, None]:
    """Each request's number and outcome, as they end. Closing the generator cancels the rest, as does Ctrl-C."""
    window = _Window(engine)
    try:
        for number in range(count):
            while window.is_full or not window.ended.empty():
                yield from window.take()
            try:
                window.start(number, prepare(number))
            except MoonletError as error:
                yield number, error
        while window.running:
            yield from window.take()
    finally:
        for _, stack in reversed(window.running.values()):  # those that wait go first, or they would start meanwhile
            stack.close()


class _Window:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._replies, self._media_bytes = engine, 0, 0
        self.running: dict[int, tuple[Request, ExitStack]] = {}
        self.ended: queue.SimpleQueue[tuple[int, Outcome]] = queue.SimpleQueue()

    @property
    def is_full(self) -> bool:
        return self._replies >= self._engine.settings.all_seqs * 2 or self._media_bytes >= _MEDIA_BYTES

    def start(self, number: int, request: Request) -> None:
        gathered, left = [list[Event]() for _ in range(request.n)], request.n

        def put(output: Output) -> None:
            """Waking the caller would take a core from a CPU's kernels, so it is told only of the end."""
            nonlocal left
            if isinstance(output, MoonletError):
                return self.ended.put((number, output))
            index, events = output
            gathered[index] += events
            left -= any(isinstance(event, Finish) for event in events)
            return None if left else self.ended.put((number, (request, gathered)))

        replies = self._engine.replies([request])
        self.running[number] = request, (stack := ExitStack())
        stack.enter_context(replies.running(put))
        self._count(request, 1)

    def take(self) -> Generator[tuple[int, Outcome], None, None]:
        number, outcome = self.ended.get()
        if number in self.running:  # or else another of its replies has failed already
            request, stack = self.running.pop(number)
            stack.close()
            self._count(request, -1)
            yield number, outcome

    def _count(self, request: Request, sign: int) -> None:
        self._replies += sign * request.n
        self._media_bytes += sign * sum(span.item.data.nbytes for span in request.prompt.spans if not span.row)
