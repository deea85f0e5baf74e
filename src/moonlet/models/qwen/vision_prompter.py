"""What the prompts of Qwen3-VL and Qwen3-Omni share: pictures, and their places in time and space."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from moonlet.inputs.chat.conversation import Conversation, Media, Message
from moonlet.inputs.media.reader import MediaReader
from moonlet.inputs.prompt import MediaItem, Prompt
from moonlet.models.expansion import Expansion, Run
from moonlet.models.options import Options, number
from moonlet.models.qwen import timeline
from moonlet.models.qwen.config import image_config
from moonlet.models.qwen.pixels import MAX_PIXELS, Pixels, Sizing
from moonlet.models.qwen.prompter import QwenPrompter
from moonlet.models.qwen.timeline import Placed
from moonlet.weights.checkpoint import Checkpoint, Config

IMAGE_PAD, VIDEO_PAD = "<|image_pad|>", "<|video_pad|>"
_LOW_DETAIL_PIXELS = 512 * 512


class VisionPrompter(QwenPrompter):
    def __init__(self, checkpoint: Checkpoint, reader: MediaReader, vision: Config) -> None:
        super().__init__(checkpoint, reader)
        images = image_config(checkpoint)
        self._merge, self.pair = vision["spatial_merge_size"], vision["temporal_patch_size"]
        self.unit = vision["patch_size"] * self._merge
        self._image_sizing = Sizing(self.unit, images["min_pixels"], images["max_pixels"])

    def variables(self, conversation: Conversation) -> dict[str, Any]:
        first, *rest = conversation.messages
        texts = [part for part in first.parts if isinstance(part, str)]
        if conversation.tools and first.role == "system" and len(texts) == len(first.parts):
            first = replace(first, content="".join(texts))  # the template of Omni Thinking fails on parts here
        messages = [first if first.role == "system" else _joined(first), *map(_joined, rest)]
        return super().variables(replace(conversation, messages=messages))

    def assemble(self, tokens: Sequence[int], runs: Sequence[Run]) -> Prompt:
        prompt, placed = super().assemble(tokens, runs), [run for run in runs if isinstance(run, Placed)]
        return replace(prompt, positions=timeline.positions(prompt, placed)) if runs else prompt

    def expand_image(self, media: Media, options: Options) -> Expansion:
        pixels = limited(self._image_sizing, media, options).pixels(self.reader.image(media.source))
        return Expansion(IMAGE_PAD, [replace(self.picture([pixels]), first=True)])

    def picture(self, frames: Sequence[Pixels], time: float = 0) -> Placed:
        rows, columns = (side // self.unit for side in frames[0].shape[:2])
        item = MediaItem.of("image", np.stack(frames), rows * columns * self._merge**2)
        return Placed(item, rows * columns, places=timeline.grid(time, rows, columns))


def limited(sizing: Sizing, media: Media, options: Options) -> Sizing:
    """With the bounds that the request sets on an image or a frame."""
    limit = MAX_PIXELS if media.kind == "video" else sizing.max_pixels
    most = min(number(options, "max_pixels", sizing.max_pixels), _LOW_DETAIL_PIXELS if media.low_detail else limit)
    return replace(sizing, min_pixels=min(number(options, "min_pixels", sizing.min_pixels), most), max_pixels=most)


def _joined(message: Message) -> Message:
    """Adjacent texts as one. The template would join them too, but in quadratic time."""
    if isinstance(message.content, str):
        return message
    groups = groupby(message.content, lambda part: isinstance(part, str))
    parts = [part for is_text, group in groups for part in (["".join(map(str, group))] if is_text else group)]
    return replace(message, content=parts)
