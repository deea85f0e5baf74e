"""SmolVLM's prompts. Each tile is an item of its own, so a large image spreads over several steps."""

from collections.abc import Sequence
from datetime import timedelta

import numpy as np
from PIL import Image

from moonlet.common.errors import RequestError
from moonlet.inputs.chat.conversation import Media
from moonlet.inputs.media.reader import MediaReader
from moonlet.inputs.media.video import Clip, Sampling
from moonlet.inputs.prompt import MediaItem
from moonlet.models.expansion import Expansion, Run
from moonlet.models.options import Options, count, number, switch
from moonlet.models.processor_files import processor_config
from moonlet.models.prompter import Prompter
from moonlet.models.smolvlm import tiles
from moonlet.models.smolvlm.config import image_config, vision_config
from moonlet.weights.checkpoint import Checkpoint

_PAD, _EDGE = "<image>", "<fake_token_around_image>"
_WHOLE = f"{_EDGE}<global-img>{_PAD}{_EDGE}"
_SMALL_NUMBERS = """zero one two three four five six seven eight nine ten
eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"""


class SmolVlmPrompter(Prompter):
    slots = {"image": _PAD, "video": "<video>"}
    foreign_kinds = ("video",)
    pads = (_PAD,)
    media_options = ("size", "do_image_splitting", "fps", "num_frames")

    def __init__(self, checkpoint: Checkpoint, reader: MediaReader) -> None:
        super().__init__(checkpoint, reader)
        config, images = vision_config(checkpoint), image_config(checkpoint)
        self._tile = config["image_size"]
        self._patches = (self._tile // config["patch_size"]) ** 2
        self._tokens = self._patches // config["scale_factor"] ** 2
        self._defaults: Options = {"size": {"longest_edge": 4 * self._tile}, "do_image_splitting": True} | images
        video = processor_config(checkpoint, "video_processor")
        sampling = {"fps": video.get("fps", 1), "max_frames": video.get("num_frames", 64)}
        self._video = sampling | video.get("video_sampling", {})

    def expand(self, media: Media, options: Options) -> Expansion:
        return self._expand_video(media, options) if media.kind == "video" else self._expand_image(media, options)

    def _expand_image(self, media: Media, options: Options) -> Expansion:
        longest_edge = _longest_edge(options.get("size") or self._defaults["size"])
        if media.low_detail:
            longest_edge = min(longest_edge, self._tile)
        image = self.reader.image(media.source)
        if not switch(options, "do_image_splitting", self._defaults["do_image_splitting"]):
            return self._expansion(_WHOLE, [tiles.whole(image, longest_edge, self._tile)])

        rows, whole = tiles.split(image, longest_edge, self._tile)
        lines = [
            "".join(f"{_EDGE}<row_{r}_col_{c + 1}>{_PAD}" for c in range(len(row))) for r, row in enumerate(rows, 1)
        ]
        markup = "\n".join([*lines, "", _WHOLE]) if rows else _WHOLE
        return self._expansion(markup, [*(tile for row in rows for tile in row), whole])

    def _expand_video(self, media: Media, options: Options) -> Expansion:
        """One tile for each frame, introduced in the words that the model was trained with."""
        fps, most = number(options, "fps", self._video["fps"]), self._video["max_frames"]
        per_frame = self._tokens + len(self.tokenizer.encode(_frame_markup(0))) - 1
        limit = min(count(options, "num_frames", most), most, self.budget.video_tokens // per_frame)

        def plan(clip: Clip) -> Sampling[Image.Image]:
            taken = max(1, min(round(fps * clip.seconds), limit, clip.frames))
            indices = np.linspace(0, clip.frames - 1, taken, dtype=int).tolist()
            return Sampling(indices, lambda frame: tiles.whole(frame, self._tile, self._tile))

        video = self.reader.video(media.source, plan)
        frames, length = _in_words(len(video.frames)), timedelta(seconds=int(video.clip.seconds))
        opening = f"You are provided the following series of {frames} frames from a {length} [H:MM:SS] video.\n"
        body = "".join(_frame_markup(int(index / video.clip.rate)) for index in video.indices)
        return self._expansion(f"{opening}{body}\n\n", video.frames)

    def _expansion(self, markup: str, images: Sequence[Image.Image]) -> Expansion:
        items = (MediaItem.of("image", np.asarray(image), self._patches) for image in images)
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
    tens = "twenty thirty forty fifty sixty seventy eighty ninety".split()[number // 10 - 2]  # noqa: SIM905
    return f"{tens}-{_in_words(number % 10)}" if number % 10 else tens
