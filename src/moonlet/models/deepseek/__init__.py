"""DeepSeek-V3, V3.1 and R1."""

from moonlet.common.errors import RequestError
from moonlet.inputs.chat.conversation import Conversation
from moonlet.inputs.chat.markers import CALLS, THINKING, Markers
from moonlet.inputs.media.reader import MediaReader
from moonlet.models.decoders.mla import MlaTextConfig, mla_decoder
from moonlet.models.family import Network, Wanted
from moonlet.models.prompter import Prompter
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.loader import Loader


def network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    return Network(mla_decoder(checkpoint.parse(MlaTextConfig), load))


class DeepseekPrompter(Prompter):
    splits_reasoning = True
    _fences_calls = False

    def __init__(self, checkpoint: Checkpoint, reader: MediaReader) -> None:
        super().__init__(checkpoint, reader)
        self.markers = Markers(THINKING["deepseek_r1"], CALLS["deepseek_v31"]).among(self.tokenizer.control)

    def use_template(self, source: str) -> None:
        super().use_template(source)
        self._fences_calls = "```json" in source

    @property
    def takes_tools(self) -> bool:
        return super().takes_tools and not self._fences_calls

    def render(self, conversation: Conversation) -> str:
        if conversation.tools and self._fences_calls:
            raise RequestError("moonlet reads the tool calls of DeepSeek-V3.1, but not those of V3 and R1", "tools")
        return super().render(conversation)
