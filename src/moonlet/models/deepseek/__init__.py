"""DeepSeek-V3, V3.1 and R1."""

from moonlet.chat.markers import CALLS, THINKING, Markers
from moonlet.media.reader import MediaReader
from moonlet.models.decoders.mla import mla_decoder
from moonlet.models.family import Network, Wanted
from moonlet.models.prompter import Prompter
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.loader import Loader


def network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    return Network(mla_decoder(checkpoint.config, load))


class DeepseekPrompter(Prompter):
    raw_arguments = True

    def __init__(self, checkpoint: Checkpoint, reader: MediaReader) -> None:
        super().__init__(checkpoint, reader)
        self.markers = Markers(THINKING["deepseek_r1"], CALLS["deepseek_v31"]).among(self.tokenizer.control)
