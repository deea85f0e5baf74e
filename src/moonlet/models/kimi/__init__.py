"""Kimi-VL and Kimi-K2.5, K2.6 and K2.7-Code: MoonViT on a DeepSeek-V3 decoder."""

from moonlet.models.family import Family
from moonlet.models.kimi.k2_prompter import K2Prompter
from moonlet.models.kimi.network import network
from moonlet.models.kimi.prompter import VlPrompter

VL = Family(network, VlPrompter)
K2 = Family(network, K2Prompter)
