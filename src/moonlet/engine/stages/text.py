"""The first stage: prompts in, tokens out."""

from collections import deque
from collections.abc import Callable, Iterator

from moonlet.engine.messages import Add, Outputs, Prefilled, Steer
from moonlet.engine.stages.stage import failure
from moonlet.engine.stages.talker import TalkerStage
from moonlet.scheduler.scheduler import Scheduler
from moonlet.worker.runner import InFlightStep, Runner
from moonlet.worker.sampler import Sampler
from moonlet.worker.text_sequence import TextSequence


class TextStage:
    def __init__(self, scheduler: Scheduler[TextSequence], runner: Runner, talker: TalkerStage | None) -> None:
        self.scheduler, self.runner, self._talker = scheduler, runner, talker
        self._lookahead = min(1, runner.executor.tapped)  # a draft's cache pairs each state with the next token
        self.sequences: dict[int, TextSequence] = {}
        self.unsteered: set[int] = set()  # the guided replies whose last token the front has yet to answer
        self._siblings: dict[int, list[TextSequence]] = {}  # they wait for this sequence to read their prompt
        self._started: deque[InFlightStep] = deque()
        self._sampled: InFlightStep | None = None

    @property
    def settled(self) -> bool:
        """Whether the steps under way have kept their pages. A draft, and the states of media, write to them late."""
        return all(chunk.pages is chunk.sequence.pages for flight in self._started for chunk in flight.chunks)

    def add(self, command: Add) -> None:
        request, sequences = command.request, []
        prompt, tokens, params = request.prompt, request.prompt.tokens[: request.read_until], request.params
        for index, (id, allowed) in enumerate(zip(command.ids, command.allowed, strict=True)):
            sampler = Sampler(params, request.rules, request.seed(index), prompt.tokens)
            sequence = TextSequence(id, prompt, tokens, params, sampler, request.stop_tokens, request.cache_salt)
            sampler.allowed, sequence.voice, sequence.lookahead = allowed, request.voice, self._lookahead
            sequences.append(sequence)
        first, *siblings = sequences
        if params.prompt_logprobs is not None:
            first.score_prompt()
        self.sequences |= {sequence.id: sequence for sequence in sequences}
        self._siblings[first.id] = siblings
        self.scheduler.add(first)

    def steer(self, command: Steer) -> None:
        self.unsteered.discard(command.id)
        if sequence := self.sequences.get(command.id):
            sequence.sampler.allowed, sequence.held = command.allowed, command.allowed is None

    def remove(self, id: int) -> None:
        self.unsteered.discard(id)
        self._siblings.pop(id, None)  # the front ends them too
        if sequence := self.sequences.pop(id, None):
            self.scheduler.remove(sequence)

    def step(self) -> Iterator[Outputs]:
        """A GPU works on this step while the last is read and steered. Its draw must wait for that, since
        penalties and grammars depend on the last token. A reply that turns out to have ended wastes one row.
        """
        if self.runner.speculator:
            self.runner.speculator.plan(self.scheduler)
        if chunks := self.scheduler.schedule():
            self._started.append(_tried(self.runner.start, InFlightStep(chunks)))
        if self._sampled:
            flight, self._sampled = self._sampled, None
            yield self._read(flight)
        if self._started and (not chunks or len(self._started) == self.runner.executor.depth):
            flight = _tried(self.runner.sample, self._started.popleft())
            if not self.runner.overlaps:
                yield self._read(flight)
                while flight.unconcluded:
                    yield self._read(_tried(self.runner.verify, flight))
                return
            self._sampled = flight
        if self._started or self._sampled:
            yield Outputs()

    def _read(self, flight: InFlightStep) -> Outputs:
        tokens, logprobs = self.runner.read(flight)
        outputs = Outputs(logprobs=logprobs)
        for chunk in flight.chunks:
            if chunk.sequence not in flight.failures:
                self.scheduler.complete(chunk)
        for (sequence, _, stop, _, _, _), token in zip(flight.drawn, tokens, strict=False):
            if not sequence.ended:
                try:
                    self._accept(sequence, stop, token, outputs)
                except Exception as error:
                    flight.failures[sequence] = error
        outputs.failures = {sequence.id: failure(error) for sequence, error in flight.failures.items()}
        return outputs

    def _accept(self, sequence: TextSequence, position: int, token: int, outputs: Outputs) -> None:
        id, sampler = sequence.id, sequence.sampler
        sampler.accept(token)
        sequence.tokens[position] = token
        if position == sequence.prompt_length:
            outputs.prefilled[id] = self._prefilled(sequence)
        outputs.tokens[id] = token
        if token in sequence.stop_tokens or position + 1 >= sequence.max_length:
            self.remove(id)
        elif sampler.allowed:
            self.unsteered.add(id)
            if sampler.preferred:
                outputs.preferred.add(id)

    def _prefilled(self, sequence: TextSequence) -> Prefilled:
        for sibling in self._siblings.pop(sequence.id, ()):
            if not sibling.ended:  # it finds the prompt in the prefix cache
                sibling.page_keys, sibling.prompt_logprobs = [*sequence.page_keys], sequence.prompt_logprobs
                self.scheduler.add(sibling)
        if self._talker and sequence.voice:
            self._talker.add(sequence)
            sequence.aux_states = None
        return Prefilled(sequence.cached or 0, sequence.prompt_logprobs, sequence.scheduled_at or 0, sequence.fetched)


def _tried(move: Callable[[InFlightStep], None], flight: InFlightStep) -> InFlightStep:
    try:
        move(flight)
    except Exception as error:  # not one request's fault, but the next step may well work
        flight.failures |= dict.fromkeys((chunk.sequence for chunk in flight.chunks), failure(error))
        flight.chunks, flight.drawn, flight.unconcluded = (), (), None
    return flight
