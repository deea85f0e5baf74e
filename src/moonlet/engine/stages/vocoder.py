"""The last stage: codec frames in, sound out."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch

from moonlet.chat.events import Audio, Finish
from moonlet.engine.stages.stage import Output, failure
from moonlet.models.speech import Speech, VocoderState

# A small first piece starts playback early. Later ones are larger, which the convolutions prefer.
_FIRST_FRAMES, _LATER_FRAMES = 4, 8


@dataclass
class _Stream:
    state: VocoderState = field(default_factory=VocoderState)
    frames: list[list[int]] = field(default_factory=list)
    finish: Finish | None = None


class VocoderStage:
    def __init__(self, speech: Speech) -> None:
        self._speech = speech
        self._streams: defaultdict[int, _Stream] = defaultdict(_Stream)

    @property
    def busy(self) -> bool:
        return bool(self._streams)

    def add(self, id: int, frame: list[int]) -> None:
        self._streams[id].frames.append(frame)

    def finish(self, id: int, finish: Finish) -> None:
        self._streams[id].finish = finish

    def remove(self, id: int) -> None:
        self._streams.pop(id, None)

    def step(self) -> list[tuple[int, Output]]:
        batches: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)
        for id, stream in self._streams.items():
            begun = stream.state.frames > 0
            if len(stream.frames) >= (1 if stream.finish else _LATER_FRAMES if begun else _FIRST_FRAMES):
                batches[len(stream.frames), begun].append(id)

        outputs: dict[int, Output] = {}
        for ids in batches.values():
            try:
                outputs |= {id: [audio] for id, audio in zip(ids, self._decode(ids), strict=True)}
            except Exception as error:
                outputs |= dict.fromkeys(ids, failure(error))
        for id, stream in self._streams.items():
            if stream.finish and isinstance(events := outputs.setdefault(id, []), list):
                events.append(stream.finish)
        return list(outputs.items())

    def _decode(self, ids: list[int]) -> list[Audio]:
        streams = [self._streams[id] for id in ids]
        waves = self._speech.vocoder(torch.tensor([stream.frames for stream in streams]), [s.state for s in streams])
        for stream in streams:
            stream.frames = []
        return [
            Audio(wave.tobytes(), self._speech.sample_rate) for wave in (waves * 32767).round().short().cpu().numpy()
        ]
