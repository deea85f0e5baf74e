"""Which GGUF files of a folder or a repository make one copy of a model, by their names."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from difflib import SequenceMatcher
from pathlib import PurePosixPath

from moonlet.common.errors import LoadError

_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_TAG = re.compile(r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]+)*|B?FP?(?:16|32)|(?:MX|NV)FP4\w*)(?![a-z0-9])", re.I)
_USUAL = "Q4_K_M"


def is_gguf(name: str) -> bool:
    """macOS leaves a file of attributes beside each one that it copies."""
    return name.lower().endswith(".gguf") and not PurePosixPath(name).name.startswith("._")


def only_gguf(names: Collection[str]) -> bool:
    """Many repositories of GGUF copies have the maker's config.json too."""
    return any(map(is_gguf, names)) and not ("config.json" in names and any(n.endswith(".safetensors") for n in names))


def copies(names: Iterable[str]) -> dict[str, list[str]]:
    """The files of each, by what picks it after a colon: its type, or its name where two have one type."""
    found: dict[str, list[str]] = {}
    for name in sorted(names):
        if is_gguf(name) and not re.search(r"mmproj|^imatrix|imatrix\.gguf", PurePosixPath(name).name.lower()):
            found.setdefault(_stem(name), []).append(name)
    counts = Counter(map(_tag, found))
    return {_tag(stem) if counts[_tag(stem)] == 1 else stem: files for stem, files in found.items()}


def chosen(names: Iterable[str], choice: str | None, place: str) -> str:
    """A file of the copy that `choice` names. Without one it is the only copy, or the usual one."""
    if choice in (names := list(names)):
        return str(choice)
    found, wanted = copies(names), _stem(choice or _USUAL).lower()
    firsts = {_stem(files[0]).lower(): files[0] for files in found.values()}
    exact = [stem for stem in firsts if wanted in (stem, PurePosixPath(stem).name, _tag(stem))]
    dynamic = [stem for stem in firsts if f"ud-{wanted}" == _tag(stem)]  # Unsloth's
    if len(fitting := exact or dynamic or ([] if choice else list(firsts))) == 1:
        return firsts[fitting[0]]
    if not found:
        raise LoadError(f"{place} has no GGUF copy of a model.")
    fault = f"has no single copy {choice}" if choice else "has several copies"
    raise LoadError(f"{place} {fault}; name one of these after a colon: {', '.join(found)}.")


def shards_of(name: str) -> list[str]:
    """All of them, given any."""
    if not (shard := _SHARD.search(name)):
        return [name]
    return [_SHARD.sub(f"-{n:05}-of-{shard[2]}", name) for n in range(1, int(shard[2]) + 1)] or [name]


def mmprojs(sizes: Mapping[str, int], model: str) -> list[str]:
    """Those beside the model or above it: the likest in name first, and then the smallest."""
    beside = (name for name in sizes if PurePosixPath(name).parent in PurePosixPath(model).parents)
    found = [name for name in beside if is_gguf(name) and "mmproj" in PurePosixPath(name).name.lower()]
    return sorted(found, key=lambda name: (-SequenceMatcher(None, _model(name), _model(model)).ratio(), sizes[name]))


def _stem(name: str) -> str:
    return re.sub(r"(?i)\.gguf$", "", _SHARD.sub("", name))


def _tag(stem: str) -> str:
    return [stem, *_TAG.findall(stem)][-1]


def _model(name: str) -> str:
    return re.sub(r"mmproj|[^a-z0-9]", "", _TAG.sub("", PurePosixPath(_stem(name)).name).lower())
