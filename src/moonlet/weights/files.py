"""Where a model's files come from. What is in them is the business of a `Checkpoint`."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import IO

from moonlet.common.errors import LoadError


class Files:
    """Those of a folder. Names are relative to it, with slashes."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder

    @property
    def origin(self) -> str:
        """The same for every version of the model, however the user spells its name."""
        return str(self.folder.resolve())

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Of every file, on disk or not. A repository keeps each copy of a model at most one folder down."""
        paths = (path for pattern in ("*", "*/*") for path in self.folder.glob(pattern) if path.is_file())
        return {path.relative_to(self.folder).as_posix(): path.stat().st_size for path in paths}

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def to_download(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.has(name) and not (self.folder / name).is_file()]

    def fetch(self, names: Sequence[str], quietly: bool = False) -> list[Path]:
        """Downloads those that are not on disk yet."""
        if missing := [name for name in names if not self.has(name)]:
            raise LoadError(f"{self.name} lacks {missing[0]}{_hint(missing[0], self.sizes)}.")
        return [self.folder / name for name in names]

    def open(self, name: str) -> IO[bytes]:
        """For a header: of a file that is not on disk, only what is read is fetched."""
        try:
            return self.fetch([name])[0].open("rb")
        except OSError as error:
            raise LoadError(f"Cannot read {name} of {self.name}: {error.strerror}.") from None


def name_and_choice(model: str) -> tuple[str, str | None]:
    """A repository or folder, and one of the copies in it: `NAME:Q4_K_M`, or `OWNER/NAME/FILE.gguf`."""
    match = re.fullmatch(r"(.+):([^:]+)", model) or re.fullmatch(r"(\w[^/]*/[^/]+)/(.+\.gguf)", model)
    return (match[1], match[2]) if match else (model, None)


def _hint(missing: str, names: Iterable[str]) -> str:
    pickled = missing.endswith(".safetensors") and any(name.startswith("pytorch_model") for name in names)
    return "; moonlet does not read pickled weights, so save them as safetensors" * pickled
