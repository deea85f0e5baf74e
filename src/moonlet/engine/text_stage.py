"""The first stage: prompts in, text out."""

import time

from moonlet.chat.events import Event, Finish, Token
from moonlet.engine.stage import Job, Output, failure
from moonlet.engine.talker_stage import TalkerStage
from moonlet.runner.runner import Runner, Sample
from moonlet.scheduler.scheduler import Chunk, Scheduler
from moonlet.scheduler.sequence import MediaSpan, Sequence


class TextStage:
    def __init__(self, scheduler: Scheduler, runner: Runner, talker: TalkerStage | None) -> None:
        self.scheduler, self.runner, self._talker = scheduler, runner, talker
        self._jobs: dict[int, Job] = {}

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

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
        plan, now = self.scheduler.plan(), time.monotonic()
        for chunk in plan:
            job = self._jobs[chunk.request]
            job.started_at = job.started_at or now
        try:
            results = self.runner.step(plan)
        except Exception as error:  # not one request's fault, but the next step may well work
            results = dict.fromkeys((chunk.request for chunk in plan), failure(error))

        outputs: list[tuple[int, Output]] = []
        for chunk in plan:
            try:
                if isinstance(result := results[chunk.request], Exception):
                    raise result
                self.scheduler.complete(chunk, result.token if result else None)
                if result:
                    outputs.append((chunk.request, self._write(chunk, result)))
            except Exception as error:
                outputs.append((chunk.request, failure(error)))
        return outputs

    def _write(self, chunk: Chunk, sample: Sample) -> list[Event]:
        id, job = chunk.request, self._jobs[chunk.request]
        first, events = chunk.stop == len(job.request.prompt.tokens), []
        if first:
            events += job.writer.start(self.scheduler.sequences[id].cached or 0, sample.prompt_logprobs)
        if not job.writer.finished:
            events += job.writer.add(Token(sample.token, sample.logprobs))
        if job.request.guide:
            job.request.guide.advance(sample.token)

        if job.voice and self._talker:
            if first:
                self._talker.add(id, job, self.runner.tapped(chunk))
            finish = events.pop() if job.writer.finished else None
            self._talker.say(id, job.writer.take_answer_tokens(), finish if isinstance(finish, Finish) else None)
        if job.writer.finished:
            self.remove(id)
        return events
