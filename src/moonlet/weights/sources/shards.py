"""Finds which of a folder's safetensors files hold the model."""

import re
from collections.abc import Collection

_SINGLE_FILE = "model.safetensors"
_NUMBERED_SHARD = re.compile(r"([^/]*-)(\d+)(-of-(\d{1,6})\.safetensors)")
_ANY_WEIGHT_FILE = re.compile(r"(?!adapter_|\.)[^/]*\.safetensors")


def shards_among(names: Collection[str], indexed: Collection[str]) -> list[str]:
    """`indexed` are the files that the index names. Saving again, or merging shards, may have left it out of date.

    If no set of files is complete, the likeliest one is returned, so that its missing file can be named.
    """
    candidates = [sorted(indexed)] if indexed else []
    if _SINGLE_FILE not in indexed:
        candidates.append([_SINGLE_FILE])
    for match in filter(None, map(_NUMBERED_SHARD.fullmatch, sorted(names))):
        prefix, number, suffix, total = match.groups()
        series = [f"{prefix}{each:0{len(number)}}{suffix}" for each in range(1, int(total) + 1)]
        if series and series not in candidates and set(series).isdisjoint(indexed):
            candidates.append(series)

    complete = [shards for shards in candidates if all(shard in names for shard in shards)]
    begun = [shards for shards in candidates if any(shard in names for shard in shards)]
    if complete or begun:
        return (complete or begun)[0]
    return [name for name in sorted(names) if _ANY_WEIGHT_FILE.fullmatch(name)] or candidates[0]
