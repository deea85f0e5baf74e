"""A checkpoint as transformers saves it: safetensors files, with JSON and text files beside them."""

import hashlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch

from moonlet.common.errors import LoadError
from moonlet.weights.checkpoint import Checkpoint, Config
from moonlet.weights.config_schema import JsonConfig
from moonlet.weights.files import Files
from moonlet.weights.quantization.methods import scheme_of
from moonlet.weights.quantization.scheme import Scheme
from moonlet.weights.readers.registry import readers_for
from moonlet.weights.source import Source
from moonlet.weights.sources.dummy import Dummy
from moonlet.weights.sources.layouts import AnyLayout, LayoutConfig
from moonlet.weights.sources.safetensors import FileTensor, read_headers
from moonlet.weights.sources.shards import shards_among

_INDEX = "model.safetensors.index.json"
# Older tools describe the quantization in a file of its own, which may not name the method.
_METHODS_BY_FILE = {
    "quantization_config.json": "auto-round",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}


class _Index(JsonConfig):
    weight_map: dict[str, str] = {}  # the shard that holds each tensor


class _QuantizationFile(JsonConfig):
    quantization: Config = {}  # ModelOpt nests its settings under this key


class IsAdapter(LoadError):
    """The files are a LoRA adapter's, where a model's were expected."""


class HuggingFaceCheckpoint(Checkpoint):
    def __init__(self, files: Files) -> None:
        super().__init__(files)
        if files.has("adapter_config.json") and not files.has("config.json"):
            raise IsAdapter(f"{self.name} is an adapter, and not a model.")
        if not files.has("config.json"):
            raise LoadError(f"{self.name} has no config.json, so it is not a model in the Hugging Face layout.")
        files.fetch_metadata()
        self.config = self.json("config.json")
        self._scheme = self._read_scheme()
        self.quantization = self._scheme.method

    def override(self, overrides: Config) -> None:
        super().override(overrides)
        self._scheme = self._read_scheme()
        self.quantization = self._scheme.method

    @cached_property
    def weight_files(self) -> list[str]:
        return shards_among(self.files.sizes, set(self._weight_map.values()))

    def source(self) -> Source:
        return self.source_of(self.tensors)

    def source_of(self, tensors: Mapping[str, FileTensor]) -> Source:
        """Reads some other tensors as this checkpoint's config describes them."""
        return AnyLayout(tensors, self.parse(LayoutConfig), *readers_for(self._scheme))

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
    def tensors(self) -> dict[str, FileTensor]:
        return read_headers(self.files, self.weight_files, self._weight_map)

    @cached_property
    def _weight_map(self) -> dict[str, str]:
        return self.parse(_Index, _INDEX).weight_map

    def _read_scheme(self) -> Scheme:
        if found := find_quantization(self.config):
            path, quantization = found
            return scheme_of(quantization, self.describe("config.json"), path)
        for name, method in _METHODS_BY_FILE.items():
            if contents := self.json(name):
                section = self.parse(_QuantizationFile, name).quantization
                quantization = {"quant_method": method} | (section or contents)
                self.config["quantization_config"] = quantization  # so that `fingerprint` covers it
                return scheme_of(quantization, self.describe(name), "quantization" if section else "")
        return Scheme()


def find_quantization(config: Config, prefix: str = "") -> tuple[str, Any] | None:
    """Returns the path and the value of the quantization config, which some tools put in the text model's config."""
    for key in "quantization_config", "compression_config":
        if config.get(key):
            return prefix + key, config[key]
    for key, value in config.items():
        if isinstance(value, dict) and (found := find_quantization(value, f"{prefix}{key}.")):
            return found
    return None
