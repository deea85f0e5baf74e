"""Gemma 3. Its smallest models take only text, and the others images too."""

from moonlet.models.family import Family
from moonlet.models.gemma.network import text_network, vision_network
from moonlet.models.gemma.prompter import GemmaPrompter, GemmaVisionPrompter

TEXT = Family(text_network, GemmaPrompter)
VISION = Family(vision_network, GemmaVisionPrompter)
