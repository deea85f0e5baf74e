"""The front's side of running sequences. Tokens become events, and the core is told what a grammar allows next."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from moonlet.common.errors import EngineError, MoonletError
from moonlet.engine.calls import CoreCalls
from moonlet.engine.messages import (
    Abort,
    AddRequest,
    AddSpeechText,
    Command,
    EngineCoreOutputs,
    SetAllowedTokens,
    Stats,
)
from moonlet.engine.provenance import Provenance
from moonlet.engine.request import Request
from moonlet.engine.stages.stage import failure
from moonlet.inputs.chat.events import Event, Finish, Token
from moonlet.inputs.chat.guide import Allowed, Guide
from moonlet.inputs.chat.writer import ReplyWriter

FIRST_WEIGHT_VERSION = "default"

# The core waits for each guide before it samples. A guide that takes longer than this for a token, on average, is
# moved to another thread, and its sequence sits out the steps that it misses.
_GUIDE_SECONDS = 0.001
_GUIDE_MAX_OVERRUN = 0.025  # seconds over that average, in all. Most grammars have a few slow states

# A completion's index with its next events, or an error that ends all completions of the call.
Output = tuple[int, list[Event]] | MoonletError


@dataclass(eq=False)
class CompletionState:
    index: int  # among the completions that share `put`
    writer: ReplyWriter
    guide: Guide | None
    first_allowed: Allowed | None  # what the guide allows as the first token
    spoken: bool
    put: Callable[[Output], object] = field(init=False)
    scheduled_at: float = 0
    fetched: Mapping[str, int] = field(default_factory=dict)  # cached tokens that came from each slower tier
    text_finish: Finish | None = None  # held back while the speech goes on
    guide_overrun: float = 0
    engine: int = 0  # the data-parallel rank that generates it
    provenance: Provenance = field(default_factory=Provenance)


class OutputProcessor:
    """The completions need no lock: the thread that pops one from the dictionary sends its final event."""

    send: Callable[[Command], object]  # set once the core is there

    def __init__(self) -> None:
        self.stats = Stats()
        self.stopped: EngineError | None = None
        self.calls = CoreCalls(lambda command: self.send(command))
        # It changes only while no core has a step under way, or by a new label.
        self.weight_version = FIRST_WEIGHT_VERSION
        self._completions: dict[int, CompletionState] = {}
        # Each step looks every id up in several dictionaries, which is fastest for small, consecutive numbers.
        self._next_id = 0
        self._id_lock = threading.Lock()
        threads = max(1, (os.cpu_count() or 1) // 4)
        self._slow_guides = ThreadPoolExecutor(threads, "moonlet-guide", _lower_priority)

    def submit(self, request: Request, completions: Sequence[CompletionState]) -> range:
        """Returns the ids of the request's sequences."""
        ids = self.new_ids(len(completions))
        self._completions.update(zip(ids, completions, strict=True))
        if self.stopped:
            self._fail(ids, self.stopped)
            return ids
        if request.script:
            for completion in completions:
                _finish_without_text(completion)
        self.send(AddRequest(ids, request.for_core(), [completion.first_allowed for completion in completions]))
        return ids

    def new_ids(self, count: int) -> range:
        with self._id_lock:
            ids = range(self._next_id, self._next_id + count)
            self._next_id = ids.stop
        return ids

    def assign_engine(self, ids: Iterable[int], engine: int) -> None:
        for id in ids:
            completion = self._completions.get(id)
            if completion:
                completion.engine = engine

    def cancel(self, ids: Iterable[int]) -> None:
        running = [id for id in ids if self._completions.pop(id, None)]
        if running:
            self.send(Abort(running))

    def stop(self, reason: EngineError) -> None:
        self.stopped = self.stopped or reason
        self._fail(list(self._completions), self.stopped)
        self.calls.stop(self.stopped)

    def deliver(self, outputs: EngineCoreOutputs) -> None:
        self.stats = outputs.stats or self.stats
        if outputs.weight_version is not None:
            self.weight_version = outputs.weight_version
        for id, engine in outputs.engines.items():
            self.assign_engine([id], engine)
        for id, token in outputs.tokens.items():
            completion = self._completions.get(id)
            if completion and not completion.writer.finished:
                try:
                    self._add_token(id, completion, token, outputs)
                except Exception as error:
                    self._abort(id, error)
        for id, sound in outputs.sounds.items():
            completion = self._completions.pop(id, None) if sound.last else self._completions.get(id)
            if completion:
                events: list[Event] = [sound.audio] if sound.audio else []
                if sound.last and completion.text_finish:
                    events.append(completion.text_finish)
                completion.put((completion.index, events))
        for id, cause in outputs.failures.items():
            self._fail([id], cause)
        for id in outputs.aborted:
            self._end_early(id)
        if outputs.replies:
            self.calls.settle(outputs.replies)

    def _end_early(self, id: int) -> None:
        """The completion keeps what it has so far."""
        completion = self._completions.pop(id, None)
        self.send(Abort([id]))  # The router and the talker have yet to hear of it.
        if completion:
            events: list[Event] = completion.writer.abort() if not completion.text_finish else [completion.text_finish]
            completion.put((completion.index, completion.provenance.added_to(events)))

    def _add_token(self, id: int, completion: CompletionState, token: int, outputs: EngineCoreOutputs) -> None:
        writer = completion.writer
        events: list[Event] = []
        if id in outputs.prefilled:
            prefilled = outputs.prefilled[id]
            completion.scheduled_at = prefilled.scheduled_at
            completion.fetched = prefilled.fetched
            events += writer.start(prefilled.cached_tokens, prefilled.prompt_logprobs)
        if not writer.finished:
            events += writer.add(Token(token, outputs.logprobs.get(id)))
            completion.provenance.add_token(self.weight_version)
        if id in outputs.routed_experts:
            completion.provenance.routed_experts.append(outputs.routed_experts[id])
        if writer.finished:
            events = completion.provenance.added_to(events)

        if completion.spoken:
            self.send(AddSpeechText(id, writer.take_answer_tokens(), writer.finished))
            if isinstance(events[-1], Finish):
                completion.text_finish = events[-1]
                events.pop()
        elif writer.finished:
            self.cancel([id])  # the core does not know of stop strings
        completion.put((completion.index, events))

        if not completion.guide or writer.finished:
            return
        preferred = id in outputs.preferred
        if completion.guide_overrun < _GUIDE_MAX_OVERRUN:
            self._advance_guide(id, completion, token, preferred)
        else:
            self.send(SetAllowedTokens(id, None))
            self._slow_guides.submit(self._advance_guide, id, completion, token, preferred)

    def _advance_guide(self, id: int, completion: CompletionState, token: int, preferred: bool) -> None:
        if id not in self._completions:
            return
        assert completion.guide
        started = time.thread_time()
        try:
            completion.guide.advance(token, preferred)
            allowed = completion.guide.allowed()
        except Exception as error:
            self._abort(id, error)
            return
        seconds = time.thread_time() - started
        completion.guide_overrun = max(0, completion.guide_overrun + seconds - _GUIDE_SECONDS)
        self.send(SetAllowedTokens(id, allowed))

    def _abort(self, id: int, error: Exception) -> None:
        self.send(Abort([id]))
        self._fail([id], error if isinstance(error, MoonletError) else failure(error))

    def _fail(self, ids: Iterable[int], error: MoonletError) -> None:
        for id in ids:
            completion = self._completions.pop(id, None)
            if completion:
                completion.put(error)


def _finish_without_text(completion: CompletionState) -> None:
    """A request with a script is only spoken, so the text model sends no token that would start and finish it."""
    start, finish = completion.writer.start(0, ())
    assert isinstance(finish, Finish)
    completion.scheduled_at = time.monotonic()
    completion.text_finish = replace(finish, reason="stop")
    completion.put((completion.index, [start]))


def _lower_priority() -> None:
    """A thread that takes a core from a CPU's kernels holds up all of them. Only Linux gives threads priorities."""
    if sys.platform == "linux":
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), min(19, os.nice(0) + 10))
