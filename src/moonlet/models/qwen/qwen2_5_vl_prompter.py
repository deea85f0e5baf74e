"""Qwen2.5-VL's prompts. The pairs of a video's frames follow each other, and their positions tell the time."""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from moonlet.inputs.chat.conversation import Media
from moonlet.inputs.media.reader import MediaReader
from moonlet.models.expansion import Expansion
from moonlet.models.options import VIDEO_OPTIONS, Options
from moonlet.models.processor_files import read_processor
from moonlet.models.qwen.config import QwenImageProcessor
from moonlet.models.qwen.frames import plan_frame_pairs
from moonlet.models.qwen.pixels import QwenSizing
from moonlet.models.qwen.qwen2 import Qwen2Prompter
from moonlet.models.qwen.qwen2_5_vl import Qwen25VlConfig
from moonlet.models.qwen.vision_prompter import IMAGE_PAD, VIDEO_PAD, QwenVisionPrompter, requested_sizing
from moonlet.weights.checkpoint import Checkpoint


class QwenFrameProcessor(QwenImageProcessor, kw_only=True):
    default_bounds: ClassVar[tuple[int, int]] = (128 * 28**2, 768 * 28**2)


class Qwen25VlPrompter(QwenVisionPrompter, Qwen2Prompter):
    slots = {"image": IMAGE_PAD, "video": VIDEO_PAD}
    pads = (IMAGE_PAD, VIDEO_PAD)
    media_options = ("min_pixels", "max_pixels", *VIDEO_OPTIONS)

    def __init__(self, checkpoint: Checkpoint, reader: MediaReader) -> None:
        vision = checkpoint.parse(Qwen25VlConfig).vision_config
        super().__init__(checkpoint, reader, vision)
        self._positions_per_second = vision.tokens_per_second
        frames = read_processor(checkpoint, QwenFrameProcessor, "video_processor")
        self._frame_sizing = QwenSizing(self.unit, frames.min_area, frames.max_area)

    def expand(self, media: Media, options: Options, reader: MediaReader) -> Expansion:
        if media.kind == "image":
            return self.expand_image(media, options, reader)
        sizing = requested_sizing(self._frame_sizing, media, options)
        pair = self.frames_per_item
        video = reader.video(
            media.source, lambda clip: plan_frame_pairs(clip, options, sizing, pair, self.budget.video_tokens)
        )
        # The times are rounded down in float32, as transformers rounds them.
        step = np.float32(pair * video.clip.seconds / len(video.frames)) * np.float32(self._positions_per_second)
        runs = [
            self.picture_run(video.frames[start : start + pair], int(np.float32(start // pair) * step))
            for start in range(0, len(video.frames), pair)
        ]
        return Expansion(VIDEO_PAD * len(runs), [replace(runs[0], starts_part=True), *runs[1:]])
