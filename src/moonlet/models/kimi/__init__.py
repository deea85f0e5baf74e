"""Moonshot's models.

Kimi-K2 and Moonlight are DeepSeek-V3's decoder, and Kimi-VL and K2.5 put MoonViT before it. Kimi-Linear and K3 replace
most of its attention by recurrent layers.
"""

from moonlet.models.family import Family
from moonlet.models.kimi.hybrid_network import k3_network, linear_network
from moonlet.models.kimi.k2_prompter import K2Prompter, K25Prompter
from moonlet.models.kimi.k3_prompter import K3VisionPrompter, k2_or_k3_prompter
from moonlet.models.kimi.network import network
from moonlet.models.kimi.prompter import has_kimi_vocabulary
from moonlet.models.kimi.vision_prompter import KimiVlPrompter

__all__ = ["K3", "K25", "LINEAR", "VL", "K2Prompter", "has_kimi_vocabulary"]

VL = Family(network, KimiVlPrompter)
K25 = Family(network, K25Prompter)
LINEAR = Family(linear_network, k2_or_k3_prompter)
K3 = Family(k3_network, K3VisionPrompter)
