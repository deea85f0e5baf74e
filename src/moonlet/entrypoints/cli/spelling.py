"""Finds a flag by any of the ways in which vLLM lets it be spelled."""

import difflib
from collections.abc import Mapping
from typing import NamedTuple

from moonlet.common.errors import LoadError
from moonlet.config.flag import Flag


class Spelling(NamedTuple):
    flag: Flag
    negated: bool  # a switch was written with --no-
    path: list[str]  # the keys of a dotted path into a JSON flag


def find_flag(spelled: str, flags: Mapping[str, Flag]) -> Spelling:
    """`flags` has each flag under each of its names."""
    name, *path = spelled.split(".")
    name = name.replace("_", "-")
    negated = name not in flags and name.startswith("--no-")
    flag = flags.get(name.replace("--no-", "--", 1) if negated else name)
    if flag is None or (negated and flag.read):
        [nearest] = difflib.get_close_matches(name, [*flags, "--help"], n=1, cutoff=0)
        raise LoadError(f"There is no flag {name}; did you mean {nearest}?")
    if path and not flag.takes_json:
        raise LoadError(f"{flag.name} takes no JSON, so it has no key {path[0]}.")
    return Spelling(flag, negated, path)
