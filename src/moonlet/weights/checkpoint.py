"""A model's configs, tokenizer files and tensors, whichever file format holds them."""

import io
import json
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch

from moonlet.common.errors import LoadError
from moonlet.kernels.interface import CPU
from moonlet.weights.config_schema import parse_config
from moonlet.weights.files import Files
from moonlet.weights.overrides import with_overrides
from moonlet.weights.source import Source
from moonlet.weights.tokenizer_files import TokenizerFiles

Config = dict[str, Any]

T = TypeVar("T")


class UnknownArchitecture(LoadError):
    """A GGUF file is of a model that moonlet does not run. The registry of models words the refusal."""

    def __init__(self, name: str, architecture: str, has_experts: bool) -> None:
        super().__init__(f"{name} is {architecture}, which moonlet does not support.")
        self.name = name
        self.architecture = architecture
        self.has_experts = has_experts


class Checkpoint(ABC):
    """Every checkpoint appears in Hugging Face's layout, with that layout's names for files and tensors.

    Opening one downloads no weights.
    """

    config: Config  # the contents of config.json, unchecked; `parse` gives a typed view
    quantization: str | None  # how the weights are stored, as --quantization would name it

    def __init__(self, files: Files) -> None:
        self.files = files
        self.name = files.name
        self.tokenizer_files: TokenizerFiles | None = None  # set if --tokenizer names another tokenizer
        self.adapter: Files | None = None  # set if the user has named an adapter, whose base this is
        self.overrides: Config = {}  # those of --hf-overrides, which `config` includes

    @property
    @abstractmethod
    def weight_files(self) -> list[str]:
        """The files that must be downloaded before loading, by their names in `files`."""

    @abstractmethod
    def source(self) -> Source:
        """Reads the files' headers. The tensors themselves can be read once `shards` has been called."""

    @abstractmethod
    def dummy(self, seed: int, device: torch.device) -> Source:
        """Returns random weights, which need no weight file."""

    @abstractmethod
    def _has_own(self, name: str) -> bool: ...

    @abstractmethod
    def _read_own(self, name: str) -> bytes: ...

    def override(self, overrides: Config) -> None:
        """Applies --hf-overrides."""
        self.config = with_overrides(self.config, overrides)
        self.overrides = overrides

    def has(self, name: str) -> bool:
        other = self._other_files_for(name)
        return other.has(name) if other else self._has_own(name)

    def text(self, name: str) -> str:
        try:
            return io.TextIOWrapper(io.BytesIO(self._read(name)), encoding="utf-8-sig").read()
        except UnicodeError:
            raise LoadError(
                f"{self.describe(name)} is not UTF-8 text; save it as UTF-8, or download it again."
            ) from None

    def json(self, name: str) -> Config:
        """Returns the file's contents, or an empty dict if there is no such file."""
        if not self.has(name):
            return {}
        try:
            contents = json.loads(self._read(name))
        except UnicodeError:
            raise LoadError(f"{self.describe(name)} is not UTF-8 text; save it as UTF-8.") from None
        except (ValueError, RecursionError) as error:
            raise LoadError(f"{self.describe(name)} is not valid JSON ({error}); download it again.") from None
        if not isinstance(contents, dict):
            raise LoadError(f"{self.describe(name)} does not hold a JSON object.")
        return contents

    def parse(self, schema: type[T], name: str = "config.json") -> T:
        """Returns a JSON file as a typed config. A file that is missing counts as empty."""
        contents = self.config if name == "config.json" else self.json(name)
        return parse_config(contents, schema, self.describe(name))

    def describe(self, name: str) -> str:
        """Names a file in an error message."""
        if name == "config.json" and self.overrides:
            return f"{name} of {self.name} with --hf-overrides"
        return f"{name} of {(self._other_files_for(name) or self.files).name}"

    @property
    def origin(self) -> str:
        """A name that tells this model from all others, but not from its own later versions."""
        return self.files.origin

    @property
    def lacks(self) -> str:
        """A sentence on what this checkpoint cannot do that the original model can, or an empty string."""
        return ""

    @property
    def notices(self) -> list[str]:
        """What the user should be told once, at the start."""
        notices = [self.lacks] if self.lacks else []
        if not self.has_weights:
            notices.append("The weight files are not at hand, so sizes are estimated from config.json.")
        return notices

    @property
    def has_weights(self) -> bool:
        """Whether all weight files exist, on disk or on the Hub."""
        return all(map(self.files.has, self.weight_files))

    @property
    def needs_download(self) -> bool:
        return bool(self.files.to_download(self.weight_files))

    @cached_property
    def source_for_estimates(self) -> Source:
        """The headers, which a plan needs dozens of times. Only if there are no weight files does the config serve."""
        return self.source() if self.has_weights else self.dummy(0, CPU)

    def shards(self) -> list[Path]:
        """Returns the paths of the weight files, after downloading them if need be."""
        return self.files.fetch(self.weight_files)

    def fingerprint(self) -> str:
        """Changes whenever the weights that would be loaded change.

        The name of a blob in the Hub's cache does not suffice, since saving to a snapshot writes through its link.
        """
        files = []
        for shard in self.shards():
            stat = shard.stat()
            files.append((str(shard.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        return ascii((files, self.config))

    def _other_files_for(self, name: str) -> Files | None:
        if self.tokenizer_files and self.tokenizer_files.replaces(name):
            return self.tokenizer_files.files
        return None

    def _read(self, name: str) -> bytes:
        other = self._other_files_for(name)
        return other.read(name) if other else self._read_own(name)
