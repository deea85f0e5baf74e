"""SmolVLM's prompts. Each tile is an item of its own, so a large image spreads over several steps."""

from collections.abc import Sequence
from datetime import timedelta

import numpy as np

from moonlet.common.errors import RequestError
from moonlet.inputs.chat.conversation import Media
from moonlet.inputs.media.clip import Clip, Sampling
from moonlet.inputs.media.reader import MediaReader
from moonlet.inputs.media.resize import Pixels
from moonlet.inputs.prompt import MediaItem
from moonlet.models.expansion import Expansion, Run
from moonlet.models.options import VIDEO_OPTIONS, Options, VideoOptions, switch
from moonlet.models.processor_files import read_processor
from moonlet.models.prompter import Prompter
from moonlet.models.smolvlm import tiles
from moonlet.models.smolvlm.config import SmolVlmConfig, SmolVlmImageProcessor, SmolVlmVideoProcessor
from moonlet.weights.checkpoint import Checkpoint

_PAD = "<image>"
_EDGE = "<fake_token_around_image>"
_WHOLE = f"{_EDGE}<global-img>{_PAD}{_EDGE}"
_SMALL_NUMBERS = """zero one two three four five six seven eight nine ten
eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"""
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"


class SmolVlmPrompter(Prompter):
    slots = {"image": _PAD, "video": "<video>"}
    foreign_kinds = ("video",)
    pads = (_PAD,)
    media_options = ("size", "do_image_splitting", *VIDEO_OPTIONS)

    def __init__(self, checkpoint: Checkpoint, reader: MediaReader) -> None:
        super().__init__(checkpoint, reader)
        config = checkpoint.parse(SmolVlmConfig)
        images = read_processor(checkpoint, SmolVlmImageProcessor)
        self._tile = config.vision_config.image_size
        self._patches = (self._tile // config.vision_config.patch_size) ** 2
        self._tokens = self._patches // config.scale_factor**2
        self._default_edge = min(images.size.longest_edge if images.size else 4 * self._tile, tiles.MAX_EDGE)
        self._splits_images = images.do_image_splitting
        self._video = read_processor(checkpoint, SmolVlmVideoProcessor, "video_processor")

    def expand(self, media: Media, options: Options, reader: MediaReader) -> Expansion:
        if media.kind == "video":
            return self._expand_video(media, options, reader)
        return self._expand_image(media, options, reader)

    def _expand_image(self, media: Media, options: Options, reader: MediaReader) -> Expansion:
        longest_edge = self._default_edge if options.get("size") is None else _longest_edge(options["size"])
        if media.low_detail:
            longest_edge = min(longest_edge, self._tile)
        splits = switch(options, "do_image_splitting", self._splits_images)
        resizes = tiles.resizes_to_tiles if splits else tiles.resizes_to_one_tile
        pixels = reader.image(media.source, lambda size: resizes(size, longest_edge, self._tile))

        rows, whole = tiles.split(pixels, self._tile)
        markup = ""
        for number, row in enumerate(rows, 1):
            markup += "".join(f"{_EDGE}<row_{number}_col_{column + 1}>{_PAD}" for column in range(len(row))) + "\n"
        markup += f"\n{_WHOLE}" if rows else _WHOLE
        return self._expansion(markup, [*(tile for row in rows for tile in row), whole])

    def _expand_video(self, media: Media, options: Options, reader: MediaReader) -> Expansion:
        """Each frame is one tile, introduced in the words that the model was trained with."""
        video = reader.video(media.source, lambda clip: self._plan_sampling(clip, options))
        frames = _in_words(len(video.frames))
        length = timedelta(seconds=int(video.clip.seconds))
        opening = f"You are provided the following series of {frames} frames from a {length} [H:MM:SS] video.\n"
        body = "".join(_frame_markup(int(index / video.clip.rate)) for index in video.indices)
        return self._expansion(f"{opening}{body}\n\n", video.frames)

    def _plan_sampling(self, clip: Clip, options: Options) -> Sampling:
        asked = VideoOptions.of(options, self._video.frame_rate, self._video.max_frames)
        tokens_per_frame = self._tokens + len(self.tokenizer.encode(_frame_markup(0))) - 1
        affordable = self.budget.video_tokens // tokens_per_frame
        taken = max(1, min(round(asked.fps * clip.seconds), asked.max_frames, affordable, clip.frames))
        indices = np.linspace(0, clip.frames - 1, taken, dtype=int).tolist()
        return Sampling(indices, tiles.resizes_to_one_tile(clip.size, self._tile, self._tile))

    def _expansion(self, markup: str, images: Sequence[Pixels]) -> Expansion:
        items = [MediaItem.of("image", pixels, self._patches) for pixels in images]
        return Expansion(markup, [Run(item, self._tokens) for item in items])


def _longest_edge(size: object) -> int:
    edge = size.get("longest_edge") if isinstance(size, dict) and len(size) == 1 else None
    if type(edge) is not int or not 1 <= edge <= tiles.MAX_EDGE:
        raise RequestError(f'must be {{"longest_edge": N}}, N from 1 to {tiles.MAX_EDGE}', "mm_processor_kwargs.size")
    return edge


def _frame_markup(seconds: int) -> str:
    return f"\nFrame from {seconds // 60:02}:{seconds % 60:02}:{_WHOLE}"


def _in_words(number: int) -> str:
    if number < 20:
        return _SMALL_NUMBERS.split()[number]
    if number >= 100:
        return str(number)
    tens = _TENS.split()[number // 10 - 2]
    return f"{tens}-{_in_words(number % 10)}" if number % 10 else tens
