"""Reads foreign_flags.toml, which lists the flags of vLLM and SGLang that moonlet does not honour."""

import tomllib
from pathlib import Path

from moonlet.config.flag import Flag, Treatment
from moonlet.config.flag_values import json_value

_GROUPS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
_READERS = {"switches": None, "values": str, "lists": str, "json": json_value}


def foreign_flags(command: str, treatment: Treatment) -> list[Flag]:
    flags = []
    for group in _GROUPS[command][treatment]:
        for kind, read in _READERS.items():
            for name in group.get(kind, ()):
                names = " ".join([name, *group.get("short_names", {}).get(name, ())])
                harmless = group.get("harmless", {}).get(name, [False] if kind == "switches" else [])
                flags.append(Flag(names, read, group["reason"], treatment, kind == "lists", harmless=tuple(harmless)))
    return flags
