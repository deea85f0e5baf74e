"""`--config FILE.yaml`, which holds flags as vLLM's does."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from moonlet.common.errors import LoadError
from moonlet.common.text import decoded
from moonlet.config.flag import Flag


def with_config(arguments: Sequence[str], flags: Mapping[str, Flag]) -> list[Sequence[str]]:
    """The lines to read, of which the later win: that of each file, and then the one that was typed."""
    paths = [after for before, after in pairwise(arguments) if before == "--config"]
    paths += [argument.partition("=")[2] for argument in arguments if argument.startswith("--config=")]
    return [*([*_arguments(_read(path), flags)] for path in paths if "--config" in flags), arguments]


def _read(path: str) -> dict[object, object]:
    import yaml

    try:
        text = decoded(Path(path).expanduser().read_bytes())
        config = text if text is None else yaml.safe_load(text) or {}
    except (OSError, yaml.YAMLError) as error:
        raise LoadError(f"--config cannot read {path}: {error}") from None
    if not isinstance(config, dict) or "config" in config:
        raise LoadError(f"--config needs YAML that maps other flags to values, as in `port: 8000`, and {path} is not.")
    return config


def _arguments(config: Mapping[object, object], flags: Mapping[str, Flag]) -> Iterator[str]:
    for key, value in config.items():
        name = "--" + str(key).lstrip("-")
        flag = flags.get(name.replace("_", "-").replace("--no-", "--", 1))
        if value is None or value == []:
            continue
        if flag and not flag.read and isinstance(value, bool):
            yield flag.name if value != name.startswith(("--no-", "--no_")) else f"--no-{flag.name[2:]}"
        elif flag and flag.many and isinstance(value, list):
            yield from (name, *map(str, value))
        elif flag and value is False and "off" in (flag.choices or ()):  # YAML reads a bare `off` as false
            yield f"{name}=off"
        else:
            yield f"{name}={json.dumps(value, default=str) if isinstance(value, dict | list | bool) else value}"
