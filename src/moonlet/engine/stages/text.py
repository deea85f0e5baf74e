"""The first stage: prompts in, text out."""

import time
from collections import deque
from collections.abc import Callable

from moonlet.chat.events import Event, Finish, Token
from moonlet.engine.stages.stage import Job, Output, failure
from moonlet.engine.stages.talker import TalkerStage
from moonlet.runner.runner import InFlightStep, Runner, Sample
from moonlet.scheduler.scheduler import Chunk, Scheduler
from moonlet.scheduler.sequence import MediaSpan, Sequence


class TextStage:
    def __init__(self, scheduler: Scheduler, runner: Runner, talker: TalkerStage | None) -> None:
        self.scheduler, self.runner, self._talker = scheduler, runner, talker
        self._jobs: dict[int, Job] = {}
        self._started: deque[InFlightStep] = deque()
        self._sampled: InFlightStep | None = None

    @property
    def busy(self) -> bool:
        return bool(self._jobs or self._started or self._sampled)

    def add(self, id: int, job: Job) -> None:
        request, prompt = job.request, job.request.prompt
        media = [MediaSpan(s.start, s.stop, s.item.digest, 0 if s.row else s.item.cost) for s in prompt.spans]
        # Scoring a prompt needs the logits of all its tokens, and the cache holds none.
        reusable = None if request.params.prompt_logprobs is None else 0
        self.runner.add(id, request)
        self.scheduler.add(Sequence(id, list(prompt.tokens), media, request.cache_salt, reusable))
        self._jobs[id] = job

    def remove(self, id: int) -> None:
        if self._jobs.pop(id, None):
            self.scheduler.remove(id)
            self.runner.remove(id)

    def step(self) -> list[tuple[int, Output]]:
        """A GPU works on this step while the last is read and written out. Its draw must wait for that, since
        penalties and grammars depend on the last token. A request that turns out to have ended wastes one row.
        """
        if chunks := self.scheduler.schedule():
            for chunk in chunks:
                job = self._jobs[chunk.request]
                job.started_at = job.started_at or time.monotonic()
            self._started.append(_tried(self.runner.start, InFlightStep(chunks)))
        outputs = self._read() if self._sampled else []
        if self._started and (not chunks or len(self._started) == self.runner.executor.depth):
            self._sampled = _tried(self.runner.sample, self._started.popleft())
            for id in self._sampled.drawn:
                self.scheduler.expect(id)
        return outputs if self.runner.overlaps else outputs + self._read()

    def _read(self) -> list[tuple[int, Output]]:
        flight, self._sampled = self._sampled, None
        outputs: list[tuple[int, Output]] = []
        for chunk, result in self.runner.read(flight) if flight else ():
            try:
                if isinstance(result, Exception):
                    raise result
                self.scheduler.complete(chunk, result.token if result else None)
                if result:
                    outputs.append((chunk.request, self._write(chunk, result)))
            except Exception as error:
                outputs.append((chunk.request, failure(error)))
                self.remove(chunk.request)
        return outputs

    def _write(self, chunk: Chunk, sample: Sample) -> list[Event]:
        id, job, events = chunk.request, self._jobs[chunk.request], []
        if chunk.stop == len(job.request.prompt.tokens):
            events += job.writer.start(self.scheduler.sequences[id].cached or 0, sample.prompt_logprobs)
        if not job.writer.finished:
            events += job.writer.add(Token(sample.token, sample.logprobs))
        if job.request.guide:
            job.request.guide.advance(sample.token)

        if job.voice and self._talker:
            if sample.aux_states is not None:
                self._talker.add(id, job, sample.aux_states)
            finish = events.pop() if job.writer.finished else None
            self._talker.say(id, job.writer.take_answer_tokens(), finish if isinstance(finish, Finish) else None)
        if job.writer.finished:
            self.remove(id)
        return events


def _tried(move: Callable[[InFlightStep], None], flight: InFlightStep) -> InFlightStep:
    try:
        move(flight)
    except Exception as error:  # not one request's fault, but the next step may well work
        flight.failures = dict.fromkeys((chunk.request for chunk in flight.chunks), failure(error))
        flight.drawn = {}
    return flight
