"""Turns streams of codec frames into sound, a piece at a time."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch

from moonlet.inputs.chat.events import Audio
from moonlet.models.speech import Speech, VocoderState

# The first frames go out one by one. The vocoder reads all its weights for each piece, so later pieces are longer. But
# a piece must be made while those before it play, so it is only a share of their length.
_PIECE_SHARE = 1 / 4
_MAX_PIECE_FRAMES = 16


@dataclass
class _FrameStream:
    state: VocoderState = field(default_factory=VocoderState)
    frames: list[list[int]] = field(default_factory=list)  # These are not decoded yet.
    complete: bool = False

    @property
    def has_piece(self) -> bool:
        wanted = 0 if self.complete else min(int(_PIECE_SHARE * self.state.frames), _MAX_PIECE_FRAMES)
        return len(self.frames) >= max(wanted, 1)


@dataclass
class VocoderOutput:
    audio: dict[int, Audio] = field(default_factory=dict)
    finished: list[int] = field(default_factory=list)
    errors: dict[int, Exception] = field(default_factory=dict)


class StreamingVocoder:
    def __init__(self, speech: Speech) -> None:
        self._speech = speech
        self._streams: defaultdict[int, _FrameStream] = defaultdict(_FrameStream)

    def add_frame(self, id: int, frame: list[int]) -> None:
        self._streams[id].frames.append(frame)

    def finish(self, id: int) -> None:
        self._streams[id].complete = True

    def remove(self, id: int) -> None:
        self._streams.pop(id, None)

    def step(self) -> VocoderOutput:
        # The streams of a batch have equally many frames, and have either all begun or all not.
        batches: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)
        for id, stream in self._streams.items():
            if stream.has_piece:
                batches[len(stream.frames), stream.state.frames > 0].append(id)

        output = VocoderOutput()
        for ids in batches.values():
            try:
                output.audio.update(zip(ids, self._decode([self._streams[id] for id in ids]), strict=True))
            except Exception as error:
                output.errors.update(dict.fromkeys(ids, error))
        output.finished = [id for id, stream in self._streams.items() if stream.complete and id not in output.errors]
        for id in *output.finished, *output.errors:
            self.remove(id)
        return output

    def _decode(self, streams: list[_FrameStream]) -> list[Audio]:
        codes = torch.tensor([stream.frames for stream in streams])
        waves = self._speech.vocoder(codes, [stream.state for stream in streams])
        for stream in streams:
            stream.frames = []
        samples = (waves * 32767).round().short().cpu().numpy()
        return [Audio(wave.tobytes(), self._speech.sample_rate) for wave in samples]
