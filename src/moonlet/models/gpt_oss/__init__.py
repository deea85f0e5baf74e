"""OpenAI's gpt-oss."""

from moonlet.models.family import Family
from moonlet.models.gpt_oss.network import network
from moonlet.models.prompter import Prompter

FAMILY = Family(network, Prompter)
