"""Which family serves which checkpoint."""

import pkgutil
import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from moonlet.common.errors import LoadError
from moonlet.inputs.media.reader import MediaReader
from moonlet.models.family import EncoderFamily, Family
from moonlet.models.prompter import Prompter
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.config_schema import JsonConfig, OneOrMoreNames, as_list


class _Architectures(JsonConfig):
    architectures: OneOrMoreNames | None = None


class Entry(NamedTuple):
    known_as: str  # the name that people know
    architectures: Mapping[str, str]  # For each name in config.json, it has the family's package and its name there.
    example: str  # a checkpoint on the Hub, to suggest in a refusal
    sees: bool = False
    has_experts: bool = False


_ENCODER_BASES = "Bert", "Roberta", "XLMRoberta"
_ENCODER_HEADS = "Model", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification"
_ENCODERS = (*(base + head for base in _ENCODER_BASES for head in _ENCODER_HEADS), "BertForPreTraining")

# Of the entries that are equally near to a refused model, the first is suggested.
_ENTRIES = [
    Entry("Llama 3", {"LlamaForCausalLM": "llama:FAMILY"}, "meta-llama/Llama-3.1-8B-Instruct"),
    Entry(
        "Qwen3",
        dict.fromkeys(["Qwen3ForCausalLM", "Qwen3ForSequenceClassification", "Qwen3Model"], "qwen:TEXT"),
        "Qwen/Qwen3-8B",
    ),
    Entry("Qwen3-MoE", {"Qwen3MoeForCausalLM": "qwen:TEXT"}, "Qwen/Qwen3-30B-A3B", has_experts=True),
    Entry(
        "Qwen3-VL",
        dict.fromkeys(
            [
                "Qwen3VLForConditionalGeneration",
                "Qwen3VLMoeForConditionalGeneration",
                "Qwen3VLForSequenceClassification",
                "Qwen3VLModel",
            ],
            "qwen:VL",
        ),
        "Qwen/Qwen3-VL-8B-Instruct",
        sees=True,
    ),
    Entry(
        "Qwen3-Omni",
        {
            "Qwen3OmniMoeForConditionalGeneration": "qwen:OMNI",
            "Qwen3OmniMoeThinkerForConditionalGeneration": "qwen:OMNI",
        },
        "Qwen/Qwen3-Omni-30B-A3B-Instruct",
        sees=True,
        has_experts=True,
    ),
    Entry(
        "Qwen3.5 to 3.8",
        {
            "Qwen3_5ForConditionalGeneration": "qwen:HYBRID_VL",
            "Qwen3_5MoeForConditionalGeneration": "qwen:HYBRID_VL",
            "Qwen3_5ForCausalLM": "qwen:HYBRID_TEXT",
            "Qwen3_5MoeForCausalLM": "qwen:HYBRID_TEXT",
        },
        "Qwen/Qwen3.6-35B-A3B",
        sees=True,
        has_experts=True,
    ),
    Entry(
        "Qwen3.8-Flash-Next",
        {"Qwen4ExpForConditionalGeneration": "qwen:FLASH_VL", "Qwen4ExpForCausalLM": "qwen:FLASH_TEXT"},
        "Qwen/Qwen3.8-Flash-Next",
        sees=True,
        has_experts=True,
    ),
    Entry("Qwen3-Next", {"Qwen3NextForCausalLM": "qwen:NEXT"}, "Qwen/Qwen3-Next-80B-A3B-Instruct", has_experts=True),
    Entry(
        "Qwen2.5", {"Qwen2ForCausalLM": "qwen:QWEN2", "Qwen2MoeForCausalLM": "qwen:QWEN2"}, "Qwen/Qwen2.5-7B-Instruct"
    ),
    Entry(
        "Qwen2.5-VL",
        {"Qwen2_5_VLForConditionalGeneration": "qwen:QWEN2_5_VL"},
        "Qwen/Qwen2.5-VL-7B-Instruct",
        sees=True,
    ),
    Entry(
        "Gemma 3",
        {"Gemma3ForCausalLM": "gemma:TEXT", "Gemma3ForConditionalGeneration": "gemma:VISION"},
        "google/gemma-3-4b-it",
        sees=True,
    ),
    Entry("gpt-oss", {"GptOssForCausalLM": "gpt_oss:FAMILY"}, "openai/gpt-oss-20b", has_experts=True),
    Entry(
        "Mistral",
        {"MistralForCausalLM": "mistral:MISTRAL", "MinistralForCausalLM": "mistral:MISTRAL"},
        "mistralai/Mistral-7B-Instruct-v0.3",
    ),
    Entry(
        "Mixtral", {"MixtralForCausalLM": "mistral:MIXTRAL"}, "mistralai/Mixtral-8x7B-Instruct-v0.1", has_experts=True
    ),
    Entry(
        "GLM-4.5 to 4.7",
        {"Glm4MoeForCausalLM": "glm:FAMILY", "Glm4MoeLiteForCausalLM": "glm:FLASH"},
        "zai-org/GLM-4.5-Air",
        has_experts=True,
    ),
    Entry(
        "DeepSeek-V3 and R1",
        {"DeepseekV3ForCausalLM": "deepseek:FAMILY"},
        "deepseek-ai/DeepSeek-V3.1",
        has_experts=True,
    ),
    Entry("Kimi-K3", {"KimiK3ForConditionalGeneration": "kimi:K3"}, "moonshotai/Kimi-K3", sees=True, has_experts=True),
    Entry(
        "Kimi-Linear",
        {"KimiLinearForCausalLM": "kimi:LINEAR"},
        "moonshotai/Kimi-Linear-48B-A3B-Instruct",
        has_experts=True,
    ),
    Entry(
        "Kimi-K2",
        # transformers saves the second spelling.
        {"KimiK25ForConditionalGeneration": "kimi:K25", "Kimi_K25ForConditionalGeneration": "kimi:K25"},
        "moonshotai/Kimi-K2.5",
        sees=True,
        has_experts=True,
    ),
    Entry(
        "Kimi-VL",
        {"KimiVLForConditionalGeneration": "kimi:VL"},
        "moonshotai/Kimi-VL-A3B-Instruct",
        sees=True,
        has_experts=True,
    ),
    Entry(
        "Granite MoE",
        {"GraniteMoeForCausalLM": "granite:FAMILY"},
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        has_experts=True,
    ),
    Entry(
        "SmolVLM2",
        {"SmolVLMForConditionalGeneration": "smolvlm:FAMILY"},
        "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
        sees=True,
    ),
    Entry("BERT and XLM-RoBERTa", dict.fromkeys(_ENCODERS, "bert:FAMILY"), "sentence-transformers/all-MiniLM-L6-v2"),
]
_FAMILIES = {name: family for entry in _ENTRIES for name, family in entry.architectures.items()}


def family_of(checkpoint: Checkpoint) -> Family | EncoderFamily:
    names = as_list(checkpoint.parse(_Architectures).architectures)
    if not names:
        raise LoadError(f"{checkpoint.describe('config.json')} has no `architectures`. {_supported()}")
    if names[0] not in _FAMILIES:
        keys = str(checkpoint.config)  # The keys may be nested, and each family has its own spellings.
        has_experts = bool(re.search(r"_experts': [1-9]", keys))
        raise refusal(checkpoint.name, names[0], sees="vision_config" in keys, has_experts=has_experts)
    family = _imported(_FAMILIES[names[0]])
    # Moonshot and DeepSeek publish under the same architecture's name, so the vocabulary tells them apart.
    if names[0] == "DeepseekV3ForCausalLM":
        return Family(family.network, _kimi_or_deepseek)
    return family


def _imported(name: str) -> Any:
    """A start imports only the family that it needs."""
    return pkgutil.resolve_name(f"moonlet.models.{name}")


def _kimi_or_deepseek(checkpoint: Checkpoint, reader: MediaReader) -> Prompter:
    from moonlet.models import deepseek, kimi

    if kimi.has_kimi_vocabulary(checkpoint):
        return kimi.K2Prompter(checkpoint, reader)
    return deepseek.DeepseekPrompter(checkpoint, reader)


def refusal(name: str, architecture: str, sees: bool = False, has_experts: bool = False) -> LoadError:
    """`architecture` is a class of transformers, or GGUF's name for one."""
    words = _words(architecture)

    def nearness(entry: Entry) -> tuple[bool, bool, int, bool]:
        """The same line of models counts most, and then taking the same inputs."""
        shared = max(_shared_words(words, _words(own)) for own in entry.architectures)
        # A line's name may come later too, as in ModernBert and ChatGLM.
        same_line = any(_words(own)[0].lower() in map(str.lower, words) for own in entry.architectures)
        return same_line, entry.sees == sees, shared, entry.has_experts == has_experts

    nearest = max(_ENTRIES, key=nearness)
    return LoadError(
        f"{name} is {' '.join(words)} ({architecture}), which moonlet does not support. "
        f"The nearest that it runs is {nearest.known_as}, such as {nearest.example}. {_supported()}"
    )


def _supported() -> str:
    names = ", ".join(sorted((entry.known_as for entry in _ENTRIES), key=str.lower))
    return f"The page docs/models.md lists the models that work: {names}."


def _words(architecture: str) -> list[str]:
    """From `Qwen2_5OmniForConditionalGeneration` it gives Qwen, 2.5 and Omni."""
    model = re.sub(r"(?<=.)(For[A-Z].*|(LMHead)?Model)$", "", architecture)
    words = re.findall(r"V?\d+(?:_\d+)?|[A-Z]+(?![a-z])|[A-Z]?[a-z]+", model)
    return [word[0].upper() + word[1:].replace("_", ".") for word in words]


def _shared_words(first: Sequence[str], second: Sequence[str]) -> int:
    """Counts the words at the start of both. A version also matches its successors, as 2 does 2.5."""
    majors = ([word.lower().partition(".")[0] for word in words] for words in (first, second))
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(*majors, strict=False))))
