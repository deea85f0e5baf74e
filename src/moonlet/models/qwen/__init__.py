"""Qwen3, dense or with experts; Qwen3-VL, which adds sight; and Qwen3-Omni, which also hears and speaks.

Their successors are hybrids with recurrent layers: Qwen3-Next, and Qwen3.5, as which 3.6 and 3.8 are published too.
Qwen3.8-Flash-Next adds residual streams, sparse attention and a table of n-grams to those.
"""

from moonlet.models.family import Family
from moonlet.models.qwen import qwen2, qwen2_5_vl
from moonlet.models.qwen.flash_network import flash_text_network, flash_vl_network
from moonlet.models.qwen.hybrid_network import hybrid_text_network, hybrid_vl_network
from moonlet.models.qwen.hybrid_prompter import Qwen35Prompter, Qwen35VlPrompter
from moonlet.models.qwen.network import text_network, vl_network
from moonlet.models.qwen.omni_network import omni_network
from moonlet.models.qwen.omni_prompter import OmniPrompter
from moonlet.models.qwen.prompter import QwenPrompter
from moonlet.models.qwen.qwen2_5_vl_prompter import Qwen25VlPrompter
from moonlet.models.qwen.vl_prompter import Qwen3VlPrompter

QWEN2 = Family(qwen2.network, qwen2.Qwen2Prompter)
QWEN2_5_VL = Family(qwen2_5_vl.network, Qwen25VlPrompter)
TEXT = Family(text_network, QwenPrompter, can_pool=True)
VL = Family(vl_network, Qwen3VlPrompter, can_pool=True)
OMNI = Family(omni_network, OmniPrompter)
NEXT = Family(hybrid_text_network, QwenPrompter)
HYBRID_TEXT = Family(hybrid_text_network, Qwen35Prompter)
HYBRID_VL = Family(hybrid_vl_network, Qwen35VlPrompter)
FLASH_TEXT = Family(flash_text_network, Qwen35Prompter)
FLASH_VL = Family(flash_vl_network, Qwen35VlPrompter)
