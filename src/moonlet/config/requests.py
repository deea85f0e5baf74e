"""The defaults and limits that the operator sets for requests."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from moonlet.common.errors import LoadError
from moonlet.config.options import Options, option

ContentFormat = Literal["auto", "string", "openai"]
LogprobsMode = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
ReasoningParser = Literal["deepseek_r1", "glm45", "kimi", "kimi_k2", "kimi_k3", "mistral", "openai_gptoss", "qwen3"]
ToolCallParser = Literal[
    "deepseek_v3", "deepseek_v31", "glm45", "glm47", "granite", "hermes", "kimi_k2", "kimi_k3", "llama3_json",
    "mistral", "openai", "qwen3_coder",
]  # fmt: skip

# The sampling parameters whose defaults --override-generation-config can set.
OVERRIDABLE = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


@dataclass(frozen=True, kw_only=True)
class SamplingConfig(Options):
    seed: int | None = None
    generation_config: Literal["auto", "vllm"] = "auto"
    override_generation_config: Mapping[str, Any] = field(default_factory=dict)
    max_logprobs: int = option(20, minimum=-1)  # -1 sets no limit
    logprobs_mode: LogprobsMode = "raw_logprobs"
    return_sampling_mask: bool = False
    enable_return_routed_experts: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in self.override_generation_config.items():
            if name not in (*OVERRIDABLE, "max_new_tokens"):
                known = ", ".join(OVERRIDABLE)
                raise LoadError(f"--override-generation-config cannot set {name}; it takes {known} and max_new_tokens.")
            if name in ("top_k", "max_new_tokens") and not isinstance(value, int):
                raise LoadError(f"--override-generation-config needs a whole number for {name}.")
            if name in OVERRIDABLE and not isinstance(value, int | float):
                raise LoadError(f"--override-generation-config needs a number for {name}.")


@dataclass(frozen=True, kw_only=True)
class ChatConfig(Options):
    chat_template: str | None = None  # the template's source, though the flag also takes a file
    chat_template_content_format: ContentFormat = "auto"
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    reasoning_parser: ReasoningParser | None = None
    tool_call_parser: ToolCallParser | None = None
    tool_strict_level: Literal["off", "function", "parameter"] = "parameter"
    max_prompt_chars: int | None = option(None, minimum=1)
    max_schema_bytes: int = option(2 * 2**20, minimum=1)


@dataclass(frozen=True, kw_only=True)
class MediaConfig(Options):
    media_io_kwargs: Mapping[str, Any] = field(default_factory=dict)
    limit_mm_per_prompt: Mapping[str, Any] = field(default_factory=dict)
    mm_processor_cache_gb: float = 1
    mm_processor_kwargs: Mapping[str, Any] = field(default_factory=dict)
    max_pdf_pages: int = option(32, minimum=1)
    max_video_tokens: int = option(32768, minimum=1)
    max_image_pixels: int = option(80_000_000, minimum=1)
    max_video_frames: int = option(216_000, minimum=1)
    max_audio_seconds: int = option(3600, minimum=1)
    max_media_bytes: int = option(256 * 2**20, minimum=1)
    max_media_memory_bytes: int = option(4 * 2**30, minimum=1)
    media_fetch_timeout: float = 30
    media_decode_timeout: float = option(120, minimum=1)
    allowed_local_media_path: str | None = None
    allowed_media_domains: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        for kind, limit in self.limit_mm_per_prompt.items():
            if kind not in ("image", "video", "audio", "vision_chunk"):
                raise LoadError(f"--limit-mm-per-prompt limits image, video, audio and vision_chunk, not {kind!r}.")
            count = limit.get("count", 0) if isinstance(limit, dict) else limit
            if not isinstance(count, int):
                raise LoadError(f"--limit-mm-per-prompt needs a whole number for {kind}.")
