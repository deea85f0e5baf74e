"""SmolVLM2: a SigLIP tower over square tiles, and a Llama decoder."""

from moonlet.models.family import Family
from moonlet.models.smolvlm.network import network
from moonlet.models.smolvlm.prompter import SmolVlmPrompter

FAMILY = Family(network, SmolVlmPrompter)
