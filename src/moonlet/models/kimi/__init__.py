"""Moonshot's models: Kimi-K2 and Moonlight are DeepSeek-V3's decoder, and Kimi-VL and K2.5 put MoonViT before it."""

from moonlet.models.family import Family
from moonlet.models.kimi.k2_prompter import K2Prompter, K25Prompter
from moonlet.models.kimi.network import network
from moonlet.models.kimi.prompter import has_kimi_vocabulary
from moonlet.models.kimi.vision_prompter import KimiVlPrompter

__all__ = ["K25", "VL", "K2Prompter", "has_kimi_vocabulary"]

VL = Family(network, KimiVlPrompter)
K25 = Family(network, K25Prompter)
