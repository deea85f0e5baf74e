"""Runs a list of any length from the caller's thread, with only a window of its requests in the engine."""

import queue
from collections.abc import Callable, Generator
from contextlib import ExitStack

from moonlet.common.errors import MoonletError
from moonlet.engine.engine import Engine
from moonlet.engine.outputs import Output
from moonlet.engine.request import Request
from moonlet.inputs.chat.events import Event, Finish

_MEDIA_BYTES = 2**30  # the most prepared media that the window holds

# A request with the events of each of its completions, or else its error.
Outcome = tuple[Request, list[list[Event]]] | MoonletError


def run_all(
    engine: Engine, count: int, prepare: Callable[[int], Request]
) -> Generator[tuple[int, Outcome], None, None]:
    """Yields each request's number and outcome as it ends. Closing the generator cancels the rest, as does Ctrl-C."""
    window = _RequestWindow(engine)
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
        # The latest are cancelled first, or they would start when the earlier ones make room.
        for _, cancellation in reversed(window.running.values()):
            cancellation.close()


class _RequestWindow:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._num_completions = 0
        self._media_bytes = 0
        self.running: dict[int, tuple[Request, ExitStack]] = {}
        self.ended: queue.SimpleQueue[tuple[int, Outcome]] = queue.SimpleQueue()

    @property
    def is_full(self) -> bool:
        return self._num_completions >= self._engine.settings.all_seqs * 2 or self._media_bytes >= _MEDIA_BYTES

    def start(self, number: int, request: Request) -> None:
        gathered: list[list[Event]] = [[] for _ in range(request.n)]
        unfinished = request.n

        def put(output: Output) -> None:
            """Waking the caller would take a core from a CPU's kernels, so it is told only of the end."""
            nonlocal unfinished
            if isinstance(output, MoonletError):
                self.ended.put((number, output))
                return
            index, events = output
            gathered[index] += events
            if any(isinstance(event, Finish) for event in events):
                unfinished -= 1
                if not unfinished:
                    self.ended.put((number, (request, gathered)))

        replies = self._engine.replies([request])
        cancellation = ExitStack()
        self.running[number] = request, cancellation
        cancellation.enter_context(replies.running(put))
        self._num_completions += request.n
        self._media_bytes += _media_bytes(request)

    def take(self) -> Generator[tuple[int, Outcome], None, None]:
        number, outcome = self.ended.get()
        if number not in self.running:  # another of its completions has already failed
            return
        request, cancellation = self.running.pop(number)
        cancellation.close()
        self._num_completions -= request.n
        self._media_bytes -= _media_bytes(request)
        yield number, outcome


def _media_bytes(request: Request) -> int:
    """An item with several spans is counted at its first."""
    return sum(span.item.data.nbytes for span in request.prompt.spans if not span.row)
