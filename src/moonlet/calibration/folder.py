"""Writes a checkpoint's folder so that it appears whole or not at all."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from moonlet.common.errors import LoadError
from moonlet.weights.checkpoint import Checkpoint, Config
from moonlet.weights.units import size

_SHARD_BYTES = 2**30  # A shard is held in memory until it has reached this size.
# The files of the tokenizer, the templates, the processor and the licence. No code is copied.
_COPIED = re.compile(
    r"[^/]+\.(json|model)|(additional_chat_templates/)?[^/]+\.jinja|(merges|vocab)\.txt|(LICEN[CS]E|NOTICE)[^/]*"
)
_OF_THE_OLD_WEIGHTS = re.compile(r"config\.json|.*\.index\.json|.*quant.*config\.json")


class FolderWriter:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._unwritten: dict[str, Tensor] = {}
        self._unwritten_bytes = 0
        self._shard_of: dict[str, str] = {}
        self._num_shards = 0

    def check_room(self, nbytes: int) -> None:
        free = shutil.disk_usage(self._path).free
        if nbytes > free:
            raise LoadError(f"The result takes about {size(nbytes)}, and {self._path.parent} has {size(free)} free.")

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            self._unwritten[name] = tensor.clone(memory_format=torch.contiguous_format)
            self._unwritten_bytes += tensor.nbytes
            if self._unwritten_bytes >= _SHARD_BYTES:
                self._write_shard()

    def copy_small_files(self, checkpoint: Checkpoint) -> None:
        for name in checkpoint.files.sizes:
            if _COPIED.fullmatch(name) and not _OF_THE_OLD_WEIGHTS.fullmatch(name):
                self._write(name, checkpoint.files.read(name))

    def finish(self, config: Config) -> None:
        """config.json comes last, because nothing takes a folder without it for a model."""
        if self._unwritten:
            self._write_shard()
        index = {"metadata": {}, "weight_map": self._shard_of}
        self._write("model.safetensors.index.json", json.dumps(index, indent=2).encode())
        self._write("config.json", json.dumps(config, indent=2).encode())

    def _write_shard(self) -> None:
        self._num_shards += 1
        shard = f"model-{self._num_shards:05}.safetensors"
        self._write(shard, safetensors.torch.save(self._unwritten))
        self._shard_of |= dict.fromkeys(self._unwritten, shard)
        self._unwritten = {}
        self._unwritten_bytes = 0

    def _write(self, name: str, data: bytes) -> None:
        path = self._path / name
        path.parent.mkdir(exist_ok=True)
        with path.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())


@contextmanager
def new_folder(destination: Path) -> Iterator[FolderWriter]:
    """The folder has another name until the block ends. It never replaces anything but an empty folder."""
    destination = destination.resolve()
    unfinished = destination.parent / f"{destination.name}.{uuid.uuid4().hex[:8]}.partial"
    try:
        if destination.exists() and (not destination.is_dir() or destination.is_mount() or any(destination.iterdir())):
            raise LoadError(f"{destination} exists already; name a new folder with --output.")
        unfinished.mkdir(parents=True)
        yield FolderWriter(unfinished)
    except BaseException as error:
        shutil.rmtree(unfinished, ignore_errors=True)
        if isinstance(error, OSError):
            raise LoadError(f"Cannot write {destination}: {error}.") from None
        raise
    try:
        unfinished.rename(destination)
    except OSError as error:  # Something has taken the name in the meantime, and the work must not be lost.
        raise LoadError(f"Cannot make {destination} ({error.strerror}), so the result is in {unfinished}.") from None
