"""A checkpoint as transformers saves it: safetensors files, with JSON and text files beside them."""

import hashlib
from functools import cached_property

import torch

from moonlet.common.errors import LoadError
from moonlet.weights.checkpoint import Checkpoint, Config
from moonlet.weights.files import Files
from moonlet.weights.readers.methods import scheme_of
from moonlet.weights.readers.registry import readers_for
from moonlet.weights.source import Source
from moonlet.weights.sources.dummy import Dummy
from moonlet.weights.sources.layouts import AnyLayout
from moonlet.weights.sources.safetensors import SafetensorsEntry, read_headers
from moonlet.weights.sources.shards import shards_among

_INDEX = "model.safetensors.index.json"
# Older tools describe the quantization in a file of its own, which may not name the method.
_METHODS_BY_FILE = {
    "quantization_config.json": "auto-round",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}


class HuggingFaceCheckpoint(Checkpoint):
    def __init__(self, files: Files) -> None:
        super().__init__(files)
        if files.has("adapter_config.json") and not files.has("config.json"):
            raise LoadError(f"{self.name} is an adapter; merge it into its base model, and serve the result.")
        if not files.has("config.json"):
            raise LoadError(f"{self.name} has no config.json, so it is not a model in the Hugging Face layout.")
        files.fetch_metadata()
        self.config = self.json("config.json")
        quantization = _find_quantization(self.config) or self._quantization_from_own_file()
        if quantization:
            self.config["quantization_config"] = quantization
        self._scheme = scheme_of(quantization)
        self.quantization = self._scheme.method

    @cached_property
    def weight_files(self) -> list[str]:
        return shards_among(self.files.sizes, set(self._weight_map.values()))

    def source(self) -> Source:
        return AnyLayout(self._entries, self.config, *readers_for(self._scheme))

    def dummy(self, seed: int, device: torch.device) -> Source:
        return Dummy(self._scheme, seed, device)

    def fingerprint(self) -> str:
        """Where several shards hold a tensor, the index decides which is loaded, so it counts too."""
        index = hashlib.sha256(self.files.read(_INDEX)).hexdigest() if self.files.has(_INDEX) else ""
        return super().fingerprint() + index

    def _has_own(self, name: str) -> bool:
        return self.files.has(name)

    def _read_own(self, name: str) -> bytes:
        return self.files.read(name)

    @cached_property
    def _entries(self) -> dict[str, SafetensorsEntry]:
        return read_headers(self.files, self.weight_files, self._weight_map)

    @cached_property
    def _weight_map(self) -> dict[str, str]:
        return self.json(_INDEX).get("weight_map", {})

    def _quantization_from_own_file(self) -> Config:
        for name, method in _METHODS_BY_FILE.items():
            if contents := self.json(name):
                return {"quant_method": method} | dict(contents.get("quantization", contents))
        return {}


def _find_quantization(config: Config) -> Config:
    """Some tools put it inside the text model's config, so nested objects are searched too."""
    if found := config.get("quantization_config") or config.get("compression_config"):
        return found
    nested = (_find_quantization(value) for value in config.values() if isinstance(value, dict))
    return next(filter(None, nested), {})
