"""Qwen3-Omni's prompts."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from moonlet.common.errors import RequestError
from moonlet.inputs.chat.conversation import Media
from moonlet.inputs.media.clip import Clip, Sampling
from moonlet.inputs.media.mel import Mel
from moonlet.inputs.media.reader import MediaReader
from moonlet.inputs.prompt import MediaItem
from moonlet.models.expansion import Expansion
from moonlet.models.options import VIDEO_OPTIONS, Options, switch
from moonlet.models.processor_files import read_processor
from moonlet.models.qwen import timeline
from moonlet.models.qwen.audio_encoder import Framing
from moonlet.models.qwen.config import QwenFeatureExtractor, thinker_config
from moonlet.models.qwen.frames import plan_frame_pairs
from moonlet.models.qwen.pixels import QwenSizing
from moonlet.models.qwen.timeline import PositionedRun
from moonlet.models.qwen.vision_prompter import IMAGE_PAD, VIDEO_PAD, QwenVisionPrompter, requested_sizing
from moonlet.weights.checkpoint import Checkpoint

_PADS = {"image": IMAGE_PAD, "video": VIDEO_PAD, "audio": "<|audio_pad|>"}

# These are in no file of the checkpoint. They are the defaults of the vendor's processor.
_MIN_FRAME_PIXELS = 131_072
_MAX_FRAME_PIXELS = 786_432


class OmniPrompter(QwenVisionPrompter):
    slots = _PADS
    pads = tuple(_PADS.values())
    media_options = ("min_pixels", "max_pixels", *VIDEO_OPTIONS, "use_audio_in_video", "load_audio_from_video")

    def __init__(self, checkpoint: Checkpoint, reader: MediaReader) -> None:
        config = thinker_config(checkpoint)
        super().__init__(checkpoint, reader, config.vision_config)
        audio = config.audio_config
        features = read_processor(checkpoint, QwenFeatureExtractor, "feature_extractor")
        self._frame_sizing = QwenSizing(self.unit, _MIN_FRAME_PIXELS, _MAX_FRAME_PIXELS)
        self._positions_per_second = config.position_id_per_seconds
        self._framing = Framing.of(audio)
        self._mel = Mel(features.sampling_rate, features.n_fft, features.hop_length, audio.num_mel_bins)
        self.audio_window = self._framing.window * self._mel.hop / self._mel.rate

    def expand(self, media: Media, options: Options, reader: MediaReader) -> Expansion:
        if media.kind == "image":
            return self.expand_image(media, options, reader)
        if media.kind == "video":
            return self._expand_video(media, options, reader)
        spectrogram = reader.spectrogram(media.source, self._mel)
        if spectrogram is None:
            raise RequestError("the file has no sound track")
        return _expansion(self._audio_runs(spectrogram))

    def _expand_video(self, media: Media, options: Options, reader: MediaReader) -> Expansion:
        with_sound = switch(options, "use_audio_in_video") or switch(options, "load_audio_from_video")
        video = reader.video(media.source, lambda clip: self._plan_sampling(clip, media, options))
        # The clock is that of the frames taken, whatever rate was asked for.
        positions_per_frame = video.clip.seconds / len(video.frames) * self._positions_per_second
        pictures = [
            self.picture_run(video.frames[start : start + self.frames_per_item], start * positions_per_frame)
            for start in range(0, len(video.frames), self.frames_per_item)
        ]
        spectrogram = reader.spectrogram(media.source, self._mel) if with_sound else None
        if spectrogram is None:
            return _expansion(pictures)
        mixed = _expansion(list(timeline.interleave(pictures, self._audio_runs(spectrogram))))
        return replace(mixed, markup=f"<|audio_start|>{mixed.markup}<|audio_end|>")

    def _plan_sampling(self, clip: Clip, media: Media, options: Options) -> Sampling:
        sizing = requested_sizing(self._frame_sizing, media, options)
        return plan_frame_pairs(clip, options, sizing, self.frames_per_item, self.budget.video_tokens)

    def _audio_runs(self, spectrogram: NDArray[np.float32]) -> list[PositionedRun]:
        """Windows never attend to each other, so each is an item. A sound that grows then keeps its first items."""
        framing = self._framing
        kind = "audio" if len(spectrogram) >= framing.chunk else "brief audio"
        runs = []
        for start in range(0, len(spectrogram), framing.window):
            window = spectrogram[start : start + framing.window]
            tokens = framing.tokens(len(window))
            positions = timeline.linear_positions(framing.tokens(start), tokens)
            runs.append(PositionedRun(MediaItem.of(kind, window, tokens), tokens, positions=positions))
        return runs


def _expansion(runs: Sequence[PositionedRun]) -> Expansion:
    """Joins the runs of a video, of a sound, or of both."""
    markup = "".join(_PADS["video" if run.item.kind == "image" else "audio"] for run in runs)
    return Expansion(markup, [replace(runs[0], starts_part=True), *runs[1:]])
