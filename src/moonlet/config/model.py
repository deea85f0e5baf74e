"""Which checkpoint is loaded, and in which precision."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from moonlet.config.options import Options, hash_values, option

Dtype = Literal["auto", "bfloat16", "float16", "float32"]
LoadFormat = Literal["auto", "safetensors", "gguf", "dummy"]
Quantization = Literal[
    "int8", "int4",
    # These are vLLM's, and only confirm what is stored.
    "auto-round", "awq", "awq_marlin", "compressed-tensors", "fp8", "gguf", "gptq", "gptq_marlin", "inc", "modelopt",
    "modelopt_fp4", "moe_wna16", "mxfp4", "quark",
]  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Options):
    model: str = field(metadata={"per_machine": True})
    revision: str | None = option(None, per_machine=True)
    download_dir: str | None = option(None, per_machine=True)
    local_files_only: bool = option(False, per_machine=True)
    mmproj: str | None = option(None, per_machine=True)
    tokenizer: str | None = option(None, per_machine=True)
    tokenizer_revision: str | None = option(None, per_machine=True)

    hf_overrides: dict[str, Any] = field(default_factory=dict)
    load_format: LoadFormat = "auto"
    dtype: Dtype = "auto"
    quantization: Quantization | None = None
    quantize_towers: bool = False
    weight_cache: bool = option(True, per_machine=True)
    weight_cache_dir: str | None = option(None, per_machine=True)
    language_model_only: bool = False
    speech: bool = True

    runner: Literal["auto", "generate", "pooling"] = "auto"
    convert: Literal["auto", "none", "embed", "classify"] = "auto"
    pooler_config: Mapping[str, Any] = field(default_factory=dict)

    def compute_hash(self) -> str:
        """Covers the options that decide which of a checkpoint's weights are loaded, and in which format."""
        return hash_values(self.quantization, self.dtype, self.quantize_towers, self.language_model_only, self.speech)
