"""Kimi-K3's prompts, with and without images."""

from moonlet.common.errors import LoadError
from moonlet.inputs.chat import xtml
from moonlet.inputs.chat.conversation import Conversation
from moonlet.inputs.chat.markers import CALLS, THINKING, Markers
from moonlet.inputs.media.reader import MediaReader
from moonlet.inputs.media.resize import Size
from moonlet.models.kimi.k2_prompter import K2Prompter
from moonlet.models.kimi.k3_markup import IMAGE_SLOT, K3Markup
from moonlet.models.kimi.prompter import KimiPrompter
from moonlet.models.kimi.vision_prompter import PAD, VisionPrompter
from moonlet.models.processor_files import added_tokens
from moonlet.models.prompter import Prompter
from moonlet.weights.checkpoint import Checkpoint


class K3Prompter(KimiPrompter):
    end_tokens = (xtml.END_OF_MESSAGE, "[EOS]")
    markers = Markers(THINKING["kimi_k3"], CALLS["kimi_k3"])

    def __init__(self, checkpoint: Checkpoint, reader: MediaReader) -> None:
        super().__init__(checkpoint, reader)
        for name in xtml.TOKENS:
            if name not in self.tokenizer.control:
                raise LoadError(f"The tokenizer of {checkpoint.name} lacks {name}, which Kimi-K3's chats need.")
        # Converters add a Jinja port of the format, which cannot tokenize as Moonshot does. Only an operator's counts.
        self._template = None
        self.template_source = None

    @property
    def takes_tools(self) -> bool:
        return self._template is None or super().takes_tools

    def render(self, conversation: Conversation) -> str:
        return super().render(conversation) if self._template else K3Markup(conversation, self.escape).render()


class K3VisionPrompter(K3Prompter, VisionPrompter):
    slots = {"image": IMAGE_SLOT}
    media_options = ("max_pixels",)

    def image_markup(self, size: Size) -> str:
        width, height = size
        return f"<|media_begin|>image {width}x{height}<|media_content|>{PAD}<|media_end|>"


def k2_or_k3_prompter(checkpoint: Checkpoint, reader: MediaReader) -> Prompter:
    """Kimi-Linear chats as K2 does. K3's text model has the same architecture, and the vocabulary tells them apart."""
    added = added_tokens(checkpoint, checkpoint.json("tokenizer.json"))
    is_k3 = any(entry["content"] == xtml.END_OF_MESSAGE for entry in added.values())
    return K3Prompter(checkpoint, reader) if is_k3 else K2Prompter(checkpoint, reader)
