"""Llama 3, and the models that share its architecture, such as SmolLM2."""

from moonlet.models.decoders.gqa import GqaTextConfig, gqa_decoder
from moonlet.models.family import Family, Network, Wanted
from moonlet.models.template_prompter import TemplatePrompter
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.loader import Loader


def network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    return Network(gqa_decoder(checkpoint.parse(GqaTextConfig), load))


class LlamaPrompter(TemplatePrompter):
    end_tokens = ("<|eot_id|>", "<|eom_id|>")
    splits_reasoning = True


FAMILY = Family(network, LlamaPrompter)
