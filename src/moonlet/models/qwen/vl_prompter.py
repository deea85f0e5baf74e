"""Qwen3-VL's prompts. A video is a row of pictures, each a pair of frames after its time in words."""

import math
from dataclasses import replace

import numpy as np

from moonlet.inputs.chat.conversation import Media
from moonlet.inputs.media.clip import Clip, Sampling
from moonlet.inputs.media.reader import MediaReader
from moonlet.models.expansion import Expansion
from moonlet.models.options import VIDEO_OPTIONS, Options, VideoOptions
from moonlet.models.processor_files import read_processor
from moonlet.models.qwen.config import QwenVideoProcessor, QwenVlConfig
from moonlet.models.qwen.pixels import QwenSizing
from moonlet.models.qwen.vision_prompter import IMAGE_PAD, VIDEO_PAD, QwenVisionPrompter, requested_sizing
from moonlet.weights.checkpoint import Checkpoint

_FRAMES = f"<|vision_start|>{VIDEO_PAD}<|vision_end|>"
_MIN_ITEM_TOKENS = 32  # The published limits leave this many to each pair of frames of the longest video.


class Qwen3VlPrompter(QwenVisionPrompter):
    slots = {"image": IMAGE_PAD, "video": _FRAMES}
    pads = (IMAGE_PAD, VIDEO_PAD)
    media_options = ("min_pixels", "max_pixels", *VIDEO_OPTIONS)

    def __init__(self, checkpoint: Checkpoint, reader: MediaReader) -> None:
        super().__init__(checkpoint, reader, checkpoint.parse(QwenVlConfig).vision_config)
        self._video = read_processor(checkpoint, QwenVideoProcessor, "video_processor")

    def expand(self, media: Media, options: Options, reader: MediaReader) -> Expansion:
        if media.kind == "image":
            return self.expand_image(media, options, reader)
        video = reader.video(media.source, lambda clip: self._plan_sampling(clip, media, options))
        times = np.array(video.indices) / video.clip.rate
        markup = ""
        runs = []
        for start in range(0, len(video.frames), self.frames_per_item):
            item = slice(start, start + self.frames_per_item)
            markup += _markup(times[item].mean())
            runs.append(replace(self.picture_run(video.frames[item]), starts_part=True))
        return Expansion(markup, runs)

    def _plan_sampling(self, clip: Clip, media: Media, options: Options) -> Sampling:
        """Past the token budget, frames first get smaller and then fewer."""
        config = self._video
        asked = VideoOptions.of(options, config.fps, config.max_frames)
        wanted = min(max(int(clip.seconds * asked.fps), config.min_frames), asked.max_frames, clip.frames)
        items = math.ceil(wanted / self.frames_per_item)

        # The checkpoint's bounds are for the pixels of all frames together.
        frames = items * self.frames_per_item
        sizing = QwenSizing(self.unit, config.min_area / frames, config.max_area / frames)
        sizing = requested_sizing(sizing, media, options)

        budget = self.budget.video_tokens
        text_tokens = len(self.tokenizer.encode(_markup(clip.seconds))) - 1  # around each item
        max_pixels = min(sizing.max_pixels, max(budget / items - text_tokens, _MIN_ITEM_TOKENS) * self.unit**2)
        sizing = QwenSizing(self.unit, min(sizing.min_pixels, max_pixels), max_pixels)
        affordable_items = max(1, budget // (sizing.tokens(clip.size) + text_tokens))
        taken = min(wanted, affordable_items * self.frames_per_item)
        indices = np.linspace(0, clip.frames - 1, taken).round().astype(int).tolist()
        return Sampling(indices, sizing.resizes(clip.size))


def _markup(seconds: float) -> str:
    return f"<{seconds:.1f} seconds>{_FRAMES}"
