"""The keyword arguments of `LLM`. Each is honoured, noticed or refused as the flag of its name is."""

import logging
import os
from collections.abc import Mapping
from dataclasses import make_dataclass
from typing import Any

from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.config.flag import Flag
from moonlet.config.flag_resolution import no_effect_notice, take_engine_config
from moonlet.config.flags import SERVE_FLAGS

log = logging.getLogger(__name__)

# A file of flags is for the command line. A script passes the values themselves.
_FLAGS = {flag.field: flag for flag in SERVE_FLAGS if flag.field != "config"}

# This is a real dataclass, because scripts call `LLM(**asdict(arguments))`. None leaves an argument at its default.
EngineArgs: Any = make_dataclass("EngineArgs", [(name, Any, None) for name in _FLAGS])
EngineArgs.__module__ = __name__
AsyncEngineArgs = EngineArgs


def settings_of(arguments: Mapping[str, Any]) -> EngineConfig:
    unknown = arguments.keys() - _FLAGS.keys()
    if unknown:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}; the arguments are `moonlet serve`'s flags")
    values = {name: _read(_FLAGS[name], value) for name, value in arguments.items() if value not in (None, "")}
    if "model" not in values:
        raise LoadError("Name a model, such as HuggingFaceTB/SmolLM2-135M-Instruct.")
    settings, without_effect = take_engine_config(values, SERVE_FLAGS, os.environ)
    without_effect += sorted(values)  # what is left is for a server
    if without_effect:
        log.warning(no_effect_notice(without_effect))
    return settings


def _read(flag: Flag, value: Any) -> Any:
    """Text is read as on a command line, so that "half" is a dtype and "32k" is a length."""
    if flag.field == "tensor_parallel_size" and value == 0:
        return 1  # the model cards pass torch.cuda.device_count()
    if flag.field == "dtype":
        value = str(value).removeprefix("torch.")
    elif flag.field == "max_model_len" or isinstance(value, os.PathLike):
        value = str(value)
    if not isinstance(value, str):
        return value
    if not flag.read:
        raise LoadError(f"{flag.field} must be True or False, not the text {value[:80]!r}.")
    return (flag.parse(value),) if flag.many else flag.parse(value)
