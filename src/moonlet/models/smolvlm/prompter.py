"""SmolVLM's prompts. Each tile is an item of its own, so a large image spreads over several steps."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from moonlet.chat.conversation import Media, Message
from moonlet.errors import RequestError
from moonlet.media.reader import MediaReader
from moonlet.models.prompter import Expansion, Options, Prompter, Run, template_parts
from moonlet.models.smolvlm import tiles
from moonlet.models.smolvlm.config import image_config, vision_config
from moonlet.prompt import MediaItem
from moonlet.weights.checkpoint import Checkpoint

_PAD, _EDGE = "<image>", "<fake_token_around_image>"
_WHOLE = f"{_EDGE}<global-img>{_PAD}{_EDGE}"


class SmolVlmPrompter(Prompter):
    slots = {"image": _PAD}  # noqa: RUF012
    pads = (_PAD,)
    media_options = ("size", "do_image_splitting")

    def __init__(self, checkpoint: Checkpoint, reader: MediaReader) -> None:
        super().__init__(checkpoint, reader)
        config, images = vision_config(checkpoint), image_config(checkpoint)
        self._tile = config["image_size"]
        self._patches = (self._tile // config["patch_size"]) ** 2
        self._tokens = self._patches // config["scale_factor"] ** 2
        self._defaults = {"size": {"longest_edge": 4 * self._tile}, "do_image_splitting": True} | images

    def content(self, message: Message) -> list[dict[str, str]]:
        return template_parts(message)  # some revisions of the template drop content that is a string

    def expand(self, media: Media, options: Options) -> Expansion:
        longest_edge, splitting = _read_options({**self._defaults, **options})
        if media.low_detail:
            longest_edge = min(longest_edge, self._tile)
        image = self.reader.image(media.source)
        if not splitting:
            return self._expansion(_WHOLE, [tiles.whole(image, longest_edge, self._tile)])

        rows, whole = tiles.split(image, longest_edge, self._tile)
        lines = [
            "".join(f"{_EDGE}<row_{r}_col_{c + 1}>{_PAD}" for c in range(len(row))) for r, row in enumerate(rows, 1)
        ]
        markup = "\n".join([*lines, "", _WHOLE]) if rows else _WHOLE
        return self._expansion(markup, [*(tile for row in rows for tile in row), whole])

    def _expansion(self, markup: str, images: Sequence[Image.Image]) -> Expansion:
        items = (MediaItem.of("image", np.asarray(image), self._patches) for image in images)
        return Expansion(markup, [Run(item, self._tokens) for item in items])


def _read_options(options: Options) -> tuple[int, bool]:
    size, splitting = options["size"], options["do_image_splitting"]
    edge = size.get("longest_edge") if isinstance(size, dict) and len(size) == 1 else None
    if type(edge) is not int or not 1 <= edge <= tiles.MAX_EDGE:
        raise RequestError(f'must be {{"longest_edge": N}}, N from 1 to {tiles.MAX_EDGE}', "mm_processor_kwargs.size")
    if not isinstance(splitting, bool):
        raise RequestError("must be true or false", "mm_processor_kwargs.do_image_splitting")
    return edge, splitting
