"""Which family serves which checkpoint."""

from moonlet.errors import LoadError
from moonlet.models import granite, kimi, llama, qwen3_omni, smolvlm
from moonlet.models.family import Family
from moonlet.weights.checkpoint import Checkpoint

_FAMILIES = {
    "GraniteMoeForCausalLM": granite.FAMILY,
    "KimiK25ForConditionalGeneration": kimi.K2,
    "KimiVLForConditionalGeneration": kimi.VL,
    "LlamaForCausalLM": llama.FAMILY,
    "Qwen3OmniMoeForConditionalGeneration": qwen3_omni.FAMILY,
    "SmolVLMForConditionalGeneration": smolvlm.FAMILY,
}


def family_of(checkpoint: Checkpoint) -> Family:
    [architecture, *_] = checkpoint.config.get("architectures") or ["an unnamed architecture"]
    if architecture not in _FAMILIES:
        supported = ", ".join(_FAMILIES)
        raise LoadError(f"{checkpoint.name} is {architecture}, which moonlet does not support; it runs {supported}.")
    return _FAMILIES[architecture]
