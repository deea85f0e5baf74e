"""Writes a checkpoint's folder so that it appears whole or not at all."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from moonlet.common.errors import LoadError
from moonlet.weights.checkpoint import Checkpoint, Config
from moonlet.weights.units import size

_SHARD_BYTES = 2**30  # A shard is held in memory until it has reached this size.
# The result is made to be shared, so only known files go into it, and not whatever else a trainer or its user has left.
_FILES_OF_THE_MODEL = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|generation_config|chat_template)\.json"
    r"|(video_)?(pre)?processor_config\.json"
    r"|(tokenizer|tiktoken)\.model"
    r"|(merges|vocab)\.txt"
    r"|(chat_template|additional_chat_templates/[^./][^/]*)\.jinja"
)
_LEGAL_FILES = re.compile(r"([\w-]+[_-])?(licen[cs]e|notices?|copying|use_policy)[\w.-]*", re.IGNORECASE)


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
            self._unwritten_bytes += tensor.nbytes
            if self._unwritten_bytes >= _SHARD_BYTES:
                self._unwritten[name] = tensor.contiguous()  # A huge table goes from its mapping straight to the file.
                self._write_shard()
            else:
                self._unwritten[name] = tensor.clone(memory_format=torch.contiguous_format)

    def copy_small_files(self, checkpoint: Checkpoint) -> None:
        for name in checkpoint.files.sizes:
            if _FILES_OF_THE_MODEL.fullmatch(name) or _LEGAL_FILES.fullmatch(name):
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
        path = self._path / shard
        path.touch()
        usual_mode = path.stat().st_mode
        save_file(self._unwritten, path)
        path.chmod(usual_mode)  # safetensors renames a temporary file, which only its owner may read.
        with path.open("r+b") as file:
            os.fsync(file.fileno())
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
        if destination == Path.cwd():  # The user's shell would stay in the empty folder that was replaced.
            raise LoadError(f"{destination} is the current folder; name a new folder with --output.")
        unfinished.mkdir(parents=True)
        yield FolderWriter(unfinished)
    except BaseException as error:
        shutil.rmtree(unfinished, ignore_errors=True)
        if isinstance(error, OSError | SafetensorError):
            raise LoadError(f"Cannot write {destination}: {error}.") from None
        raise
    try:
        unfinished.rename(destination)
    except OSError as error:  # Something has taken the name in the meantime, and the work must not be lost.
        raise LoadError(f"Cannot make {destination} ({error.strerror}), so the result is in {unfinished}.") from None
