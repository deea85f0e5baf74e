"""DeepSeek-V3, V3.1 and R1."""

from moonlet.inputs.chat.markers import CALLS, THINKING, Markers
from moonlet.models.decoders.mla import MlaTextConfig, mla_decoder
from moonlet.models.family import Family, Network, Wanted
from moonlet.models.template_prompter import TemplatePrompter
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.loader import Loader


def network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    return Network(mla_decoder(checkpoint.parse(MlaTextConfig), load))


class DeepseekPrompter(TemplatePrompter):
    splits_reasoning = True

    def usual_markers(self) -> Markers:
        return Markers(THINKING["deepseek_r1"], CALLS["deepseek_v31"]).among(self.tokenizer.control)


FAMILY = Family(network, DeepseekPrompter)
