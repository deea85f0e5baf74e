"""What the prompts of Qwen3-VL and Qwen3-Omni share: pictures, and the positions of their tokens."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from moonlet.inputs.chat.conversation import Conversation, Media, Message
from moonlet.inputs.media.reader import MediaReader
from moonlet.inputs.media.resize import Pixels
from moonlet.inputs.prompt import MediaItem, Prompt
from moonlet.models.expansion import Expansion, Run
from moonlet.models.options import Options, number
from moonlet.models.processor_files import read_processor
from moonlet.models.qwen import timeline
from moonlet.models.qwen.config import QwenImageProcessor, QwenVisionConfig
from moonlet.models.qwen.pixels import MAX_PIXELS, QwenSizing
from moonlet.models.qwen.prompter import QwenPrompter
from moonlet.models.qwen.timeline import PositionedRun
from moonlet.weights.checkpoint import Checkpoint

IMAGE_PAD = "<|image_pad|>"
VIDEO_PAD = "<|video_pad|>"
_LOW_DETAIL_PIXELS = 512 * 512


class QwenVisionPrompter(QwenPrompter):
    def __init__(self, checkpoint: Checkpoint, reader: MediaReader, vision: QwenVisionConfig) -> None:
        super().__init__(checkpoint, reader)
        images = read_processor(checkpoint, QwenImageProcessor)
        self._merge = vision.spatial_merge_size
        self.frames_per_item = vision.temporal_patch_size
        self.unit = vision.patch_size * self._merge  # pixels on a token's side
        self._image_sizing = QwenSizing(self.unit, images.min_area, images.max_area)

    def variables(self, conversation: Conversation) -> dict[str, Any]:
        first, *rest = conversation.messages
        texts = [part for part in first.parts if isinstance(part, str)]
        if conversation.tools and first.role == "system" and len(texts) == len(first.parts):
            first = replace(first, content="".join(texts))  # Omni Thinking's template fails on parts here.
        messages = [first if first.role == "system" else _with_texts_joined(first), *map(_with_texts_joined, rest)]
        return super().variables(replace(conversation, messages=messages))

    def assemble(self, tokens: Sequence[int], runs: Sequence[Run]) -> Prompt:
        prompt = super().assemble(tokens, runs)
        if not runs:
            return prompt
        positioned = [run for run in runs if isinstance(run, PositionedRun)]
        return replace(prompt, positions=timeline.prompt_positions(prompt, positioned))

    def expand_image(self, media: Media, options: Options, reader: MediaReader) -> Expansion:
        sizing = requested_sizing(self._image_sizing, media, options)
        pixels = reader.image(media.source, sizing.resizes)
        return Expansion(IMAGE_PAD, [replace(self.picture_run([pixels]), starts_part=True)])

    def picture_run(self, frames: Sequence[Pixels], time: float = 0) -> PositionedRun:
        """`frames` is one image, or the frames of a video that are encoded together."""
        height, width, _ = frames[0].shape
        rows = height // self.unit
        columns = width // self.unit
        item = MediaItem.of("image", np.stack(frames), rows * columns * self._merge**2)
        return PositionedRun(item, rows * columns, positions=timeline.grid_positions(time, rows, columns))


def requested_sizing(sizing: QwenSizing, media: Media, options: Options) -> QwenSizing:
    """Applies the bounds that the request sets on an image or a frame. Where they clash, the upper one holds."""
    limit = MAX_PIXELS if media.kind == "video" else sizing.max_pixels
    if media.low_detail:
        limit = _LOW_DETAIL_PIXELS
    max_pixels = min(number(options, "max_pixels", sizing.max_pixels), limit)
    min_pixels = min(number(options, "min_pixels", sizing.min_pixels), max_pixels)
    return replace(sizing, min_pixels=min_pixels, max_pixels=max_pixels)


def _with_texts_joined(message: Message) -> Message:
    """The template would join adjacent texts too, but in quadratic time."""
    if isinstance(message.content, str):
        return message
    parts: list[str | Media] = []
    for is_text, group in groupby(message.content, lambda part: isinstance(part, str)):
        adjacent = list(group)
        parts += ["".join(map(str, adjacent))] if is_text else adjacent
    return replace(message, content=parts)
