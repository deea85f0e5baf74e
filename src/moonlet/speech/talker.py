"""The talker turns text tokens into codec frames. It is a second decoder, with its own scheduler and cache."""

from collections import abc, deque
from dataclasses import dataclass, field, replace

import msgspec
import torch
from torch import Tensor

from moonlet.cache.hashing import GivenPageKeys, PageKeys
from moonlet.common.sampling import SamplingParams
from moonlet.kernels.interface import NOT_FINITE, PAGE_SIZE
from moonlet.models.speech import Opening, Speech
from moonlet.scheduler.output import Chunk, ModelOutput
from moonlet.scheduler.scheduler import Limits, Scheduler
from moonlet.scheduler.sequence import Sequence
from moonlet.speech.predictor import PredictorRunner
from moonlet.worker.bad_words import BadWordNode
from moonlet.worker.cache import StateCache
from moonlet.worker.logits import process_logits
from moonlet.worker.model_input import DeviceInputs, ModelInput
from moonlet.worker.model_runner import Capacity, ModelRunner
from moonlet.worker.prompt_graphs import max_prompt_rows
from moonlet.worker.rules import TokenRules
from moonlet.worker.sample import sample
from moonlet.worker.sampler import Sampler
from moonlet.worker.tiers.offload import OffloadWorker


@dataclass(eq=False)
class Utterance:
    sequence: Sequence
    embeds: list[Tensor]  # Every input so far is kept, so that it can be computed again after a preemption.
    positions: list[Tensor]
    partial_input: Tensor | None  # The next input, which still lacks its text token's embedding.
    first_codes: Sampler
    later_codes: Sampler
    text: deque[int] = field(default_factory=deque)
    text_complete: bool = False
    mute: bool = False  # There is nothing to say. The opening is computed all the same, for the prefix cache.
    num_frames: int = 0

    @property
    def done(self) -> bool:
        if self.mute:
            return not self.sequence.num_uncomputed_tokens
        return self.sequence.finished and self.text_complete

    @property
    def can_take_text(self) -> bool:
        return self.partial_input is not None and not self.mute and bool(self.text or self.text_complete)


@dataclass
class TalkerOutput:
    computed: bool = False
    frames: dict[int, list[int]] = field(default_factory=dict)
    finished: list[int] = field(default_factory=list)
    errors: dict[int, Exception] = field(default_factory=dict)


class Talker:
    """Each frame needs one more text token, so an utterance stalls while it is ahead of its text."""

    def __init__(
        self, speech: Speech, text_limits: Limits, context_length: int, replay: bool, offload: OffloadWorker | None
    ) -> None:
        # An utterance holds at most the whole prompt, a page of rows that open the answer, and its frames.
        extra_tokens = PAGE_SIZE + (speech.sampling.max_tokens or 0)
        limits = replace(text_limits, pages=text_limits.pages + extra_tokens // PAGE_SIZE + 1, pp_size=1)
        cache = StateCache(speech.talker.ops, limits.pages)
        prompt_rows = max_prompt_rows(speech.talker.ops.platform, limits.tokens)
        capacity = Capacity(limits.pages, limits.sequences, context_length + extra_tokens, prompt_rows=prompt_rows)
        self._runner = ModelRunner(speech.talker, cache, capacity, replay, head=speech.talker)
        self._predictor = PredictorRunner(speech.predictor, limits.sequences, replay)
        self.scheduler = Scheduler(limits, offload.for_cache(cache) if offload else None)

        self._speech = speech
        self._first_code_rules = TokenRules(speech.sampling, (), [BadWordNode(endings=list(speech.forbidden))])
        self._later_code_rules = TokenRules(speech.predictor.sampling)
        self._padding = speech.text_rows([speech.padding])[0]  # Most frames take it, as speech outlasts its text.
        self._utterances: dict[int, Utterance] = {}

    def add(self, id: int, opening: Opening, page_keys: PageKeys, tenant: str, seed: int, greedy: bool) -> None:
        def sampler(params: SamplingParams, rules: TokenRules, seed: int) -> Sampler:
            return Sampler(replace(params, temperature=0) if greedy else params, rules, seed)

        utterance = self._utterances[id] = Utterance(
            Sequence(id, len(opening.embeds) - 1, page_keys, tenant=tenant),
            embeds=list(opening.embeds[:-1]),
            positions=list(opening.positions),
            partial_input=opening.embeds[-1],
            first_codes=sampler(self._speech.sampling, self._first_code_rules, seed + 1),
            later_codes=sampler(self._speech.predictor.sampling, self._later_code_rules, seed + 2),
        )
        self.scheduler.add(utterance.sequence)

    def add_text(self, id: int, tokens: abc.Sequence[int], last: bool) -> None:
        utterance = self._utterances.get(id)
        if utterance is None:
            return
        utterance.text += tokens
        if last:
            has_begun = utterance.num_frames or utterance.partial_input is None
            utterance.mute = not utterance.text and not has_begun
            utterance.text.append(self._speech.end_of_text)
            utterance.text_complete = True

    def remove(self, id: int) -> None:
        self._utterances.pop(id, None)
        self.scheduler.remove(id)

    def step(self) -> TalkerOutput:
        output = TalkerOutput()
        if not self._utterances:
            return output
        self._complete_inputs()
        scheduled = self.scheduler.schedule()
        if scheduled.chunks:
            output.computed = True
            frames = {}
            try:
                frames = self._make_frames(scheduled.chunks)
            except Exception as error:
                output.errors = dict.fromkeys((chunk.sequence_id for chunk in scheduled.chunks), error)
            self.scheduler.update(scheduled, ModelOutput(errors=output.errors))
            for id, (frame, embedding) in frames.items():
                self._take_frame(self._utterances[id], frame, embedding, output)
        output.finished = [id for id, each in self._utterances.items() if each.done and id not in output.errors]
        for id in *output.finished, *output.errors:
            self.remove(id)
        return output

    def _complete_inputs(self) -> None:
        """Adds the next text token's embedding to each utterance that waits for one."""
        ready = [utterance for utterance in self._utterances.values() if utterance.can_take_text]
        with_text = [utterance for utterance in ready if utterance.text]
        text_rows = {}
        if with_text:
            rows = self._speech.text_rows([utterance.text.popleft() for utterance in with_text])
            text_rows = dict(zip(with_text, rows, strict=True))
        for utterance in ready:
            utterance.embeds.append(text_rows.get(utterance, self._padding) + utterance.partial_input)
            utterance.partial_input = None
            self.scheduler.add_embedding(utterance.sequence.id)

    def _make_frames(self, scheduled: abc.Sequence[Chunk]) -> dict[int, tuple[list[int], Tensor]]:
        """Computes the chunks, and returns the new frames with their embeddings."""
        talker = self._speech.talker
        chunks = []
        embeds = []
        positions = []
        for chunk in scheduled:
            utterance = self._utterances[chunk.sequence_id]
            # A stalled utterance may be catching up on its opening, or after a preemption. That makes no frame.
            chunks.append(chunk if utterance.partial_input is None else msgspec.structs.replace(chunk, num_logits=0))
            embeds += utterance.embeds[chunk.start : chunk.stop]
            positions += utterance.positions[chunk.start : chunk.stop]
        all_axes = torch.stack(torch.broadcast_tensors(*positions)).expand(-1, talker.rotary.axis_count)
        step = ModelInput.of(chunks, all_axes.contiguous().numpy())
        hidden, logits, _ = self._runner.run(step, DeviceInputs(embeds=torch.stack(embeds)))
        speaking = {chunk.sequence_id: self._utterances[chunk.sequence_id] for chunk in chunks if chunk.num_logits}
        if not speaking:
            return {}

        samplers = [utterance.first_codes for utterance in speaking.values()]
        process_logits(logits, samplers)
        first_codes = sample(logits, [sampler.sampling_row() for sampler in samplers], talker.ops)
        later_codes, embeddings = self._predictor(
            talker.norm(hidden), talker.embed(first_codes.int()), [each.later_codes for each in speaking.values()]
        )
        frames = torch.cat((first_codes[:, None], later_codes), dim=1).tolist()
        return dict(zip(speaking, zip(frames, embeddings, strict=True), strict=True))

    def _take_frame(self, utterance: Utterance, frame: list[int], embedding: Tensor, output: TalkerOutput) -> None:
        id = utterance.sequence.id
        if frame[0] == self._speech.end_code:
            self._end(utterance)
            return
        if NOT_FINITE in frame:
            output.errors[id] = utterance.first_codes.explain_failure(self._speech.talker.config.vocabulary)
            return
        utterance.first_codes.accept(frame[0])
        for code in frame[1:]:
            utterance.later_codes.accept(code)
        output.frames[id] = frame
        utterance.num_frames += 1
        utterance.partial_input = embedding
        utterance.positions.append(utterance.positions[-1] + 1)
        if utterance.num_frames == self._speech.sampling.max_tokens:
            self._end(utterance)

    def _end(self, utterance: Utterance) -> None:
        """The talker has no more to say, though the text may go on."""
        utterance.partial_input = None
        utterance.embeds = []
        self.scheduler.remove(utterance.sequence.id)


def opening_page_keys(opening: Opening, prompt_keys: PageKeys, num_prompt_tokens: int) -> PageKeys:
    """A page of the opening is named after the prompt's page that its last input comes from, if that one is full."""
    prompt_pages = [source // PAGE_SIZE for source in opening.sources[PAGE_SIZE - 1 :: PAGE_SIZE]]
    num_full = num_prompt_tokens // PAGE_SIZE
    return GivenPageKeys(
        [prompt_keys.key(page) + b"%d" % index for index, page in enumerate(prompt_pages) if page < num_full]
    )
