"""Which family serves which checkpoint."""

from moonlet.common.errors import LoadError
from moonlet.inputs.media.reader import MediaReader
from moonlet.models import bert, deepseek, granite, kimi, llama, qwen, smolvlm
from moonlet.models.family import EncoderFamily, Family
from moonlet.models.prompter import Prompter
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.config_schema import JsonConfig, OneOrMoreNames, as_list


class _Architectures(JsonConfig):
    architectures: OneOrMoreNames | None = None


def _kimi_or_deepseek(checkpoint: Checkpoint, reader: MediaReader) -> Prompter:
    """Moonshot and DeepSeek publish under the same architecture's name, so the vocabulary tells them apart."""
    if kimi.has_kimi_vocabulary(checkpoint):
        return kimi.K2Prompter(checkpoint, reader)
    return deepseek.DeepseekPrompter(checkpoint, reader)


_FAMILIES: dict[str, Family | EncoderFamily] = {
    **dict.fromkeys(bert.ARCHITECTURES, bert.FAMILY),
    "DeepseekV3ForCausalLM": Family(deepseek.network, _kimi_or_deepseek),
    "GraniteMoeForCausalLM": granite.FAMILY,
    "KimiK25ForConditionalGeneration": kimi.K25,
    "Kimi_K25ForConditionalGeneration": kimi.K25,  # as transformers saves it
    "KimiVLForConditionalGeneration": kimi.VL,
    "LlamaForCausalLM": llama.FAMILY,
    "Qwen3ForCausalLM": qwen.TEXT,
    "Qwen3ForSequenceClassification": qwen.TEXT,
    "Qwen3Model": qwen.TEXT,
    "Qwen3MoeForCausalLM": qwen.TEXT,
    "Qwen3OmniMoeForConditionalGeneration": qwen.OMNI,
    "Qwen3OmniMoeThinkerForConditionalGeneration": qwen.OMNI,
    "Qwen3VLForConditionalGeneration": qwen.VL,
    "Qwen3VLForSequenceClassification": qwen.VL,
    "Qwen3VLModel": qwen.VL,
    "Qwen3VLMoeForConditionalGeneration": qwen.VL,
    "SmolVLMForConditionalGeneration": smolvlm.FAMILY,
}


def family_of(checkpoint: Checkpoint) -> Family | EncoderFamily:
    names = as_list(checkpoint.parse(_Architectures).architectures)
    architecture = names[0] if names else "an unnamed architecture"
    if architecture not in _FAMILIES:
        supported = ", ".join(_FAMILIES)
        raise LoadError(f"{checkpoint.name} is {architecture}, which moonlet does not support; it runs {supported}.")
    return _FAMILIES[architecture]
