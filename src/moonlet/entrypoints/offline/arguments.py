"""The keyword arguments of `LLM`. Each is honoured, noticed or refused as the flag of its name is."""

import logging
import os
from collections.abc import Mapping
from dataclasses import make_dataclass
from typing import Any

from moonlet.common.errors import LoadError
from moonlet.config.engine import OPTIONS, EngineConfig
from moonlet.config.flags import FLAGS
from moonlet.entrypoints.cli.launch import take_others

log = logging.getLogger(__name__)

_FLAGS = {flag.field: flag for group in FLAGS.values() for flag in group}
_SETTINGS = list(OPTIONS)

# A real dataclass, since scripts call `LLM(**asdict(arguments))`. None leaves an argument at its default.
EngineArgs: Any = make_dataclass("EngineArgs", [(name, Any, None) for name in dict.fromkeys([*_SETTINGS, *_FLAGS])])
EngineArgs.__module__ = __name__
AsyncEngineArgs = EngineArgs


def settings_of(arguments: Mapping[str, Any]) -> EngineConfig:
    if unknown := arguments.keys() - {*_SETTINGS, *_FLAGS}:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}; the arguments are `moonlet serve`'s flags")
    given = {name: _read(name, value) for name, value in arguments.items() if value not in (None, "")}
    if "model" not in given:
        raise LoadError("Name a model, such as HuggingFaceTB/SmolLM2-135M-Instruct.")
    for notice in take_others(given):
        log.warning(notice)
    for name in sorted(given.keys() - _SETTINGS):
        log.warning(f"{name} has no effect: it is for a server.")
    return EngineConfig.from_flags(**{name: given[name] for name in _SETTINGS if name in given})


def _read(name: str, value: Any) -> Any:
    """Text is read as on a command line, which makes "half" a dtype and "32k" a length."""
    if name == "tensor_parallel_size":
        return value or 1  # the model cards pass torch.cuda.device_count()
    if name in ("dtype", "max_model_len") or isinstance(value, os.PathLike):
        value = str(value).removeprefix("torch.")
    flag = _FLAGS.get(name)
    if not (isinstance(value, str) and flag and flag.read):
        return value
    try:
        return (flag.read(value),) if flag.many else flag.read(value)
    except (OSError, ValueError) as error:
        raise LoadError(f"{name} cannot be {value[:80]!r}: {error}") from None
