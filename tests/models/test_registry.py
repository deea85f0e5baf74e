import subprocess
import sys

import pytest

from fixtures.miniatures import write_json
from moonlet import LLM, LoadError
from moonlet.models import registry
from moonlet.models.family import EncoderFamily, Family


def test_every_entry_names_a_family():
    assert {type(registry._imported(name)) for name in registry._FAMILIES.values()} == {Family, EncoderFamily}


def test_a_server_begins_to_load_before_it_has_imported_a_family_or_the_web_stack():
    script = "import sys, moonlet.entrypoints.cli.serve; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "moonlet.models.registry" in imported
    assert not imported & {"moonlet.models.qwen", "fastapi", "uvicorn", "rich", "huggingface_hub"}


@pytest.mark.parametrize(
    ("architecture", "keys", "known_as", "nearest"),
    [
        ("Gemma2ForCausalLM", {}, "Gemma 2", "Gemma 3"),
        ("Llama4ForConditionalGeneration", {"vision_config": {}}, "Llama 4", "Llama 3"),
        ("Qwen2VLForConditionalGeneration", {"vision_config": {}}, "Qwen 2 VL", "Qwen2.5-VL"),
        ("DeepseekV2ForCausalLM", {"n_routed_experts": 64}, "Deepseek V2", "DeepSeek-V3 and R1"),
        ("ModernBertModel", {}, "Modern Bert", "BERT and XLM-RoBERTa"),
        ("ChatGLMModel", {}, "Chat GLM", "GLM-4.5 to 4.7"),
        ("Phi3ForCausalLM", {}, "Phi 3", "Llama 3"),
        ("OlmoeForCausalLM", {"num_experts": 64}, "Olmoe", "Qwen3-MoE"),
        ("LlavaForConditionalGeneration", {"vision_config": {}}, "Llava", "Qwen3-VL"),
    ],
)
def test_a_refusal_names_the_model_the_nearest_and_the_page(architecture, keys, known_as, nearest, tmp_path):
    write_json(tmp_path / "config.json", {"architectures": [architecture], **keys})
    with pytest.raises(LoadError) as error:
        LLM(tmp_path)
    assert f"is {known_as} ({architecture})" in str(error.value)
    assert f"The nearest that it runs is {nearest}, such as " in str(error.value)
    assert "docs/models.md" in str(error.value)
