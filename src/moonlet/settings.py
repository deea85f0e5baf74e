"""How a model is loaded and run: the same object behind the command line and the Python API."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from moonlet.errors import LoadError

Dtype = Literal["auto", "bfloat16", "float16", "float32"]
Quantization = Literal["int8", "int4", "compressed-tensors", "fp8"]  # the last two only confirm what is stored
Kernels = Literal["auto", "avx512", "avx2", "portable", "reference"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is the `moonlet serve` flag of the same name; docs/flags.md describes them."""

    model: str
    revision: str | None = None
    download_dir: str | None = None

    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    dtype: Dtype = "auto"
    quantization: Quantization | None = None
    quantize_towers: bool = False
    language_model_only: bool = False
    speech: bool = True
    kernels: Kernels = "auto"
    threads: int | None = None
    enforce_eager: bool = False
    batch_invariant: bool = False

    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 1024
    kv_cache_memory_bytes: int | None = None
    enable_prefix_caching: bool = True

    seed: int | None = None
    generation_config: Literal["auto", "vllm"] = "auto"
    max_logprobs: int = 20

    mm_processor_kwargs: Mapping[str, Any] = field(default_factory=dict)
    max_video_tokens: int = 32768
    allowed_local_media_path: str | None = None
    allowed_media_domains: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, choices in ("dtype", Dtype), ("quantization", Quantization), ("kernels", Kernels):
            if (value := getattr(self, name)) is not None and value not in get_args(choices):
                raise LoadError(f"{flag(name)} must be one of {', '.join(get_args(choices))}, not {value!r}.")
        for name in "threads", "max_model_len", "max_num_seqs", "max_num_batched_tokens", "kv_cache_memory_bytes":
            if (value := getattr(self, name)) is not None and value < 1:
                raise LoadError(f"{flag(name)} must be at least 1, not {value}.")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
