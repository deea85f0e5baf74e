"""A checkpoint as transformers saves it: safetensors, with JSON and text files beside them."""

from functools import cached_property

import torch

from moonlet.common.errors import LoadError
from moonlet.common.text import decoded
from moonlet.weights.checkpoint import Checkpoint, Config
from moonlet.weights.files import Files
from moonlet.weights.readers.methods import scheme_of
from moonlet.weights.readers.registry import readers_for
from moonlet.weights.source import Source
from moonlet.weights.sources.dummy import Dummy
from moonlet.weights.sources.layouts import AnyLayout
from moonlet.weights.sources.safetensors import Entry, read_headers
from moonlet.weights.sources.shards import shards_among

_INDEX = "model.safetensors.index.json"
_DESCRIPTIONS = (".json", ".jinja", ".txt", ".model")
_LARGEST_DESCRIPTION = 10**8
# Older copies describe their quantization in a file of its own, which may not name its method.
_QUANTIZATION_FILES = {
    "quantization_config.json": "auto-round",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}


class HuggingFaceCheckpoint(Checkpoint):
    def __init__(self, files: Files) -> None:
        super().__init__(files)
        if self.has("adapter_config.json") and not self.has("config.json"):
            raise LoadError(f"{self.name} is an adapter; merge it into its base model, and serve the result.")
        if not self.has("config.json"):
            raise LoadError(f"{self.name} has no config.json, so it is not a model in the Hugging Face layout.")
        small = (name for name, size in files.sizes.items() if size < _LARGEST_DESCRIPTION and "/" not in name)
        files.fetch([name for name in small if name.endswith(_DESCRIPTIONS)], quietly=True)
        self.config = self.json("config.json")
        if quantization := _quantization_in(self.config) or self._quantization_beside():
            self.config["quantization_config"] = quantization
        self._scheme = scheme_of(quantization)
        self.quantization = self._scheme.method

    @cached_property
    def weight_files(self) -> list[str]:
        return shards_among(self.files.sizes, set(self._weight_map.values()))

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
        return AnyLayout(self._entries, self.config, *readers_for(self._scheme))

    def dummy(self, seed: int, device: torch.device) -> Source:
        return Dummy(self._scheme, seed, device)

    @cached_property
    def _entries(self) -> dict[str, Entry]:
        return read_headers(self.files, self.weight_files, self._weight_map)

    @cached_property
    def _weight_map(self) -> dict[str, str]:
        return self.json(_INDEX).get("weight_map", {})

    def _quantization_beside(self) -> Config:
        for name, method in _QUANTIZATION_FILES.items():
            if contents := self.json(name):
                return {"quant_method": method} | dict(contents.get("quantization", contents))
        return {}


def _quantization_in(config: Config) -> Config:
    """Wherever it is nested."""
    nested = (_quantization_in(value) for value in config.values() if isinstance(value, dict))
    return config.get("quantization_config") or config.get("compression_config") or next(filter(None, nested), {})
