"""How a model is loaded and run: the same object behind the command line and the Python API."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from moonlet.errors import LoadError

Dtype = Literal["auto", "bfloat16", "float16", "float32"]
Quantization = Literal["int8", "int4", "compressed-tensors", "fp8"]  # the last two only confirm what is stored
ReasoningParser = Literal["kimi", "kimi_k2", "qwen3"]
ToolCallParser = Literal["granite", "hermes", "kimi_k2"]
StrictLevel = Literal["off", "function", "parameter"]
LoadFormat = Literal["auto", "safetensors", "dummy"]
GenerationConfig = Literal["auto", "vllm"]
Kernels = Literal["auto", "avx512_vnni", "avx512", "avx2_vnni", "avx2", "neon_dot", "portable", "reference"]

CHOICES = {
    "dtype": get_args(Dtype),
    "quantization": get_args(Quantization),
    "kernels": get_args(Kernels),
    "load_format": get_args(LoadFormat),
    "generation_config": get_args(GenerationConfig),
    "reasoning_parser": get_args(ReasoningParser),
    "tool_call_parser": get_args(ToolCallParser),
    "tool_strict_level": get_args(StrictLevel),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is the `moonlet serve` flag of the same name; docs/flags.md describes them."""

    model: str
    revision: str | None = None
    download_dir: str | None = None

    load_format: LoadFormat = "auto"
    dtype: Dtype = "auto"
    quantization: Quantization | None = None
    quantize_towers: bool = False
    weight_cache: bool = True
    weight_cache_dir: str | None = None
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
    generation_config: GenerationConfig = "auto"
    max_logprobs: int = 20

    chat_template: str | None = None  # its source; the flag also takes a file
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    reasoning_parser: ReasoningParser | None = None
    tool_call_parser: ToolCallParser | None = None
    tool_strict_level: StrictLevel = "parameter"

    media_io_kwargs: Mapping[str, Any] = field(default_factory=dict)
    limit_mm_per_prompt: Mapping[str, Any] = field(default_factory=dict)
    mm_processor_cache_gb: float = 1
    max_pdf_pages: int = 32
    mm_processor_kwargs: Mapping[str, Any] = field(default_factory=dict)
    max_video_tokens: int = 32768
    max_image_pixels: int = 80_000_000
    max_video_frames: int = 216_000
    max_audio_seconds: int = 3600
    max_media_bytes: int = 256 * 2**20
    media_fetch_timeout: float = 30
    max_prompt_chars: int | None = None
    max_schema_bytes: int = 2 * 2**20
    allowed_local_media_path: str | None = None
    allowed_media_domains: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) is not None and value not in choices:
                raise LoadError(f"{flag(name)} must be one of {', '.join(choices)}, not {value!r}.")
        for kind, limit in self.limit_mm_per_prompt.items():
            if not isinstance(limit.get("count", 0) if isinstance(limit, dict) else limit, int):
                raise LoadError(f"--limit-mm-per-prompt needs a whole number for {kind}.")
        for name, value in vars(self).items():
            counts = name.startswith("max_") or name in ("threads", "kv_cache_memory_bytes")
            if counts and value is not None and value < (least := 0 if name == "max_logprobs" else 1):
                raise LoadError(f"{flag(name)} must be at least {least}, not {value}.")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
