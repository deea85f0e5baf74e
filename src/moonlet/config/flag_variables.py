"""vLLM's environment variables. Like its flags, each is honoured, noticed or refused."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from moonlet.common.errors import LoadError
from moonlet.config.flag import FlagValues
from moonlet.config.flag_values import api_key

_PREFIXES = ("VLLM_", "AITER_")
_OFF = ("0", "false")
_ON = ("1", "true")

# A level that moonlet lacks becomes the next finer one.
_COMPRESSIONS = {"INT3": "int4", "INT4": "int4", "INT6": "int8", "INT8": "int8", "FP": None, "NONE": None}


class HonouredVariable(NamedTuple):
    field: str
    read: Callable[[str], Any]


class RefusedVariable(NamedTuple):
    reason: str
    harmless: tuple[str, ...] = ()


def _switch(text: str) -> bool:
    if text.lower() not in (*_ON, *_OFF):
        raise ValueError("it must be 0 or 1")
    return text.lower() in _ON


def _compression(text: str) -> str | None:
    if text.upper() not in _COMPRESSIONS:
        raise ValueError(f"it must be one of {', '.join(_COMPRESSIONS)}")
    return _COMPRESSIONS[text.upper()]


def _limit(text: str) -> int:
    if int(text) < 1:
        raise ValueError("it must be at least 1")
    return int(text)


HONOURED_VARIABLES = {
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": HonouredVariable("allow_runtime_lora_updating", _switch),
    "VLLM_API_KEY": HonouredVariable("api_key", lambda key: [api_key(key)]),
    "VLLM_BATCH_INVARIANT": HonouredVariable("batch_invariant", _switch),
    "VLLM_ENABLE_V1_MULTIPROCESSING": HonouredVariable("engine_process", _switch),
    "VLLM_ENFORCE_STRICT_TOOL_CALLING": HonouredVariable(
        "tool_strict_level", lambda text: "parameter" if _switch(text) else "off"
    ),
    "VLLM_HTTP_MAX_REQUEST_BODY_SIZE": HonouredVariable("max_body_bytes", _limit),
    "VLLM_MAX_AUDIO_DECODE_DURATION_S": HonouredVariable("max_audio_seconds", _limit),
    "VLLM_MAX_IMAGE_PIXELS": HonouredVariable("max_image_pixels", _limit),
    "VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB": HonouredVariable("max_media_bytes", lambda text: _limit(text) * 2**20),
    "VLLM_MAX_N_SEQUENCES": HonouredVariable("max_n", _limit),
    "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION": HonouredVariable("all_reduce_quantization", _compression),
    "VLLM_SERVER_DEV_MODE": HonouredVariable("server_dev_mode", _switch),
}

REFUSED_VARIABLES = {
    "VLLM_DP_SIZE": RefusedVariable("Use `--data-parallel-size`.", ("1",)),
    "VLLM_LORA_RESOLVER_CACHE_DIR": RefusedVariable("Use `--lora-modules` or /v1/load_lora_adapter."),
    "VLLM_LORA_RESOLVER_HF_REPO_LIST": RefusedVariable("Use `--lora-modules` or /v1/load_lora_adapter."),
    "VLLM_MAX_AUDIO_CLIP_FILESIZE_MB": RefusedVariable("Use `--max-body-bytes` and `--max-audio-seconds`."),
    "VLLM_MAX_MEDIA_REQUEST_DOWNLOAD_SIZE_MB": RefusedVariable("Use `--max-media-bytes` and `--limit-mm-per-prompt`."),
    "VLLM_MEDIA_CONNECTOR": RefusedVariable("No outside code is loaded.", ("http",)),
    "VLLM_MEDIA_URL_ALLOW_REDIRECTS": RefusedVariable(
        "Redirects are followed, and each one must pass `--allowed-media-domains` again.", _ON
    ),
    "VLLM_MODEL_REDIRECT_PATH": RefusedVariable("Name the model's folder, and use `--served-model-name`."),
    "VLLM_PLUGINS": RefusedVariable("No outside code is loaded."),
    "VLLM_USE_MODELSCOPE": RefusedVariable("Models come from the Hugging Face Hub or from a folder.", _OFF),
    "VLLM_VIDEO_LOADER_BACKEND": RefusedVariable("Use `--media-io-kwargs` to choose frames.", ("opencv",)),
}


def apply_variables(values: FlagValues, environment: Mapping[str, str], fields: Collection[str]) -> list[str]:
    """Fills in those of the `fields` that no flag has set. Returns the names of the variables without effect."""
    without_effect = []
    for name, text in sorted(environment.items()):
        if name in HONOURED_VARIABLES:
            field, read = HONOURED_VARIABLES[name]
            # An empty variable counts as unset, except that an empty key would leave the server open.
            if field in fields and field not in values and (text or field == "api_key"):
                values[field] = _parse(name, text, read)
        elif name in REFUSED_VARIABLES:
            reason, harmless = REFUSED_VARIABLES[name]
            if text and text.lower() not in harmless:
                raise LoadError(f"The variable {name} is not supported. {reason}")
        elif name == "VLLM_ENABLE_RESPONSES_API_STORE":
            if "response_store_bytes" in fields and text and not _parse(name, text, _switch):
                values.setdefault("response_store_bytes", 0)
        elif name.startswith(_PREFIXES):
            without_effect.append(name)
    return without_effect


def _parse(name: str, text: str, read: Callable[[str], Any]) -> Any:
    try:
        return read(text)
    except ValueError as error:
        raise LoadError(f"The variable {name} cannot be {text[:80]!r}: {error}. Unset it, or correct it.") from None
