"""The front's side of the replies under way: tokens become events, and guides and speech are told what follows."""

import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from moonlet.common.errors import EngineError, MoonletError
from moonlet.engine.messages import Abort, Add, Command, Outputs, Say, Stats, Steer
from moonlet.engine.request import Request
from moonlet.engine.stages.stage import failure
from moonlet.inputs.chat.events import Event, Finish, Token
from moonlet.inputs.chat.guide import Allowed, Guide
from moonlet.inputs.chat.writer import ReplyWriter

# The core waits for guides, so one that takes more than this for a token, on average, is moved to another thread.
_STEERING_SECONDS = 0.001
_STEERING_DEBT = 0.025  # how far it may go over before that. Most grammars have a few dear states

Output = tuple[int, list[Event]] | MoonletError  # a reply's number with its next events, or the end of all of them


@dataclass(eq=False)
class OpenReply:
    index: int  # among those that share `put`
    writer: ReplyWriter
    guide: Guide | None
    allowed: Allowed | None  # of its first token
    spoken: bool
    put: Callable[[Output], object] = print
    scheduled_at: float = 0
    fetched: Mapping[str, int] = field(default_factory=dict)
    finish: Finish | None = None  # of the text, while the speech goes on
    debt: float = 0
    engine: int = 0  # the data-parallel rank that writes it


class OutputProcessor:
    """Without locks: whoever takes a reply out of the dictionary has the last word to it."""

    send: Callable[[Command], object]  # set once the core is there

    def __init__(self) -> None:
        self.stats = Stats()
        self.stopped: EngineError | None = None
        self._replies: dict[int, OpenReply] = {}
        self._ids = itertools.count(0, 2**32)  # room for any request's replies
        self._steering = ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 4), "moonlet-guide", _give_way)

    def submit(self, request: Request, replies: Sequence[OpenReply]) -> range:
        ids = range(first := next(self._ids), first + len(replies))
        self._replies.update(zip(ids, replies, strict=True))
        if self.stopped:
            self._fail(ids, self.stopped)
        else:
            for reply in replies if request.script else ():
                start, finish = reply.writer.start(0, ())
                assert isinstance(finish, Finish)
                reply.scheduled_at, reply.finish = time.monotonic(), replace(finish, reason="stop")
                reply.put((reply.index, [start]))
            self.send(Add(ids, replace(request, conversation=None), [reply.allowed for reply in replies]))
        return ids

    def place(self, ids: Iterable[int], engine: int) -> None:
        for id in ids:
            if reply := self._replies.get(id):
                reply.engine = engine

    def cancel(self, ids: Iterable[int]) -> None:
        if left := [id for id in ids if self._replies.pop(id, None)]:
            self.send(Abort(left))

    def stop(self, reason: EngineError) -> None:
        self.stopped = self.stopped or reason
        self._fail([*self._replies], self.stopped)

    def deliver(self, outputs: Outputs) -> None:
        self.stats = outputs.stats or self.stats
        for id, token in outputs.tokens.items():
            if (reply := self._replies.get(id)) and not reply.writer.finished:
                try:
                    self._write(id, reply, token, outputs)
                except Exception as error:
                    self._abort(id, error)
        for id, sound in outputs.sounds.items():
            if reply := self._replies.pop(id, None) if sound.last else self._replies.get(id):
                events = sound.audio, reply.finish if sound.last else None
                reply.put((reply.index, [event for event in events if event]))
        for id, cause in outputs.failures.items():
            self._fail([id], cause)

    def _write(self, id: int, reply: OpenReply, token: int, outputs: Outputs) -> None:
        writer, events = reply.writer, list[Event]()
        if prefilled := outputs.prefilled.get(id):
            reply.scheduled_at, reply.fetched = prefilled.scheduled_at, prefilled.fetched
            events += writer.start(prefilled.cached_tokens, prefilled.prompt_logprobs)
        if not writer.finished:
            events += writer.add(Token(token, outputs.logprobs.get(id)))
        if reply.spoken:
            self.send(Say(id, writer.take_answer_tokens(), writer.finished))
            if isinstance(last := events[-1], Finish):
                reply.finish, events = last, events[:-1]
        elif writer.finished:
            self.cancel([id])  # the core does not know of stop strings
        reply.put((reply.index, events))

        if reply.guide and not writer.finished:
            if reply.debt < _STEERING_DEBT:
                self._steer(id, reply, reply.guide, token, id in outputs.preferred)
            else:
                self.send(Steer(id, None))
                self._steering.submit(self._steer, id, reply, reply.guide, token, id in outputs.preferred)

    def _steer(self, id: int, reply: OpenReply, guide: Guide, token: int, preferred: bool) -> None:
        if id not in self._replies:
            return
        started = time.thread_time()
        try:
            guide.advance(token, preferred)
            allowed = guide.allowed()
        except Exception as error:
            self._abort(id, error)
        else:
            reply.debt = max(0, reply.debt + time.thread_time() - started - _STEERING_SECONDS)
            self.send(Steer(id, allowed))

    def _abort(self, id: int, error: Exception) -> None:
        self.send(Abort([id]))
        self._fail([id], error if isinstance(error, MoonletError) else failure(error))

    def _fail(self, ids: Iterable[int], error: MoonletError) -> None:
        for id in ids:
            if reply := self._replies.pop(id, None):
                reply.put(error)


def _give_way() -> None:
    """A thread that takes a core from a CPU's kernels holds up all of them. Only Linux gives threads priorities."""
    if sys.platform == "linux":
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), min(19, os.nice(0) + 10))
