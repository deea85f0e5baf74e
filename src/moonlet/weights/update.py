"""New weights for a running model: a folder of safetensors files, or some tensors on top of those that it has."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from moonlet.common.errors import LoadError
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.files import Files
from moonlet.weights.hugging_face import HuggingFaceCheckpoint
from moonlet.weights.overrides import with_overrides
from moonlet.weights.source import FLOATS, FileSource, Source
from moonlet.weights.sources.layouts import entry_key
from moonlet.weights.sources.safetensors import FileTensor, read_headers
from moonlet.weights.sources.shards import shards_among

_INDEX = "model.safetensors.index.json"
# A number is not finite if all the bits of its exponent are set.
_EXPONENTS = {torch.float32: ("<u4", 0x7F800000), torch.bfloat16: ("<u2", 0x7F80), torch.float16: ("<u2", 0x7C00)}
_CHECKED_AT_ONCE = 2**22  # numbers
_COMPARED_BYTES = 2**20  # A head that was tuned apart from the embedding differs from it in every row.
# After a module's name, these name the tensors by which a reader would take its matrix for a packed one.
_PACKED_ENDINGS = (".qweight", ".weight_packed", "_blocks", "_scales")
_SCALINGS = ("linear", "dynamic", "yarn", "longrope", "llama3")  # of positions
# A trainer rewrites these keys of config.json, and none of them changes what the weights compute.
_IDLE_KEYS = ("dtype", "version", "name_or_path", "use_cache", "token_id", "dropout", "_coef", "initializer_range")


class WeightUpdate(NamedTuple):
    """It names files, which every rank reads for itself."""

    folder: str | None  # It holds all the weights. With None they are the checkpoint's own.
    overlays: Sequence[str]  # Each of these folders replaces some tensors of those before it.
    fingerprint: str = ""  # of the files when they were checked
    id: str = ""  # It is random, and tells these weights' pages from all others in a cache on disk.

    def with_fingerprint(self, checkpoint: Checkpoint) -> "WeightUpdate":
        paths = sorted({tensor.path for layer in self._layers(checkpoint) for tensor in layer.values()})
        facts = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        return self._replace(fingerprint=hashlib.sha256(ascii(facts).encode()).hexdigest())

    def source(self, checkpoint: Checkpoint, optional: tuple[str, ...] = ()) -> Source:
        """The checkpoint's config describes the new weights too.

        The tensors whose names start with one of `optional` stay the checkpoint's, unless the update has them.
        """
        *older, newest = self._layers(checkpoint)
        assert isinstance(checkpoint, HuggingFaceCheckpoint)
        if optional:
            older.insert(0, _tensors_starting_with(checkpoint, optional))
        tensors: dict[str, FileTensor] = {}
        for layer in *older, newest:
            tensors = _overlaid(tensors, _tied_heads(tensors, layer) | layer)
        source = checkpoint.source_of(tensors)
        # Stacked experts may replace those that were saved one by one, which then go unused.
        newest_keys = set(map(entry_key, newest))
        for name in (name for layer in older for name in layer if entry_key(name) not in newest_keys):
            source.ignore(name)
        return source

    def check_newest(self, checkpoint: Checkpoint) -> None:
        """Raises if the files that this update brings are another model's, or hold numbers that are not finite."""
        if not self.overlays and self.folder:
            _compare_configs(checkpoint, Path(self.folder))
        for name, tensor in self._layers(checkpoint)[-1].items():
            if not all(_finite_pieces(tensor)):
                raise LoadError(f"{name} holds numbers that are not finite.")

    def _layers(self, checkpoint: Checkpoint) -> list[dict[str, FileTensor]]:
        if not isinstance(checkpoint, HuggingFaceCheckpoint):
            raise LoadError(f"{checkpoint.name} is a GGUF checkpoint, whose weights cannot be updated.")
        if self.folder:
            first = _tensors_in(self.folder)
        else:  # A model with dummy weights may have none on disk.
            first = checkpoint.tensors if checkpoint.has_weights and not checkpoint.needs_download else {}
        return [first, *map(_tensors_in, self.overlays)]


def _tensors_starting_with(checkpoint: HuggingFaceCheckpoint, prefixes: tuple[str, ...]) -> dict[str, FileTensor]:
    """A file may lack the wrappers that a network's names have, such as `model.`."""
    source = checkpoint.source_for_estimates
    assert isinstance(source, FileSource)
    keys = tuple(map(source.key, prefixes))
    return {name: tensor for name, tensor in checkpoint.tensors.items() if source.key(name).startswith(keys)}


def _overlaid(old: Mapping[str, FileTensor], new: Mapping[str, FileTensor]) -> dict[str, FileTensor]:
    """A new tensor replaces the old one under any of its names, and a matrix of floats replaces a packed one."""
    replaced = set()
    for name, tensor in new.items():
        key = entry_key(name)
        replaced.add(key)
        if key.endswith(".weight") and tensor.dtype in FLOATS:
            replaced.update(key.removesuffix(".weight") + ending for ending in _PACKED_ENDINGS)
    return {name: tensor for name, tensor in old.items() if entry_key(name) not in replaced} | dict(new)


def _tied_heads(old: Mapping[str, FileTensor], new: Mapping[str, FileTensor]) -> dict[str, FileTensor]:
    """Returns the new embedding under the name of each old head that is a copy of the old embedding.

    Some checkpoints store a tied head too, or in the embedding's place, and a trainer sends only the embedding.
    """
    heads = {name: tensor for name, tensor in old.items() if name.endswith("lm_head.weight")}
    old_tables = _embeddings(old) or list(heads.values())
    return {
        name: new_table
        for new_table in _embeddings(new)
        for name, head in heads.items()
        if head.shape == new_table.shape and any(_start_of(head) == _start_of(table) for table in old_tables)
    }


def _embeddings(tensors: Mapping[str, FileTensor]) -> list[FileTensor]:
    return [tensor for name, tensor in tensors.items() if name.endswith("embed_tokens.weight")]


def _start_of(tensor: FileTensor) -> bytes:
    return np.fromfile(tensor.path, np.uint8, min(_COMPARED_BYTES, tensor.size), offset=tensor.offset).tobytes()


def _tensors_in(folder: str) -> dict[str, FileTensor]:
    files = Files(folder, Path(folder))
    weight_map = _read_json(files.folder / _INDEX).get("weight_map", {})
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise LoadError(f"{_INDEX} in {folder} does not name a file for each tensor.")
    return read_headers(files, shards_among(files.sizes, set(weight_map.values())), weight_map)


def _read_json(path: Path) -> dict[str, Any]:
    """A file that is missing counts as empty."""
    try:
        contents = json.loads(path.read_bytes()) if path.is_file() else {}
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path} is not valid JSON ({error}).") from None
    if not isinstance(contents, dict):
        raise LoadError(f"{path} does not hold a JSON object.")
    return contents


def _compare_configs(checkpoint: Checkpoint, folder: Path) -> None:
    """Versions of transformers save different keys, so only those that both files have are compared."""
    saved = _read_json(folder / "config.json")
    if not saved:
        return
    config = with_overrides(saved, checkpoint.overrides)
    served = dict(_all_settings(checkpoint.config))
    for key, value in _all_settings(config):
        if served.get(key, value) != value:
            raise LoadError(f"{key} is {value} in {folder}/config.json, and {served[key]} in the model that is served.")


def _all_settings(config: Mapping[str, Any]) -> Iterator[tuple[str, float | str]]:
    """A config without a scaling of positions may have none of its keys, so the kind is always among the settings."""
    yield "The scaling of positions", " and ".join(sorted(set(_scalings(config)))) or "none"
    yield from _settings(config)


def _scalings(config: Mapping[str, Any]) -> Iterator[str]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _scalings(value)
        elif key in ("rope_type", "type") and value in _SCALINGS:
            yield value


def _settings(config: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, float]]:
    """Yields the numbers and truth values of a config. The rotary settings count wherever a version keeps them."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _settings(value, path if key.startswith("rope_") else f"{path}{key}.")
        elif isinstance(value, int | float) and not key.endswith(_IDLE_KEYS):
            yield path + key, value


def _finite_pieces(tensor: FileTensor) -> Iterator[bool]:
    """It uses NumPy and not torch, since it runs beside the engine's thread."""
    if tensor.dtype not in _EXPONENTS:
        return
    word, exponent = _EXPONENTS[tensor.dtype]
    count = tensor.size // tensor.dtype.itemsize
    for start in range(0, count, _CHECKED_AT_ONCE):
        offset = tensor.offset + start * tensor.dtype.itemsize
        words = np.fromfile(tensor.path, word, min(_CHECKED_AT_ONCE, count - start), offset=offset)
        yield not (words & exponent == exponent).any()
