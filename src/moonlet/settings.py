"""How a model is loaded and run: the same object behind the command line and the Python API."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, get_args

from moonlet.errors import LoadError
from moonlet.speculation import Speculation, idle_parts

Dtype = Literal["auto", "bfloat16", "float16", "float32"]
Quantization = Literal[
    "int8", "int4",
    # These are vLLM's, and only confirm what is stored.
    "auto-round", "awq", "awq_marlin", "compressed-tensors", "fp8", "gguf", "gptq", "gptq_marlin", "inc", "modelopt",
    "modelopt_fp4", "moe_wna16", "quark",
]  # fmt: skip
ReasoningParser = Literal["deepseek_r1", "kimi", "kimi_k2", "qwen3"]
ToolCallParser = Literal["deepseek_v31", "granite", "hermes", "kimi_k2", "qwen3_coder"]
StrictLevel = Literal["off", "function", "parameter"]
LoadFormat = Literal["auto", "safetensors", "gguf", "dummy"]
GenerationConfig = Literal["auto", "vllm"]
Device = Literal["auto", "cpu", "cuda"]
CacheDtype = Literal["auto", "fp8", "int8"]
Compression = Literal["int8", "int4"]
SchedulingPolicy = Literal["fcfs", "priority"]

# Fastest first, with the compiler's flags for each. The build reads the same file.
INSTRUCTION_SETS: dict[str, str] = {
    each["name"]: each["flags"] for each in json.loads(Path(__file__).with_name("instruction_sets.json").read_bytes())
}

CHOICES = {
    "dtype": get_args(Dtype),
    "quantization": get_args(Quantization),
    "kernels": ("auto", *INSTRUCTION_SETS, "triton", "reference"),
    "device": get_args(Device),
    "kv_cache_dtype": get_args(CacheDtype),
    "all_reduce_quantization": get_args(Compression),
    "load_format": get_args(LoadFormat),
    "generation_config": get_args(GenerationConfig),
    "reasoning_parser": get_args(ReasoningParser),
    "tool_call_parser": get_args(ToolCallParser),
    "tool_strict_level": get_args(StrictLevel),
    "scheduling_policy": get_args(SchedulingPolicy),
}

OVERRIDABLE = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")

_OF_A_MACHINE = (
    *("model", "revision", "download_dir", "mmproj", "weight_cache", "weight_cache_dir"),
    *("kernels", "threads", "node_rank", "gpu_memory_utilization"),
    *("cpu_moe", "n_cpu_moe", "cpu_offload_gb", "expert_cache"),
    *("data_parallel_size_local", "data_parallel_start_rank", "data_parallel_address", "nnodes", "master_addr"),
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is the `moonlet serve` flag of the same name; docs/flags.md describes them."""

    model: str
    revision: str | None = None
    download_dir: str | None = None
    mmproj: str | None = None

    load_format: LoadFormat = "auto"
    dtype: Dtype = "auto"
    quantization: Quantization | None = None
    quantize_towers: bool = False
    weight_cache: bool = True
    weight_cache_dir: str | None = None
    language_model_only: bool = False
    speech: bool = True
    device: Device = "auto"
    kernels: str = "auto"
    threads: int | None = None
    enforce_eager: bool = False
    engine_process: bool | None = None
    batch_invariant: bool = False
    speculative_config: Mapping[str, Any] | None = None

    cpu_moe: bool = False
    n_cpu_moe: int = 0
    cpu_offload_gb: float = 0
    expert_cache: int | None = None

    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    enable_expert_parallel: bool = False
    all_reduce_quantization: Compression | None = None
    nnodes: int = 1
    node_rank: int = 0
    master_addr: str = "127.0.0.1"
    master_port: int = 29501
    data_parallel_size: int = 1
    data_parallel_size_local: int | None = None
    data_parallel_start_rank: int = 0
    data_parallel_address: str | None = None
    data_parallel_rpc_port: int = 29550

    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    scheduling_policy: SchedulingPolicy = "fcfs"
    gpu_memory_utilization: float = 0.92
    kv_cache_dtype: CacheDtype = "auto"
    kv_cache_memory_bytes: int | None = None
    enable_prefix_caching: bool = True
    prefix_cache_dir: str | None = None
    prefix_cache_size: int = 32 * 2**30
    kv_offloading_size: float = 0  # GiB

    seed: int | None = None
    generation_config: GenerationConfig = "auto"
    override_generation_config: Mapping[str, Any] = field(default_factory=dict)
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
        for name in self.override_generation_config.keys() & {*OVERRIDABLE, "max_new_tokens"}:
            whole = name in ("top_k", "max_new_tokens")
            if not isinstance(self.override_generation_config[name], int if whole else int | float):
                raise LoadError(f"--override-generation-config needs a {'whole ' * whole}number for {name}.")
        for name, value in vars(self).items():
            counts = (
                name.startswith("max_")
                or (name.endswith("_size") and name != "kv_offloading_size")
                or name in ("threads", "kv_cache_memory_bytes", "nnodes")
            )
            if counts and value is not None and value < (least := 0 if name == "max_logprobs" else 1):
                raise LoadError(f"{flag(name)} must be at least {least}, not {value}.")
        for name in "n_cpu_moe", "cpu_offload_gb", "expert_cache", "kv_offloading_size":
            least, value = int(name == "expert_cache"), getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and least <= value < math.inf):
                raise LoadError(f"{flag(name)} must be a number of at least {least}, not {value!r}.")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise LoadError(
                f"--gpu-memory-utilization must be above 0 and at most 1, not {self.gpu_memory_utilization}."
            )
        self._check_layout()
        if not isinstance(self.speculative_config, Mapping | None):
            raise LoadError('--speculative-config must be a mapping, such as {"method": "none"}.')
        self.speculation(gpu=False)
        if self.device == "cuda" and not self.may_use_gpu:
            raise LoadError(f"--kernels {self.kernels} is for a CPU, and --device is cuda.")

    def _check_layout(self) -> None:
        engines, here = self.data_parallel_size, self.local_engines
        if self.all_ranks % self.nnodes:
            raise LoadError(
                f"The parallel sizes make {self.all_ranks} ranks, which --nnodes {self.nnodes} does not divide."
            )
        if not 0 <= self.node_rank < self.nnodes:
            raise LoadError(f"--node-rank must be from 0 to {self.nnodes - 1}, not {self.node_rank}.")
        if engines == 1:
            if self.data_parallel_size_local not in (None, 1) or self.data_parallel_start_rank:
                raise LoadError("--data-parallel-size-local and -start-rank need a --data-parallel-size above 1.")
        elif engines % self.nnodes:
            raise LoadError("--nnodes must divide --data-parallel-size: a data-parallel rank lies within one machine.")
        elif not 0 <= here.start <= here.stop <= engines:
            raise LoadError(
                f"This machine would run {here.stop - here.start} data-parallel ranks from rank {here.start} on, and "
                f"there are {engines} in all; check --data-parallel-size-local and --data-parallel-start-rank."
            )
        if self.shares_experts and self.pipeline_parallel_size > 1:
            raise LoadError(
                "--data-parallel-size with --enable-expert-parallel does not work with --pipeline-parallel-size."
            )

    @property
    def ranks(self) -> int:
        """Of one engine, which is a data-parallel rank with its own requests and cache."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def all_ranks(self) -> int:
        return self.data_parallel_size * self.ranks

    @property
    def local_ranks(self) -> int:
        """On this machine."""
        return len(self.local_engines) * self.ranks if self.data_parallel_size > 1 else self.ranks // self.nnodes

    @property
    def local_engines(self) -> range:
        """Those that lie wholly on this machine."""
        count = self.data_parallel_size_local
        count = self.data_parallel_size // self.nnodes if count is None else count
        return range(first := self.data_parallel_start_rank or self.node_rank * count, first + count)

    @property
    def shares_experts(self) -> bool:
        """Whether the engines' MLPs are spread over all their ranks. Otherwise each engine is a whole replica."""
        return self.enable_expert_parallel and self.data_parallel_size > 1

    @property
    def rpc_address(self) -> str:
        return self.data_parallel_address or self.master_addr

    @property
    def all_seqs(self) -> int:
        """The most sequences that run at once."""
        return self.max_num_seqs * self.data_parallel_size

    @property
    def offloading_bytes(self) -> int:
        """Of RAM, for the prefix cache of each rank on a GPU."""
        return int(self.kv_offloading_size * 2**30) // self.ranks * self.enable_prefix_caching

    @property
    def moves_experts(self) -> bool:
        return bool(self.cpu_moe or self.n_cpu_moe or self.cpu_offload_gb or self.expert_cache)

    @property
    def may_use_gpu(self) -> bool:
        return self.kernels in ("auto", "triton", "reference")

    def speculation(self, gpu: bool) -> Speculation | None:
        return Speculation.of(self.speculative_config, gpu)

    def step_tokens(self, gpu: bool) -> int:
        return self.max_num_batched_tokens or (8192 if gpu else 1024)

    def without_effect(self, gpu: bool) -> list[str]:
        """A notice for each setting that was changed in vain."""
        for_gpus = ["gpu_memory_utilization", "cpu_moe", "n_cpu_moe", "cpu_offload_gb", "kv_offloading_size"]
        names = ["batch_invariant"] if gpu else for_gpus
        changed = [name for name in names if getattr(self, name) != getattr(Settings, name)]
        notices = [f"{flag(name)} has no effect: the model runs on a {'GPU' if gpu else 'CPU'}." for name in changed]
        if not gpu and self.kv_cache_dtype != "auto" and self.dtype == "float32":
            notices.append("--kv-cache-dtype has no effect: on a CPU, --dtype float32 rounds nothing.")
        if not self.enable_prefix_caching:
            tiers = [name for name in ("prefix_cache_dir", "kv_offloading_size") if getattr(self, name)]
            notices += [f"{flag(name)} has no effect: prefix caching is off." for name in tiers]
        if self.prefix_cache_size != Settings.prefix_cache_size and not self.prefix_cache_dir:
            notices.append("--prefix-cache-size has no effect without --prefix-cache-dir.")
        if idle := sorted(self.override_generation_config.keys() - {*OVERRIDABLE, "max_new_tokens"}):
            notices.append(f"These keys of --override-generation-config have no effect: {', '.join(idle)}.")
        return notices + idle_parts(self.speculative_config)

    def following(self, leader: "Settings") -> "Settings":
        """The leader's settings, but for those that describe a machine."""
        return replace(leader, **{name: getattr(self, name) for name in _OF_A_MACHINE})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
