"""A checkpoint as transformers saves it: safetensors, with JSON and text files beside them."""

from functools import cached_property

import torch

from moonlet.errors import LoadError
from moonlet.text import decoded
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.files import Files
from moonlet.weights.readers.registry import quantization_of, readers_for
from moonlet.weights.source import Source, Stored
from moonlet.weights.sources.dummy import Dummy
from moonlet.weights.sources.safetensors import Entry, read_headers

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_DESCRIPTIONS = (".json", ".jinja", ".txt", ".model")
_LARGEST_DESCRIPTION = 10**8


class HuggingFaceCheckpoint(Checkpoint):
    def __init__(self, files: Files) -> None:
        super().__init__(files)
        if not self.has("config.json"):
            raise LoadError(f"{self.name} has no config.json, so it is not a model in the Hugging Face layout.")
        small = (name for name, size in files.sizes.items() if size < _LARGEST_DESCRIPTION and "/" not in name)
        files.fetch([name for name in small if name.endswith(_DESCRIPTIONS)], quietly=True)
        self.config = self.json("config.json")
        self._quantization = quantization_of(self.config)
        self._readers = readers_for(self._quantization)  # refuses a format that we lack, before its download
        self.quantization = self._quantization.get("quant_method")

    @cached_property
    def weight_files(self) -> list[str]:
        return sorted(set(self.json(_INDEX).get("weight_map", {}).values())) or [_SINGLE]

    def has(self, name: str) -> bool:
        return self.files.has(name)

    def text(self, name: str) -> str:
        with self.files.open(name) as file:
            data = file.read()
        try:
            text: str | None = data.decode("utf-8-sig")
        except UnicodeError:
            text = decoded(data)
        if text is None:
            raise LoadError(f"{name} of {self.name} is not text; download it again.")
        return text.replace("\r\n", "\n").replace("\r", "\n")

    def source(self) -> Source:
        return Stored(self._entries, *self._readers)

    def dummy(self, seed: int, device: torch.device) -> Source:
        return Dummy(self._quantization, seed, device)

    @cached_property
    def _entries(self) -> dict[str, Entry]:
        return read_headers(self.files, self.weight_files)
