"""What a model says of itself, whichever way its files are laid out."""

import contextlib
import json
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from moonlet.common.errors import LoadError
from moonlet.kernels.interface import CPU
from moonlet.weights.files import Files
from moonlet.weights.source import Source
from moonlet.weights.typed import typed

Config = dict[str, Any]

_SETTINGS = "config.json", "index.json", "chat_template.json", "special_tokens_map.json"  # the others hold vocabularies


class Checkpoint(ABC):
    """It speaks Hugging Face's layout: config.json, the tokenizer's files and so on, and tensors by their names there.

    Opening one downloads no weights.
    """

    config: Config
    quantization: str | None  # how the weights are stored, as --quantization would name it

    def __init__(self, files: Files) -> None:
        self.files, self.name = files, files.name

    @property
    @abstractmethod
    def weight_files(self) -> list[str]:
        """All that must be downloaded, by their names in `files`."""

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def text(self, name: str) -> str: ...

    @abstractmethod
    def source(self) -> Source:
        """From the files' headers. Its tensors can be read once `shards` has been called."""

    @abstractmethod
    def dummy(self, seed: int, device: torch.device) -> Source:
        """Random weights, which need no weight file."""

    def json(self, name: str) -> Config:
        """The file's contents, or nothing if there is no such file."""
        try:
            contents = json.loads(self.text(name)) if self.has(name) else {}
        except ValueError as error:
            raise LoadError(f"{name} of {self.name} is not valid JSON ({error}); download it again.") from None
        if not isinstance(contents, dict):
            raise LoadError(f"{name} of {self.name} does not hold a JSON object.")
        return typed(contents, f"{name} of {self.name}") if name.endswith(_SETTINGS) else contents

    @property
    def origin(self) -> str:
        """Tells this model from all others, but not from its own later versions."""
        return self.files.origin

    @property
    def lacks(self) -> str:
        """A sentence on what this copy cannot do that its maker's model can."""
        return ""

    @property
    def notices(self) -> list[str]:
        """To be said once, at the start."""
        return [self.lacks] if self.lacks else []

    @property
    def has_weights(self) -> bool:
        """On disk or on the Hub."""
        return all(map(self.files.has, self.weight_files))

    @cached_property
    def outline(self) -> Source:
        """For estimates, of which a plan makes dozens: the headers, or failing those what the config implies."""
        with contextlib.suppress(LoadError):
            return self.source()
        return self.dummy(0, CPU)

    @property
    def lacks_download(self) -> bool:
        return bool(self.files.to_download(self.weight_files))

    def shards(self) -> list[Path]:
        """The weight files, downloaded if need be."""
        return self.files.fetch(self.weight_files)
