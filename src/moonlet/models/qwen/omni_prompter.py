"""Qwen3-Omni's prompts."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from moonlet.common.errors import RequestError
from moonlet.inputs.chat.conversation import Media
from moonlet.inputs.media.mel import Mel
from moonlet.inputs.media.reader import MediaReader
from moonlet.inputs.media.video import Clip, Sampling
from moonlet.inputs.prompt import MediaItem
from moonlet.models.expansion import Expansion
from moonlet.models.options import Options, count, number, switch
from moonlet.models.processor_files import processor_config
from moonlet.models.qwen import timeline
from moonlet.models.qwen.audio_tower import Framing
from moonlet.models.qwen.config import thinker_config
from moonlet.models.qwen.pixels import Pixels, Sizing
from moonlet.models.qwen.timeline import Placed
from moonlet.models.qwen.vision_prompter import IMAGE_PAD, VIDEO_PAD, VisionPrompter, limited
from moonlet.weights.checkpoint import Checkpoint

_PADS = {"image": IMAGE_PAD, "video": VIDEO_PAD, "audio": "<|audio_pad|>"}

# These are in no file of the checkpoint. They are the defaults of the vendor's processor.
_FPS, _MIN_FRAMES, _MAX_FRAMES = 2.0, 4, 768
_FRAME_PIXELS = 131_072, 786_432


class OmniPrompter(VisionPrompter):
    slots = _PADS
    pads = tuple(_PADS.values())
    media_options = ("min_pixels", "max_pixels", "fps", "num_frames", "use_audio_in_video", "load_audio_from_video")

    def __init__(self, checkpoint: Checkpoint, reader: MediaReader) -> None:
        config = thinker_config(checkpoint)
        super().__init__(checkpoint, reader, config["vision_config"])
        audio, sound = config["audio_config"], processor_config(checkpoint, "feature_extractor")
        self._frame_sizing = Sizing(self.unit, *_FRAME_PIXELS)
        self._positions_per_second = config["position_id_per_seconds"]
        self._framing = Framing.of(audio)
        self._mel = Mel(
            sound.get("sampling_rate", 16000),
            sound.get("n_fft", 400),
            sound.get("hop_length", 160),
            audio["num_mel_bins"],
        )
        self.audio_window = self._framing.window * self._mel.hop / self._mel.rate

    def expand(self, media: Media, options: Options) -> Expansion:
        if media.kind == "image":
            return self.expand_image(media, options)
        if media.kind == "audio":
            if (samples := self.reader.audio(media.source, self._mel.rate)) is None:
                raise RequestError("the file has no sound track")
            return _expansion(self._sound(samples), "audio")

        pictures = self._video(media.source, limited(self._frame_sizing, media, options), options)
        with_sound = switch(options, "use_audio_in_video") or switch(options, "load_audio_from_video")
        if not with_sound or (samples := self.reader.audio(media.source, self._mel.rate)) is None:
            return _expansion(pictures, "video")
        mixed = _expansion([*timeline.merged(pictures, self._sound(samples))], "video")
        return replace(mixed, markup=f"<|audio_start|>{mixed.markup}<|audio_end|>")

    def _video(self, source: object, sizing: Sizing, options: Options) -> list[Placed]:
        """Past the token budget, frames first get smaller and then fewer."""
        fps, pair = number(options, "fps", _FPS), self.pair

        def plan(clip: Clip) -> Sampling[Pixels]:
            wanted = min(max(clip.seconds * fps, _MIN_FRAMES), count(options, "num_frames", _MAX_FRAMES), _MAX_FRAMES)
            pairs = max(1, int(min(wanted, clip.frames) // pair))
            share = max(self.budget.video_tokens * sizing.unit**2 / pairs, 1.05 * sizing.min_pixels)
            fitted = replace(sizing, max_pixels=min(sizing.max_pixels, share))
            taken = pair * max(1, min(pairs, self.budget.video_tokens // fitted.tokens(clip.size)))
            return Sampling([n * clip.frames // taken for n in range(taken)], fitted.pixels)

        video = self.reader.video(source, plan)
        # The clock is that of the frames taken, whatever rate was asked for.
        step = video.clip.seconds / len(video.frames) * self._positions_per_second
        return [self.picture(video.frames[n : n + pair], n * step) for n in range(0, len(video.frames), pair)]

    def _sound(self, samples: NDArray[np.float32]) -> list[Placed]:
        """An item for each window, as they never attend to each other. A sound that grows then keeps its first."""
        mel, framing = self._mel(samples), self._framing
        kind, size = "audio" if len(mel) >= framing.chunk else "brief audio", framing.window
        runs = []
        for start in range(0, len(mel), size):
            piece = mel[start : start + size]
            tokens = framing.tokens(len(piece))
            runs.append(
                Placed(
                    MediaItem.of(kind, piece, tokens), tokens, places=timeline.counted(framing.tokens(start), tokens)
                )
            )
        return runs


def _expansion(runs: Sequence[Placed], kind: str) -> Expansion:
    markup = "".join(_PADS[kind if run.item.kind == "image" else "audio"] for run in runs)
    return Expansion(markup, [replace(runs[0], first=True), *runs[1:]])
