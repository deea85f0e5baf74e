"""Gemma 3's prompts. An image is squeezed into a square."""

from PIL import Image

from moonlet.inputs.chat.conversation import Media
from moonlet.inputs.chat.markers import CALLS, Markers
from moonlet.inputs.media.reader import MediaReader
from moonlet.inputs.media.resize import Resize
from moonlet.inputs.prompt import MediaItem
from moonlet.models.expansion import Expansion, Run
from moonlet.models.gemma.config import GemmaConfig
from moonlet.models.options import Options
from moonlet.models.template_prompter import TemplatePrompter
from moonlet.weights.checkpoint import Checkpoint

_START = "<start_of_image>"
_PAD = "<image_soft_token>"


class GemmaPrompter(TemplatePrompter):
    end_tokens = ("<end_of_turn>",)
    markers = Markers(calls=CALLS["hermes"])  # Gemma 3 has no format of its own, and follows the one that it is shown.


class GemmaVisionPrompter(GemmaPrompter):
    slots = {"image": _START}

    def __init__(self, checkpoint: Checkpoint, reader: MediaReader) -> None:
        super().__init__(checkpoint, reader)
        config = checkpoint.parse(GemmaConfig)
        vision = config.vision_config
        self._resize = Resize((vision.image_size, vision.image_size), Image.Resampling.BILINEAR)
        self._patches = (vision.image_size // vision.patch_size) ** 2
        self._tokens = config.mm_tokens_per_image
        # Many GGUF files have cut the vocabulary before the placeholder. The encoder replaces its embedding anyway.
        self._pad = _PAD if _PAD in self.tokenizer.control else "<pad>"
        self.pads = (self._pad,)

    def expand(self, media: Media, options: Options, reader: MediaReader) -> Expansion:
        pixels = reader.image(media.source, lambda size: [self._resize])
        item = MediaItem.of("image", pixels, self._patches, bidirectional=True)
        return Expansion(f"\n\n{_START}{self._pad}<end_of_image>\n\n", [Run(item, self._tokens)])
