"""The ids of a batch's results, by which a later run knows whether it may continue the output.

An id is "batch_req_", the version 2, a digest of the line and its position, and a short digest for each aspect of the
job that decides the answer. The output file thus describes itself, and a refusal can say what differs.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from moonlet.config.engine import EngineConfig
from moonlet.entrypoints.cli.batch_input import BatchLine
from moonlet.entrypoints.cli.commands import BatchOptions
from moonlet.loading.hardware import uses_gpu
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.lora.opening import open_adapter
from moonlet.weights.lora.peft import read_adapter
from moonlet.weights.opening import open_checkpoint

ID_PREFIX = "batch_req_"
_LINE_DIGITS = 16
_ASPECT_DIGITS = 5
_IRRELEVANT = "x" * _ASPECT_DIGITS  # stands for an aspect that had no part in a result

# A weight file is known by this many blocks, spread evenly. They cover all of a file of up to 64 MiB.
_WEIGHT_BLOCKS = 4096
_WEIGHT_BLOCK_BYTES = 16 * 2**10

_MODEL_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tiktoken.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "vocab.txt",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
    "1_LogitScore/config.json",
)
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/reranker.jinja")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")

# The options that change answers. The others, such as threads, ranks and caches, at most change how sums are rounded.
_CONFIG_OPTIONS = ("hf_overrides",)
_PRECISION_OPTIONS = ("dtype", "quantization", "quantize_towers", "kv_cache_dtype", "all_reduce_quantization")
_TEMPLATE_OPTIONS = (
    "chat_template",
    "chat_template_content_format",
    "default_chat_template_kwargs",
    "reasoning_parser",
    "tool_call_parser",
    "tool_strict_level",
    "runner",
    "convert",
    "pooler_config",
)
_SAMPLING_OPTIONS = (
    "seed",
    "generation_config",
    "override_generation_config",
    "logprobs_mode",
    "return_sampling_mask",
    "enable_return_routed_experts",
)
_MEDIA_OPTIONS = ("mm_processor_kwargs", "media_io_kwargs", "max_video_tokens")

# These only decide whether a line is refused, so they do not matter to a line that has been answered.
_LIMIT_OPTIONS = (
    "language_model_only",
    "speech",
    "max_logprobs",
    "enable_lora",
    "max_lora_rank",
    "max_prompt_chars",
    "max_schema_bytes",
    "limit_mm_per_prompt",
    "max_pdf_pages",
    "max_image_pixels",
    "max_video_frames",
    "max_audio_seconds",
    "max_media_bytes",
    "max_media_memory_bytes",
    "media_decode_timeout",
    "media_fetch_timeout",
    "allowed_local_media_path",
    "allowed_media_domains",
)
_CONTEXT = "another --max-model-len"
_LIMITS = "other limits or model names, under which that line was refused"


class ResultIds:
    """The checkpoint is opened only when an id is made, or when one that is ours is checked."""

    def __init__(self, settings: EngineConfig, options: BatchOptions) -> None:
        self._settings = settings
        self._options = options

    def read_checkpoint(self) -> None:
        """Call this once the model has loaded, so that the ids describe the files as they were then."""
        self._aspects  # noqa: B018, since it is cached

    def for_result(self, line: BatchLine, usage: Mapping[str, Any] | None, context_length: int) -> str:
        """`usage` is that of the line's response, or None if the line was refused."""
        digests = dict(self._aspects)
        if usage is not None:
            digests[_LIMITS] = _IRRELEVANT
            if not _depends_on_context(line, usage, context_length):
                digests[_CONTEXT] = _IRRELEVANT
        return _line_id(line) + "".join(digests.values())

    def could_begin(self, start: str, line: BatchLine) -> bool:
        """Whether the id of a result for this line can begin so."""
        return any(known.startswith(start[: len(known)]) for known in (_line_id(line), self._version_1_id(line)))

    def difference(self, result_id: str, line: BatchLine) -> str | None:
        """Says how the job that made a result differs from this one. Returns None if the result can be kept."""
        if result_id.startswith(f"{ID_PREFIX}1"):
            return None if result_id == self._version_1_id(line) else "another input or another model"
        if not result_id.startswith(f"{ID_PREFIX}2"):
            return "a later version of moonlet"
        if not result_id.startswith(_line_id(line)):
            return "another input"
        digests = result_id.removeprefix(_line_id(line))
        for index, (aspect, digest) in enumerate(self._aspects.items()):
            if not digests.startswith((digest, _IRRELEVANT), index * _ASPECT_DIGITS):
                return aspect
        return None

    def _version_1_id(self, line: BatchLine) -> str:
        """Users have results with these ids, which cover only the model's names and the line."""
        names = " ".join([self._settings.model.model, *self._options.served_model_name])
        return f"{ID_PREFIX}1" + _text_digest(f"{names}\n{line.position}\n{line.text}")[:31]

    @cached_property
    def _aspects(self) -> dict[str, str]:
        """The digest of each aspect, under the words for a difference in it."""
        settings = self._settings
        options = self._options
        checkpoint = open_checkpoint(settings)
        changed = _changed_options(settings, checkpoint)

        def given(names: Iterable[str]) -> dict[str, Any]:
            return {name: changed[name] for name in names if name in changed}

        def files(names: Iterable[str]) -> dict[str, str]:
            return {name: checkpoint.text(name) for name in names if checkpoint.has(name)}

        served_names = sorted(options.served_model_name) or [settings.model.model]
        server_limits = [served_names, options.max_body_bytes, options.max_json_depth, options.max_n]
        model = files(_MODEL_FILES) | given(_CONFIG_OPTIONS)
        facts = {
            "another model, other weights or another tokenizer": [model, _weights(settings, checkpoint)],
            "another precision or kind of device": [given(_PRECISION_OPTIONS), uses_gpu(settings)],
            "another chat template or other parsers": [given(_TEMPLATE_OPTIONS), files(_TEMPLATE_FILES)],
            "other sampling defaults or another seed": [given(_SAMPLING_OPTIONS), files(["generation_config.json"])],
            "other options for media": [given(_MEDIA_OPTIONS), files(_PROCESSOR_FILES)],
            _CONTEXT: given(["max_model_len"]),
            _LIMITS: [given(_LIMIT_OPTIONS), server_limits],
        }
        return {
            aspect: _text_digest(json.dumps(fact, sort_keys=True))[:_ASPECT_DIGITS] for aspect, fact in facts.items()
        }


def _depends_on_context(line: BatchLine, usage: Mapping[str, Any], context_length: int) -> bool:
    """The context cuts off a reply that fills it. It also decides how a video is sampled and a prompt is truncated."""
    if "video" in line.text or "truncat" in line.text:
        return True
    # Anthropic's usage has no total, and counts cached tokens apart.
    tokens = usage.get("total_tokens") or sum(count for count in usage.values() if isinstance(count, int))
    return tokens >= context_length


def _changed_options(settings: EngineConfig, checkpoint: Checkpoint) -> dict[str, Any]:
    """Leaves out defaults, so that a new option changes no id, and values that only confirm the checkpoint."""
    defaults = EngineConfig.from_flags(model=settings.model.model).flags()
    changed = {name: value for name, value in settings.flags().items() if value != defaults[name]}
    if settings.model.quantization not in ("int8", "int4"):
        changed.pop("quantization", None)
    stored_dtype = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    if settings.model.dtype == "bfloat16" and stored_dtype in ("bfloat16", "float32"):  # as "auto" holds them
        del changed["dtype"]
    if settings.parallel.all_ranks == 1:
        changed.pop("all_reduce_quantization", None)
    return changed


def _weights(settings: EngineConfig, checkpoint: Checkpoint) -> list[str]:
    """Weights are known by their contents, so that a job can go on with another copy, or on another machine."""
    modules = sorted(settings.lora.modules.items())
    adapters = {name: open_adapter(path, None, settings.model.download_dir) for name, path in modules}
    if checkpoint.adapter:
        adapters[""] = checkpoint.adapter
    adapter_digests = [f"{name}={read_adapter(files).digest}" for name, files in adapters.items()]
    if settings.model.load_format == "dummy":
        return ["dummy", *adapter_digests]
    return sorted(_sampled_digest(path) for path in checkpoint.shards()) + adapter_digests


def _sampled_digest(path: Path) -> str:
    size = path.stat().st_size
    stride = max(_WEIGHT_BLOCK_BYTES, size // _WEIGHT_BLOCKS)
    digest = hashlib.sha256(b"%d" % size)
    with path.open("rb") as file:
        for offset in range(0, size, stride):
            file.seek(offset)
            digest.update(file.read(_WEIGHT_BLOCK_BYTES))
    return digest.hexdigest()


def _line_id(line: BatchLine) -> str:
    return f"{ID_PREFIX}2" + _text_digest(f"{line.position}\n{line.text}")[:_LINE_DIGITS]


def _text_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
