import pytest

from fixtures.copies import FORMATS, gptq, quantized, resaved, tensors_of
from moonlet import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.entrypoints.cli.layouts import layout_table
from moonlet.loading.hardware import Hardware
from moonlet.loading.model_spec import ModelSpec
from moonlet.loading.planner import Layout


def layout_of(folder, **flags):
    return Layout(ModelSpec.of(EngineConfig.from_flags(model=str(folder), **flags)), Hardware(0, 2**34))


def mlp_formats(layout):
    return {weight.format_name for weight in layout.whole.weights if weight.entry and ".mlp." in weight.entry.name}


@pytest.mark.parametrize(
    ("stored", "flag", "held"),
    [
        (None, None, "16-bit"),
        (None, "int8", "int8"),
        ("bytes deepseek", None, "FP8"),
        ("bytes deepseek", "int4", "int4"),
        ("bytes deepseek", "int8", "int8"),
        ("awq", None, "int4"),
        ("gptq 3 bits", "int4", "int3"),
    ],
)
def test_the_flag_bounds_the_bits_and_the_plan_names_what_is_held(stored, flag, held, llama, tmp_path):
    folder = quantized(llama, tmp_path, FORMATS[stored])[0] if stored else llama
    layout = layout_of(folder, quantization=flag)
    assert mlp_formats(layout) == {held}
    assert held in layout.check().weight_formats


def test_only_a_model_with_experts_is_advised_to_share_them(llama, granite):
    for folder, has_experts in (llama, False), (granite, True):
        layout = layout_of(folder, data_parallel_size=2)
        assert ("-dp 2 -ep" in layout_table(layout)) == has_experts
        assert ("--enable-expert-parallel" in layout._remedies(lambda other: True)) == has_experts


def test_a_flag_that_would_change_nothing_is_refused_unless_it_names_the_stored_format(llama, tmp_path):
    format = gptq(size=32, sym=True)
    tensors = tensors_of(quantized(llama, tmp_path, format)[0])
    head, _ = format.quantize(tensors.pop("lm_head.weight")[:64].float())
    tensors |= {f"lm_head.{name}": tensor for name, tensor in head.items()}
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"][:64]
    folder = resaved(llama, tmp_path / "all", tensors, quantization_config=format.config, vocab_size=64)
    layout_of(folder, quantization="int4").check()
    with pytest.raises(LoadError, match=r"--quantization int8 would change nothing, since .* is stored as .*int4"):
        layout_of(folder, quantization="int8").check()
