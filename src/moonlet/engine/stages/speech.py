"""The second stage: the text of an answer goes in and sound comes out. It drives the talker and the vocoder."""

from collections.abc import Iterator

import torch
from torch import Tensor

from moonlet.cache.hashing import GivenPageKeys, PageKeys
from moonlet.engine.messages import EngineCoreOutputs, SpeechOutput
from moonlet.engine.request import EngineCoreRequest
from moonlet.engine.stages.stage import failure
from moonlet.models.speech import Speech
from moonlet.speech.talker import Talker, opening_page_keys
from moonlet.speech.vocoder import StreamingVocoder


class SpeechStage:
    def __init__(self, speech: Speech, talker: Talker) -> None:
        self.talker = talker
        self._speech = speech
        self._vocoder = StreamingVocoder(speech)

    def add(self, id: int, request: EngineCoreRequest, index: int, media_states: Tensor, prompt_keys: PageKeys) -> None:
        """Starts to speak one of the request's completions, whose prompt the text stage has just computed."""
        assert request.voice
        opening = self._speech.opening(request.prompt, media_states, request.voice)
        num_prompt_tokens = len(request.prompt.tokens[: request.read_until])
        keys = opening_page_keys(opening, prompt_keys, num_prompt_tokens)
        self.talker.add(id, opening, keys, request.tenant, request.seed(index), request.params.temperature == 0)

    def recite(self, ids: range, request: EngineCoreRequest) -> None:
        """Speaks the request's script. The talker takes only embeddings of text, so the text model has no part."""
        assert request.voice and not request.prompt.spans
        opening = self._speech.opening(request.prompt, torch.empty(0), request.voice)
        greedy = request.params.temperature == 0
        for index, id in enumerate(ids):
            self.talker.add(id, opening, GivenPageKeys(), request.tenant, request.seed(index), greedy)
            self.talker.add_text(id, request.script, last=True)

    def remove(self, id: int) -> None:
        self.talker.remove(id)
        self._vocoder.remove(id)

    def step(self) -> Iterator[EngineCoreOutputs]:
        spoken = self.talker.step()
        for id, frame in spoken.frames.items():
            self._vocoder.add_frame(id, frame)
        for id in spoken.finished:
            self._vocoder.finish(id)
        if spoken.computed:
            yield EngineCoreOutputs(failures={id: failure(error) for id, error in spoken.errors.items()})

        decoded = self._vocoder.step()
        sounds = {id: SpeechOutput(audio, False) for id, audio in decoded.audio.items()}
        sounds |= {id: SpeechOutput(decoded.audio.get(id), True) for id in decoded.finished}
        if sounds or decoded.errors:
            yield EngineCoreOutputs(
                sounds=sounds, failures={id: failure(error) for id, error in decoded.errors.items()}
            )
