import pytest

from moonlet import LoadError
from moonlet.weights.quantization.methods import scheme_of


def compressed(format="pack-quantized", weights=None, **others):
    group = {"weights": {"num_bits": 4} | (weights or {})}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"g": group}} | others


@pytest.mark.parametrize(
    ("quantization", "name"),
    [
        ({"quant_method": "bitsandbytes"}, "quantized as bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "an unnamed format"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "bits": 7}, "7 bits"),
        ({"quant_method": "awq", "version": "GEMV"}, "gemv"),
        ({"quant_method": "auto-round", "packing_format": "mlx"}, "mlx"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "W4A16_AWQ"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W8A8_SQ"}}}, "W8A8_SQ"),
        ({"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp6_e2m3"}}}, "fp6_e2m3"),
        (compressed("marlin-24"), "marlin-24"),
        (compressed(weights={"type": "float", "num_bits": 6}), "float6"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        (compressed(transform_config={"config_groups": {"R4": {"apply": [{"location": "input"}]}}}), "transforms"),
    ],
)
def test_a_format_that_we_lack_is_refused_by_name(quantization, name):
    with pytest.raises(LoadError, match=name):
        scheme_of(quantization)


@pytest.mark.parametrize(
    ("config", "version"),
    [({}, 1), ({"backend": "auto_round:gptq:exllamav2"}, 1), ({"packing_format": "auto_round:gptqmodel"}, 2)],
)
def test_autorounds_packing_tells_the_version_of_gptq(config, version):
    assert scheme_of({"quant_method": "intel/auto-round"} | config).gptq_version == version
