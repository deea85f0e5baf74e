"""Which of a folder's safetensors files hold the model."""

import re
from collections.abc import Collection

_SINGLE = "model.safetensors"
_NUMBERED = re.compile(r"([^/]*-)(\d+)(-of-(\d{1,6})\.safetensors)")


def shards_among(names: Collection[str], indexed: Collection[str]) -> list[str]:
    """Saving again, or merging shards, may leave an index behind that names files which are gone.

    If no set of files is whole, the answer is the likeliest, so that its missing file can be named.
    """
    sets = [sorted(indexed), [_SINGLE] * (_SINGLE not in indexed)]
    for match in filter(None, map(_NUMBERED.fullmatch, sorted(names))):
        series = [f"{match[1]}{number:0{len(match[2])}}{match[3]}" for number in range(1, int(match[4]) + 1)]
        sets += [series] * (series not in sets and set(series).isdisjoint(indexed))
    begun = [shards for shards in sets if any(shard in names for shard in shards)]
    whole = [shards for shards in begun if all(shard in names for shard in shards)]
    others = [name for name in sorted(names) if re.fullmatch(r"(?!adapter_|\.)[^/]*\.safetensors", name)]
    return next(filter(None, (*whole, *begun, others, *sets)))
