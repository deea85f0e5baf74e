from dataclasses import asdict
from pathlib import Path

import pytest
import torch

from moonlet import EngineArgs, LoadError
from moonlet.config.engine import EngineConfig
from moonlet.entrypoints.offline.arguments import settings_of


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"dtype": "half"}, {"dtype": "float16"}),
        ({"dtype": torch.bfloat16}, {"dtype": "bfloat16"}),
        ({"max_model_len": -1, "quantization": None, "allowed_local_media_path": ""}, {}),
        ({"max_model_len": "32k", "seed": 0}, {"max_model_len": 32000, "seed": 0}),
        ({"tensor_parallel_size": 0, "enable_prefix_caching": False}, {"enable_prefix_caching": False}),
        ({"kv_cache_dtype": "fp8_e4m3", "download_dir": Path("a")}, {"kv_cache_dtype": "fp8", "download_dir": "a"}),
        ({"enable_chunked_prefill": True, "block_size": 16, "data_parallel_size": 1}, {}),
    ],
)
def test_vllms_values(given, meant, caplog):
    assert settings_of({"model": "m", **given}) == EngineConfig.from_flags(model="m", **meant) and not caplog.text
    assert settings_of(asdict(EngineArgs("m", **given))) == EngineConfig.from_flags(model="m", **meant)


def test_others_are_noticed_or_refused_by_name(caplog):
    assert settings_of({"model": "m", "block_size": 4, "served_model_name": "x"}) == EngineConfig.from_flags(model="m")
    assert "no effect" in caplog.text and "--block-size, served_model_name" in caplog.text
    with pytest.raises(LoadError, match="--kv-transfer-config is not supported"):
        settings_of({"model": "m", "kv_transfer_config": {"kv_role": "kv_both"}})
    with pytest.raises(LoadError, match="--max-model-len cannot be 'long'"):
        settings_of({"model": "m", "max_model_len": "long"})
    with pytest.raises(LoadError, match="True or False"):
        settings_of({"model": "m", "enforce_eager": "false"})
    with pytest.raises(TypeError, match="'config'"):
        settings_of({"model": "m", "config": "flags.yaml"})
    with pytest.raises(TypeError, match="'colour'"):
        settings_of({"model": "m", "colour": 1})
