"""Llama, as SmolLM2 uses it."""

from moonlet.models.decoders.gqa import GqaTextConfig, gqa_decoder
from moonlet.models.family import Family, Network, Wanted
from moonlet.models.prompter import Prompter
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.loader import Loader


def network(checkpoint: Checkpoint, load: Loader, wanted: Wanted) -> Network:
    return Network(gqa_decoder(checkpoint.parse(GqaTextConfig), load))


FAMILY = Family(network, Prompter)
