"""Mistral is Llama's decoder with a sliding window, and Mixtral adds experts."""

from moonlet.models.decoders.gqa import SlidingTextConfig, gqa_decoder
from moonlet.models.family import Family, Network, Wanted
from moonlet.models.template_prompter import TemplatePrompter
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.loader import Loader


class MistralConfig(SlidingTextConfig, kw_only=True):
    @property
    def expert_width(self) -> int:
        return self.dense_width


def network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    return Network(gqa_decoder(checkpoint.parse(MistralConfig), load))


FAMILY = Family(network, TemplatePrompter)
