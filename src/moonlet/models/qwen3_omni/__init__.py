"""Qwen3-Omni: a thinker that sees and hears, and in the Instruct model a talker that speaks."""

from moonlet.models.family import Family
from moonlet.models.qwen3_omni.network import network
from moonlet.models.qwen3_omni.prompter import OmniPrompter

FAMILY = Family(network, OmniPrompter)
