"""Groups the GGUF files of a folder or a repository into variants of a model, such as Q4_K_M, by their names."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from difflib import SequenceMatcher
from pathlib import PurePosixPath

from moonlet.common.errors import LoadError

_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_TAG = re.compile(r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]+)*|B?FP?(?:16|32)|(?:MX|NV)FP4\w*)(?![a-z0-9])", re.I)
_NOT_A_MODEL = re.compile(r"mmproj|^mtp-|^imatrix|imatrix\.gguf", re.IGNORECASE)
_DEFAULT_VARIANT = "Q4_K_M"


def is_gguf(name: str) -> bool:
    """macOS leaves a file of attributes, whose name starts with "._", beside each file that it copies."""
    return name.lower().endswith(".gguf") and not PurePosixPath(name).name.startswith("._")


def only_gguf(names: Collection[str]) -> bool:
    """A config.json alone does not count, since many repositories of GGUF files have the original one too."""
    has_safetensors_model = "config.json" in names and any(name.endswith(".safetensors") for name in names)
    return any(map(is_gguf, names)) and not has_safetensors_model


def variants(names: Iterable[str]) -> dict[str, list[str]]:
    """Returns each variant's files, by what picks it after a colon: its type, or its name if two share a type."""
    files_by_stem: dict[str, list[str]] = {}
    for name in sorted(names):
        if is_gguf(name) and not _NOT_A_MODEL.search(PurePosixPath(name).name):
            files_by_stem.setdefault(_stem(name), []).append(name)
    tag_counts = Counter(map(_tag, files_by_stem))
    return {_tag(stem) if tag_counts[_tag(stem)] == 1 else stem: files for stem, files in files_by_stem.items()}


def choose_variant(names: Iterable[str], choice: str | None, location: str) -> str:
    """Returns a file of the variant that `choice` names. The default is Q4_K_M, or else the only variant."""
    names = list(names)
    if choice and choice in names:
        return choice
    found = variants(names)
    if not found:
        raise LoadError(f"{location} has no GGUF file of a model.")

    wanted = _stem(choice or _DEFAULT_VARIANT).lower()
    first_files = {_stem(files[0]).lower(): files[0] for files in found.values()}
    matches = [stem for stem in first_files if wanted in (stem, PurePosixPath(stem).name, _tag(stem))]
    if not matches:  # Unsloth puts "UD-" before the types of its dynamic variants
        matches = [stem for stem in first_files if _tag(stem) == f"ud-{wanted}"]
    if not matches and not choice:
        matches = list(first_files)
    if len(matches) == 1:
        return first_files[matches[0]]
    fault = f"has no single variant {choice}" if choice else "has several variants"
    raise LoadError(f"{location} {fault}; name one of these after a colon: {', '.join(found)}.")


def shards_of(name: str) -> list[str]:
    """Returns the names of all shards, given any one of them."""
    shard = _SHARD.search(name)
    if not shard or not int(shard[2]):
        return [name]
    return [_SHARD.sub(f"-{number:05}-of-{shard[2]}", name) for number in range(1, int(shard[2]) + 1)]


def mmprojs(sizes: Mapping[str, int], model: str) -> list[str]:
    return _files_near(sizes, model, "mmproj")


def mtp_heads(sizes: Mapping[str, int], model: str) -> list[str]:
    return _files_near(sizes, model, "^mtp-")


def _files_near(sizes: Mapping[str, int], model: str, pattern: str) -> list[str]:
    """Returns the matching files beside the model or above it: the most similar in name first, then the smallest."""
    nearby = [name for name in sizes if PurePosixPath(name).parent in PurePosixPath(model).parents]
    found = [name for name in nearby if is_gguf(name) and re.search(pattern, PurePosixPath(name).name.lower())]

    def preference(name: str) -> tuple[float, int]:
        similarity = SequenceMatcher(None, _model_name(name), _model_name(model)).ratio()
        return -similarity, sizes[name]

    return sorted(found, key=preference)


def _stem(name: str) -> str:
    return re.sub(r"(?i)\.gguf$", "", _SHARD.sub("", name))


def _tag(stem: str) -> str:
    tags = _TAG.findall(stem)
    return tags[-1] if tags else stem


def _model_name(name: str) -> str:
    without_tag = _TAG.sub("", PurePosixPath(_stem(name)).name)
    return re.sub(r"mmproj|^mtp-|[^a-z0-9]", "", without_tag.lower())
