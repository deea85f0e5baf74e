"""The first stage: prompts go in and tokens come out. It drives the scheduler and the executor."""

import hashlib
from array import array
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from moonlet.cache.hashing import MediaSpan, TokenPageKeys, cache_namespace
from moonlet.common.sampling import Logprobs
from moonlet.engine.messages import AddRequest, EngineCoreOutputs, PrefillResult, SetAllowedTokens
from moonlet.engine.request import EngineCoreRequest
from moonlet.engine.stages.speech import SpeechStage
from moonlet.engine.stages.stage import failure
from moonlet.inputs.chat.guide import Allowed
from moonlet.inputs.prompt import Prompt
from moonlet.kernels.interface import PAGE_SIZE
from moonlet.scheduler.output import ModelOutput, SchedulerOutput
from moonlet.scheduler.scheduler import Scheduler
from moonlet.scheduler.sequence import Sequence
from moonlet.worker.executor import Executor
from moonlet.worker.sampler import Sampler
from moonlet.worker.sequence_state import SequenceState
from moonlet.worker.step_builder import PendingStep


@dataclass(eq=False)
class _Completion:
    """One of a request's `n` completions."""

    request: EngineCoreRequest
    index: int
    sequence: Sequence
    page_keys: TokenPageKeys
    first_allowed: Allowed | None  # It is None if the completion has no grammar.
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    siblings: list["_Completion"] = field(default_factory=list)  # They wait for this one to compute their prompt.
    has_output: bool = False


class _Step(NamedTuple):
    scheduled: SchedulerOutput
    pending: PendingStep


class TextStage:
    expects_follow_ups = True  # Without them, a state is saved only where prompts have been seen to branch.

    def __init__(self, scheduler: Scheduler, executor: Executor, speech: SpeechStage | None) -> None:
        self.scheduler = scheduler
        self.executor = executor
        self.sequences: dict[int, _Completion] = {}
        self.awaiting_grammar: set[int] = set()  # The front has yet to say which tokens may follow their last.
        self.paused = False  # The steps under way are finished, and no other is begun.
        self._speech = speech
        self._executed: deque[_Step] = deque()  # These are not sampled yet.
        self._sampled: _Step | None = None  # It is not read yet.

    @property
    def holds_its_pages(self) -> bool:
        """Whether the steps under way have kept their pages. Draft models and media states write to them late."""
        ids = (chunk.sequence_id for step in self._executed for chunk in step.scheduled.chunks)
        return all(id in self.sequences and self.sequences[id].sequence.allocation for id in ids)

    def add(self, command: AddRequest) -> None:
        """Only the first completion starts now. The others then find the prompt in the prefix cache."""
        request = command.request
        media = _media_spans(request.prompt)
        completions = [
            self._new_completion(request, index, id, allowed, media)
            for index, (id, allowed) in enumerate(zip(command.ids, command.allowed, strict=True))
        ]
        completions[0].siblings = completions[1:]
        self._start(completions[0])
        self.sequences.update(zip(command.ids, completions, strict=True))

    def set_allowed_tokens(self, command: SetAllowedTokens) -> None:
        allowed = command.allowed
        self.awaiting_grammar.discard(command.id)
        self.scheduler.set_allowed_tokens(
            command.id, paused=allowed is None, forced_tokens=allowed.forced if allowed else ()
        )
        self.executor.set_allowed_tokens(command.id, allowed)

    def remove(self, id: int) -> None:
        """If the sequence has siblings that wait for it, the front ends those too."""
        self.awaiting_grammar.discard(id)
        self.sequences.pop(id, None)
        self.scheduler.remove(id)
        self.executor.remove_sequence(id)

    def step(self) -> Iterator[EngineCoreOutputs]:
        """A CPU schedules, executes, samples and reads a step, in that order.

        A GPU executes this step while the last is read. Its sampling must wait for that, because penalties and
        grammars depend on the last token. A sequence that turns out to have ended wastes its rows of one step.
        """
        scheduled = SchedulerOutput([], 0, 0) if self.paused else self.scheduler.schedule()
        if scheduled.chunks:
            self._executed.append(self._execute(scheduled))
        if self._sampled:
            step = self._sampled
            self._sampled = None
            yield from self._read(step)

        pipeline_is_full = len(self._executed) == self.executor.max_steps_in_flight
        if self._executed and (pipeline_is_full or not scheduled.chunks):
            step = self._sample(self._executed.popleft())
            if not self.executor.can_overlap(step.pending):
                yield from self._read(step)
                return
            self.scheduler.add_placeholders(step.scheduled, self.executor.sampled_ids(step.pending))
            self._sampled = step
        if self._executed or self._sampled:
            yield EngineCoreOutputs()

    def _execute(self, scheduled: SchedulerOutput) -> _Step:
        try:
            return _Step(scheduled, self.executor.execute(scheduled))
        except Exception as error:
            return _failed(scheduled, error)

    def _sample(self, step: _Step) -> _Step:
        try:
            self.executor.sample(step.pending)
        except Exception as error:
            return _failed(step.scheduled, error)
        return step

    def _read(self, step: _Step) -> Iterator[EngineCoreOutputs]:
        while True:
            try:
                result = self.executor.read(step.pending)
            except Exception as error:
                result = _failed(step.scheduled, error).pending.output
            new_tokens = self.scheduler.update(step.scheduled, result)
            yield from self._outputs(new_tokens, result)
            if not result.partial:
                return
            step = self._sample(step)

    def _outputs(self, new_tokens: dict[int, list[int]], result: ModelOutput) -> list[EngineCoreOutputs]:
        """An `EngineCoreOutputs` has at most one token for a sequence, so accepted draft tokens make several."""
        for id, logprobs in result.prompt_logprobs.items():
            if id in self.sequences:
                self.sequences[id].prompt_logprobs += logprobs

        outputs = [EngineCoreOutputs(preferred=result.preferred, routed_experts=result.routed_experts)]
        for id, tokens in new_tokens.items():
            completion = self.sequences[id]
            if not completion.has_output:
                try:
                    outputs[0].prefilled[id] = self._end_prefill(completion, result)
                except Exception as error:
                    result.errors[id] = error
                    continue
            outputs[0].tokens[id] = tokens[0]
            if len(tokens) > 1:
                outputs += [EngineCoreOutputs() for _ in range(len(outputs), len(tokens))]
                for later, token in zip(outputs[1:], tokens[1:], strict=False):
                    later.tokens[id] = token
            if id in result.logprobs:
                for own, token_logprobs in zip(outputs, result.logprobs[id][: len(tokens)], strict=False):
                    own.logprobs[id] = token_logprobs
            if completion.sequence.finished and id not in result.errors:
                self.remove(id)
            elif completion.first_allowed:
                self.awaiting_grammar.add(id)
        for id, cause in result.errors.items():
            if id in self.sequences:
                outputs[-1].failures[id] = failure(cause)
                self.remove(id)
        return outputs

    def _end_prefill(self, completion: _Completion, result: ModelOutput) -> PrefillResult:
        request = completion.request
        sequence = completion.sequence
        completion.has_output = True
        for sibling in completion.siblings:
            if sibling.sequence.id in self.sequences:
                sibling.page_keys.copy_from(completion.page_keys, sibling.sequence.num_tokens)
                sibling.prompt_logprobs = completion.prompt_logprobs
                self._start(sibling)
        completion.siblings = []
        if self._speech and request.voice:
            media_states = result.media_states[sequence.id]
            self._speech.add(sequence.id, request, completion.index, media_states, completion.page_keys)
        return PrefillResult(
            sequence.num_cached_tokens, completion.prompt_logprobs, sequence.scheduled_at, sequence.loaded_tokens
        )

    def _new_completion(
        self, request: EngineCoreRequest, index: int, id: int, allowed: Allowed | None, media: list[MediaSpan]
    ) -> _Completion:
        params = request.params
        tokens = array("i", request.prompt.tokens[: request.read_until])
        lookahead = 1 if self.executor.worker.draft else 0  # A draft model caches each state with the next token.
        page_keys = TokenPageKeys(
            tokens,
            self.scheduler.limits.page_size,
            cache_namespace(request.tenant, request.cache_salt),
            media,
            lookahead,
        )
        sequence = Sequence(
            id,
            len(tokens),
            page_keys,
            tokens,
            media,
            tenant=request.tenant,
            priority=params.priority,
            max_length=len(tokens) + (params.max_tokens or 0),
            stop_tokens=request.stop_tokens,
            reuses_prefix=index > 0 or params.prompt_logprobs is None,
            branch_points=_branch_points(request.prompt, len(tokens), lookahead) if self.expects_follow_ups else (),
            may_be_continued=self.expects_follow_ups,
            has_grammar=allowed is not None,
        )
        return _Completion(request, index, sequence, page_keys, allowed)

    def _start(self, completion: _Completion) -> None:
        request = completion.request
        sampler = Sampler(request.params, request.rules, request.seed(completion.index), request.prompt.tokens)
        sampler.allowed = completion.first_allowed
        if request.adapter and request.adapter.changes_head:
            sampler.favours_unlikely_tokens = True  # as the base model rates them
        state = SequenceState(
            request.prompt,
            completion.sequence.num_tokens,
            sampler,
            cache_namespace(request.tenant, request.cache_salt),
            logprobs=request.params.logprobs,
            prompt_logprobs=request.params.prompt_logprobs if completion.index == 0 else None,
            wants_media_states=bool(request.voice),
            # The device would otherwise take a state past the end of its reply, before the host has seen that end.
            undraftable=request.stop_tokens if self.scheduler.limits.layout.state_pages else frozenset(),
            adapter_id=request.adapter.id if request.adapter else 0,
        )
        self.scheduler.add(completion.sequence)
        self.executor.add_sequence(completion.sequence.id, state)


def _failed(scheduled: SchedulerOutput, error: Exception) -> _Step:
    """The error is no one request's fault, so it ends all of the step's sequences. The next step may well work."""
    errors: dict[int, Exception] = dict.fromkeys((chunk.sequence_id for chunk in scheduled.chunks), failure(error))
    return _Step(scheduled, PendingStep(ModelOutput(errors=errors)))


def _branch_points(prompt: Prompt, num_tokens: int, lookahead: int) -> list[int]:
    """The same prompt may come again, or serve the other completions, so there is always a point near its end."""
    points = [point - lookahead for point in prompt.branch_points if point - lookahead < num_tokens]
    if not points or max(points) + PAGE_SIZE < num_tokens:
        points.append(num_tokens - 1)
    return points


def _media_spans(prompt: Prompt) -> list[MediaSpan]:
    spans = []
    for span in prompt.spans:
        digest = span.item.digest
        if prompt.positions is not None:  # The same frames at another pace have other positions, and so other keys.
            digest = hashlib.sha256(digest + prompt.positions[span.start : span.stop].tobytes()).digest()
        cost = 0 if span.row else span.item.cost
        spans.append(MediaSpan(span.start, span.stop, digest, cost, span.item.bidirectional))
    return spans
