"""What the translated flags mean. Each function takes its flag's value and changes the values of the other flags."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from moonlet.common.errors import LoadError
from moonlet.config.flag import FlagValues, set_path

_OFFLOADING_BYTES = 8 * 2**30  # the default of vLLM's SimpleCPUOffloadConnector


def hf_token(token: str | bool | None, values: FlagValues) -> None:
    """The token stays out of the config, which is printed and sent to other machines. Ranks inherit the variable."""
    if isinstance(token, str) and token.lower() not in ("true", "false"):
        os.environ["HF_TOKEN"] = token


def speculative_key(key: str) -> Callable[[Any, FlagValues], None]:
    return lambda value, values: set_path(values, ["speculative_config", key], value)


def disable_radix_cache(disabled: bool, values: FlagValues) -> None:
    values["enable_prefix_caching"] = not disabled


def dp_attention(enabled: bool, values: FlagValues) -> None:
    """In SGLang, --tp-size then counts the ranks of all engines together."""
    engines = values.get("data_parallel_size", 1)
    ranks = values.get("tensor_parallel_size", 1)
    if not enabled or engines <= 1:
        return
    if ranks % engines:
        raise LoadError(f"With --enable-dp-attention, --dp-size {engines} must divide --tp-size {ranks}.")
    values["tensor_parallel_size"] = ranks // engines
    values["enable_expert_parallel"] = True


def kv_transfer(config: Any, values: FlagValues) -> None:
    """Only a connector that offloads to RAM has a counterpart here. The others link several servers."""
    if not config:
        return
    if not isinstance(config, Mapping) or "Offload" not in str(config.get("kv_connector")):
        raise LoadError(
            "--kv-transfer-config is not supported, except with a connector that offloads to RAM. "
            "Servers share caches only through --prefix-cache-dir."
        )
    sizes = config.get("kv_connector_extra_config") or {}
    ranks = values.get("tensor_parallel_size", 1) * values.get("pipeline_parallel_size", 1)
    try:
        total = float(sizes.get("cpu_bytes_to_use_per_rank", 0)) * ranks
        if not total:
            total = float(sizes.get("cpu_bytes_to_use", _OFFLOADING_BYTES))
    except (AttributeError, TypeError, ValueError):
        raise LoadError("--kv-transfer-config needs a number of bytes for cpu_bytes_to_use.") from None
    values.setdefault("kv_offloading_size", total / 2**30)


def structured_outputs(config: Any, values: FlagValues) -> None:
    """The choice of a backend changes no grammar, but the other keys would."""
    if not isinstance(config, Mapping):
        raise LoadError("--structured-outputs-config must be a JSON object.")
    for key, value in config.items():
        if not value or key in ("backend", "disable_fallback"):
            continue
        if key != "reasoning_parser":
            raise LoadError(
                f"{key} of --structured-outputs-config is not supported. "
                "Each request sets its own options, in structured_outputs."
            )
        values.setdefault("reasoning_parser", value)
