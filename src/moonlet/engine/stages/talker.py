"""The second stage: text tokens in, codec frames out. It has its own scheduler and cache."""

from collections import deque
from collections.abc import Iterator
from collections.abc import Sequence as Items
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from moonlet.common.errors import EngineError
from moonlet.common.sampling import SamplingParams
from moonlet.engine.messages import Outputs
from moonlet.engine.request import EngineCoreRequest
from moonlet.engine.stages.stage import failure
from moonlet.engine.stages.vocoder import VocoderStage
from moonlet.kernels.interface import PAGE_SIZE
from moonlet.kernels.transfer import upload
from moonlet.models.speech import Opening, Speech
from moonlet.scheduler.scheduler import Chunk, Scheduler
from moonlet.scheduler.sequence import Sequence
from moonlet.worker.draw import draw
from moonlet.worker.forward import Forward
from moonlet.worker.predictor import PredictorRunner
from moonlet.worker.rules import TokenRules
from moonlet.worker.sampler import Sampler, adjust
from moonlet.worker.step import Step
from moonlet.worker.text_sequence import TextSequence


@dataclass(eq=False, kw_only=True)
class Utterance(Sequence):
    """Its tokens only count its inputs."""

    embeds: list[Tensor]  # every input so far, so that it can be computed again after a preemption
    positions: list[Tensor]
    waiting: Tensor | None  # the next input, which still lacks its text token's embedding
    first_codes: Sampler
    later_codes: Sampler
    text: deque[int] = field(default_factory=deque)
    text_complete: bool = False
    mute: bool = False  # there is nothing to say. Its opening is computed all the same, for the prefix cache
    frames: int = 0

    @property
    def done(self) -> bool:
        return self.sampling if self.mute else self.ended and self.text_complete

    @property
    def ready(self) -> bool:
        """For its next text token."""
        return self.waiting is not None and not self.mute and bool(self.text or self.text_complete)


class TalkerStage:
    """A frame needs one more text token, so an utterance stalls while it is ahead of its text."""

    def __init__(
        self,
        speech: Speech,
        scheduler: Scheduler[Utterance],
        forward: Forward,
        predict: PredictorRunner,
        vocoder: VocoderStage,
    ) -> None:
        self._speech, self.scheduler, self._vocoder = speech, scheduler, vocoder
        self._forward, self._predict = forward, predict
        self._rules = TokenRules(speech.sampling, forbidden=[[code] for code in speech.forbidden])
        self._padding = speech.text_rows([speech.padding])[0]  # most frames take it, as speech outlasts its text
        self._utterances: dict[int, Utterance] = {}

    def add(self, reply: TextSequence) -> None:
        """Of a reply whose prompt has just been read."""
        assert reply.voice and reply.aux_states is not None
        opening = self._speech.opening(reply.prompt, reply.aux_states, reply.voice)
        self._begin(reply.id, opening, reply.params, reply.sampler.seed, _page_keys(reply, opening.sources))

    def recite(self, ids: range, request: EngineCoreRequest) -> None:
        """The talker takes only the embeddings of text, so given words need nothing from the text decoder."""
        assert request.voice and not request.prompt.spans
        opening = self._speech.opening(request.prompt, torch.empty(0), request.voice)
        for index, id in enumerate(ids):
            self._begin(id, opening, request.params, request.seed(index), [])
            self.say(id, request.script, last=True)

    def say(self, id: int, tokens: Items[int], last: bool) -> None:
        if utterance := self._utterances.get(id):
            utterance.text += tokens
            if last:
                utterance.mute = not utterance.text and not utterance.frames and utterance.waiting is not None
                utterance.text.append(self._speech.end_of_text)
                utterance.text_complete = True

    def remove(self, id: int) -> None:
        if utterance := self._utterances.pop(id, None):
            self.scheduler.remove(utterance)

    def step(self) -> Iterator[Outputs]:
        if not self._utterances:
            return
        self._supply_text()
        if chunks := self.scheduler.schedule():
            try:
                failures = self._run(chunks)
            except Exception as error:
                failures = dict.fromkeys((chunk.sequence.id for chunk in chunks), failure(error))
            yield Outputs(failures=failures)
        for id in [id for id, each in self._utterances.items() if each.done]:
            self._vocoder.finish(id)
            self.remove(id)

    def _begin(self, id: int, opening: Opening, params: SamplingParams, seed: int, page_keys: list[bytes]) -> None:
        first, later = (
            replace(advice, temperature=0) if params.temperature == 0 else advice
            for advice in (self._speech.sampling, self._speech.predictor.sampling)
        )
        utterance = self._utterances[id] = Utterance(
            id,
            [0] * (len(opening.embeds) - 1),
            reusable=len(page_keys) * PAGE_SIZE,
            page_keys=page_keys,
            embeds=[*opening.embeds[:-1]],
            positions=[*opening.positions],
            waiting=opening.embeds[-1],
            first_codes=Sampler(first, self._rules, seed + 1),
            later_codes=Sampler(later, TokenRules(later), seed + 2),
        )
        self.scheduler.add(utterance)

    def _supply_text(self) -> None:
        ready = [utterance for utterance in self._utterances.values() if utterance.ready]
        tokens = {utterance: utterance.text.popleft() for utterance in ready if utterance.text}
        embeds = dict(zip(tokens, self._speech.text_rows([*tokens.values()]) if tokens else (), strict=True))
        for utterance in ready:
            utterance.embeds.append(embeds.get(utterance, self._padding) + utterance.waiting)
            utterance.waiting = None
            utterance.append(0)

    def _run(self, chunks: Items[Chunk[Utterance]]) -> dict[int, EngineError]:
        # A stalled utterance can be catching up on its opening, or after a preemption. That makes no frame.
        chunks = [chunk._replace(samples=chunk.samples and chunk.sequence.waiting is None) for chunk in chunks]
        pieces = [(chunk.sequence, slice(chunk.start, chunk.stop)) for chunk in chunks]
        inputs = torch.stack([embed for utterance, some in pieces for embed in utterance.embeds[some]])
        places = torch.broadcast_tensors(*(place for utterance, some in pieces for place in utterance.positions[some]))
        talker = self._speech.talker
        step = Step.of(chunks, torch.stack(places).expand(-1, talker.config.rotary.axis_count).contiguous().numpy())
        hidden, logits, _ = self._forward(step, inputs)
        for chunk in chunks:  # only the pages that have keys are offered to others
            self.scheduler.complete(chunk._replace(stop=min(chunk.stop, chunk.sequence.reusable or 0)))
        if not (speaking := [chunk.sequence for chunk in chunks if chunk.samples]):
            return {}

        adjust(logits, samplers := [utterance.first_codes for utterance in speaking])
        codes = draw(logits, [sampler.rule() for sampler in samplers], talker.ops)
        later_codes, embeddings = self._predict(
            talker.norm(hidden[upload(step.sampled, hidden.device)]),
            talker.embed(codes.int()),
            [utterance.later_codes for utterance in speaking],
        )
        frames, failures = torch.cat((codes[:, None], later_codes), dim=1).tolist(), {}
        for utterance, frame, embedding in zip(speaking, frames, embeddings, strict=True):
            try:
                self._add_frame(utterance, frame, embedding)
            except Exception as error:
                failures[utterance.id] = failure(error)
        return failures

    def _add_frame(self, utterance: Utterance, frame: list[int], embedding: Tensor) -> None:
        utterance.first_codes.accept(frame[0])
        if frame[0] == self._speech.end_code:
            return self._end(utterance)
        for code in frame[1:]:
            utterance.later_codes.accept(code)
        self._vocoder.add(utterance.id, frame)
        utterance.frames += 1
        utterance.waiting = embedding
        utterance.positions.append(utterance.positions[-1] + 1)
        return self._end(utterance) if utterance.frames == self._speech.sampling.max_tokens else None

    def _end(self, utterance: Utterance) -> None:
        """The talker is done, though the text may not be."""
        utterance.waiting, utterance.embeds = None, []
        self.scheduler.remove(utterance)


def _page_keys(reply: TextSequence, sources: Items[int]) -> list[bytes]:
    """A page of the opening is named after the prompt's page that its last input comes from, if that one is full."""
    pages = [source // PAGE_SIZE for source in sources[PAGE_SIZE - 1 :: PAGE_SIZE]]
    full = reply.prompt_length // PAGE_SIZE
    return [reply.page_key(page, PAGE_SIZE) + b"%d" % number for number, page in enumerate(pages) if page < full]
