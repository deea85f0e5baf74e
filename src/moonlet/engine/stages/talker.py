"""The second stage: text tokens in, codec frames out. It has its own scheduler and cache."""

from collections import deque
from collections.abc import Sequence as Items
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from moonlet.chat.events import Finish
from moonlet.engine.stages.stage import Job, Output, failure
from moonlet.engine.stages.vocoder import VocoderStage
from moonlet.kernels.transfer import upload
from moonlet.models.speech import Speech
from moonlet.runner.draw import draw
from moonlet.runner.forward import Forward
from moonlet.runner.predictor import PredictorRunner
from moonlet.runner.sampler import Sampler
from moonlet.runner.step import Step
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
        self._speech, self.scheduler, self._vocoder = speech, scheduler, vocoder
        self._forward, self._predict = forward, predict
        self._utterances: dict[int, _Utterance] = {}

    @property
    def busy(self) -> bool:
        return bool(self._utterances)

    def add(self, id: int, job: Job, aux_states: Tensor) -> None:
        assert job.voice
        speech, params = self._speech, job.request.params
        rows, positions = speech.opening(job.request.prompt, aux_states, job.voice)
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
        if chunks := self.scheduler.schedule():
            try:
                outputs = self._run(chunks)
            except Exception as error:
                return [(chunk.request, failure(error)) for chunk in chunks]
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
            self.scheduler.expect(id)

    def _run(self, chunks: Items[Chunk]) -> list[tuple[int, Output]]:
        # A stalled utterance can be catching up on its opening, or after a preemption. That makes no frame.
        chunks = [replace(c, samples=c.samples and self._utterances[c.request].waiting is None) for c in chunks]
        pieces = [(self._utterances[chunk.request], slice(chunk.start, chunk.stop)) for chunk in chunks]
        inputs = torch.stack([row for utterance, some in pieces for row in utterance.rows[some]])
        places = torch.broadcast_tensors(*(place for utterance, some in pieces for place in utterance.positions[some]))
        step = Step(
            chunks, torch.stack(places).expand(-1, self._speech.talker.config.rotary.axis_count).contiguous().numpy()
        )
        hidden, logits = self._forward(step, inputs)
        if not logits:
            return []

        ids = [chunk.request for chunk in chunks if chunk.samples]
        samplers = [self._utterances[id].first_codes for id in ids]
        scores = [sampler.scores(row) for sampler, row in zip(samplers, logits, strict=True)]
        codes = draw(scores, [sampler.rule() for sampler in samplers])
        later_codes, embeddings = self._predict(
            self._speech.talker.norm(hidden[upload(step.sampled, hidden.device)]),
            self._speech.talker.embed(codes.int()),
            [self._utterances[id].later_codes for id in ids],
        )
        failures: list[tuple[int, Output]] = []
        frames = torch.cat((codes[:, None], later_codes), dim=1).tolist()
        for id, frame, embedding in zip(ids, frames, embeddings, strict=True):
            try:
                self._add_frame(id, frame, embedding)
            except Exception as error:
                failures.append((id, failure(error)))
        return failures

    def _add_frame(self, id: int, frame: list[int], embedding: Tensor) -> None:
        utterance = self._utterances[id]
        utterance.first_codes.accept(frame[0])
        if frame[0] == self._speech.end_code:
            return self._end(id)
        for code in frame[1:]:
            utterance.later_codes.accept(code)
        self._vocoder.add(id, frame)
        utterance.frames += 1
        utterance.waiting = embedding
        utterance.positions.append(utterance.positions[-1] + 1)
        return self._end(id) if utterance.frames == self._speech.sampling.max_tokens else None

    def _end(self, id: int) -> None:
        """The talker is done, though the text may not be."""
        utterance = self._utterances[id]
        utterance.over, utterance.waiting, utterance.rows = True, None, []
        self.scheduler.remove(id)
