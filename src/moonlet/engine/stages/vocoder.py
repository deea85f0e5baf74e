"""The last stage: codec frames in, sound out."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from moonlet.engine.messages import Outputs, Sound
from moonlet.engine.stages.stage import failure
from moonlet.inputs.chat.events import Audio
from moonlet.models.speech import Speech, VocoderState

# The first frames go out one by one. The vocoder reads all its weights for each piece, so later ones are longer. But a
# piece must be made while those before it play, and so is only a part of their length.
_GROWTH, _MOST_FRAMES = 1 / 4, 16


@dataclass
class _Stream:
    state: VocoderState = field(default_factory=VocoderState)
    frames: list[list[int]] = field(default_factory=list)
    complete: bool = False

    @property
    def due(self) -> bool:
        wanted = 0 if self.complete else min(int(_GROWTH * self.state.frames), _MOST_FRAMES)
        return len(self.frames) >= max(wanted, 1)


class VocoderStage:
    def __init__(self, speech: Speech) -> None:
        self._speech = speech
        self._streams: defaultdict[int, _Stream] = defaultdict(_Stream)

    def add(self, id: int, frame: list[int]) -> None:
        self._streams[id].frames.append(frame)

    def finish(self, id: int) -> None:
        self._streams[id].complete = True

    def remove(self, id: int) -> None:
        self._streams.pop(id, None)

    def step(self) -> Iterator[Outputs]:
        if not self._streams:
            return
        batches: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)
        for id, stream in self._streams.items():
            if stream.due:
                batches[len(stream.frames), stream.state.frames > 0].append(id)

        outputs = Outputs()
        for ids in batches.values():
            try:
                outputs.sounds |= {id: Sound(audio, False) for id, audio in zip(ids, self._decode(ids), strict=True)}
            except Exception as error:
                outputs.failures |= dict.fromkeys(ids, failure(error))
        for id in [id for id, stream in self._streams.items() if stream.complete and id not in outputs.failures]:
            outputs.sounds[id] = Sound(outputs.sounds[id].audio if id in outputs.sounds else None, True)
            self.remove(id)
        if outputs.sounds or outputs.failures:
            yield outputs

    def _decode(self, ids: list[int]) -> list[Audio]:
        streams = [self._streams[id] for id in ids]
        waves = self._speech.vocoder(torch.tensor([stream.frames for stream in streams]), [s.state for s in streams])
        for stream in streams:
            stream.frames = []
        return [
            Audio(wave.tobytes(), self._speech.sample_rate) for wave in (waves * 32767).round().short().cpu().numpy()
        ]
