"""OpenAI's gpt-oss."""

from moonlet.models.family import Family
from moonlet.models.gpt_oss.network import network
from moonlet.models.gpt_oss.prompter import HarmonyPrompter

FAMILY = Family(network, HarmonyPrompter)
