"""Llama, as SmolLM2 uses it."""

from moonlet.models.decoders.gqa import gqa_decoder
from moonlet.models.family import Family, Network
from moonlet.models.prompter import Prompter

FAMILY = Family(lambda checkpoint, load, wanted: Network(gqa_decoder(checkpoint.config, load)), Prompter)
