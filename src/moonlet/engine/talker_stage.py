"""The second stage: text tokens in, codec frames out. It has its own scheduler and cache."""

from collections import deque
from collections.abc import Sequence as Items
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from moonlet.chat.events import Finish
from moonlet.engine.stage import Job, Output, failure
from moonlet.engine.vocoder_stage import VocoderStage
from moonlet.models.speech import Speech
from moonlet.runner.forward import Forward
from moonlet.runner.predictor import PredictorRunner
from moonlet.runner.sampler import Sampler
from moonlet.scheduler.scheduler import Chunk, Scheduler
from moonlet.scheduler.sequence import Sequence


@dataclass
class _Utterance:
    rows: list[Tensor]  # every input so far, so that it can be computed again after a preemption
    positions: list[Tensor]
    waiting: Tensor | None  # the next input, which still lacks its text token's row
    first_codes: Sampler
    later_codes: Sampler
    text: deque[int] = field(default_factory=deque)
    finish: Finish | None = None  # set once the text is complete
    frames: int = 0
    over: bool = False


class TalkerStage:
    """A frame needs one more text token, so an utterance stalls while it is ahead of its text."""

    def __init__(
        self, speech: Speech, scheduler: Scheduler, forward: Forward, predict: PredictorRunner, vocoder: VocoderStage
    ) -> None:
        self._speech, self.scheduler, self._forward, self._predict, self._vocoder = (
            speech,
            scheduler,
            forward,
            predict,
            vocoder,
        )
        self._utterances: dict[int, _Utterance] = {}

    @property
    def busy(self) -> bool:
        return bool(self._utterances)

    def add(self, id: int, job: Job, tapped: Tensor) -> None:
        assert job.voice
        speech, params = self._speech, job.request.params
        rows, positions = speech.opening(job.request.prompt, tapped, job.voice)
        first, later = (
            replace(
                advice, seed=(params.seed or 0) + n, temperature=0 if params.temperature == 0 else advice.temperature
            )
            for n, advice in enumerate((speech.sampling, speech.predictor.sampling), 1)
        )
        first_codes = Sampler(first, forbidden=[[code] for code in speech.forbidden])
        self._utterances[id] = _Utterance([*rows[:-1]], [*positions], rows[-1], first_codes, Sampler(later))
        self.scheduler.add(Sequence(id, [0] * (len(rows) - 1), reusable=0))

    def say(self, id: int, tokens: Items[int], finish: Finish | None) -> None:
        utterance = self._utterances[id]
        utterance.text += tokens
        if finish:
            utterance.finish = finish
            if not utterance.text and not utterance.frames and utterance.waiting is not None:
                self._end(id)  # there is nothing to say
            utterance.text.append(self._speech.end_of_text)

    def remove(self, id: int) -> None:
        if self._utterances.pop(id, None) and id in self.scheduler.sequences:
            self.scheduler.remove(id)

    def step(self) -> list[tuple[int, Output]]:
        self._supply_text()
        outputs: list[tuple[int, Output]] = []
        if plan := self.scheduler.plan():
            try:
                outputs = self._run(plan)
            except Exception as error:
                return [(chunk.request, failure(error)) for chunk in plan]
        for id, utterance in list(self._utterances.items()):
            if utterance.over and utterance.finish:
                self._vocoder.finish(id, utterance.finish)
                self.remove(id)
        return outputs

    def _supply_text(self) -> None:
        ready = {id: u for id, u in self._utterances.items() if u.waiting is not None and (u.text or u.finish)}
        if not ready:
            return
        rows = self._speech.text_rows([u.text.popleft() if u.text else self._speech.padding for u in ready.values()])
        for (id, utterance), row in zip(ready.items(), rows, strict=True):
            utterance.rows.append(row + utterance.waiting)
            utterance.waiting = None
            self.scheduler.sequences[id].tokens.append(0)

    def _run(self, plan: Items[Chunk]) -> list[tuple[int, Output]]:
        # A stalled utterance can be catching up on its opening, or after a preemption. That makes no frame.
        plan = [replace(c, samples=c.samples and self._utterances[c.request].waiting is None) for c in plan]
        pieces = [(self._utterances[chunk.request], slice(chunk.start, chunk.stop)) for chunk in plan]
        inputs = torch.stack([row for utterance, some in pieces for row in utterance.rows[some]])
        places = torch.broadcast_tensors(*(place for utterance, some in pieces for place in utterance.positions[some]))
        hidden, logits = self._forward(plan, inputs, torch.stack(places))

        failures: list[tuple[int, Output]] = []
        speaking: dict[int, tuple[int, int]] = {}  # request -> its last row, and its frame's first code
        next_logits, end = iter(logits), 0
        for chunk in plan:
            self.scheduler.complete(chunk, None)
            end += chunk.stop - chunk.start
            try:
                code = self._utterances[chunk.request].first_codes.sample(next(next_logits)) if chunk.samples else None
            except Exception as error:
                failures.append((chunk.request, failure(error)))
                continue
            if code == self._speech.end_code:
                self._end(chunk.request)
            elif code is not None:
                speaking[chunk.request] = end - 1, code
        if speaking:
            rows, codes = zip(*speaking.values(), strict=True)
            self._make_frames(list(speaking), hidden[list(rows)], codes)
        return failures

    def _make_frames(self, ids: Items[int], hidden: Tensor, first_codes: Items[int]) -> None:
        talker, samplers = self._speech.talker, [self._utterances[id].later_codes for id in ids]
        later_codes, embeddings = self._predict(talker.norm(hidden), talker.embed(torch.tensor(first_codes)), samplers)
        for id, first, later, embedding in zip(ids, first_codes, later_codes, embeddings, strict=True):
            utterance = self._utterances[id]
            self._vocoder.add(id, [first, *later])
            utterance.frames += 1
            utterance.waiting = embedding
            utterance.positions.append(utterance.positions[-1] + 1)
            if utterance.frames == self._speech.sampling.max_tokens:
                self._end(id)

    def _end(self, id: int) -> None:
        """The talker is done, though the text may not be."""
        utterance = self._utterances[id]
        utterance.over, utterance.waiting, utterance.rows = True, None, []
        self.scheduler.remove(id)
