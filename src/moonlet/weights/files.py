"""Where a model's files come from. A `Checkpoint` knows what is in them."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import IO

from moonlet.common.errors import LoadError

_METADATA_SUFFIXES = (".json", ".jinja", ".txt", ".model")
_LARGEST_METADATA_FILE = 10**8
# sentence-transformers keeps its modules in folders such as 1_Pooling. Other folders hold copies for other programs.
_METADATA_FOLDER = re.compile(r"\d+_[^/]+|additional_chat_templates")


class Files:
    """The files of a folder. Their names are relative to it, with slashes."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder

    @property
    def origin(self) -> str:
        """A name that is the same for every version of the model, however the user spells it."""
        return str(self.folder.resolve())

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The size of every file, on disk or not. Repositories keep GGUF files at most one folder down."""
        paths = [path for pattern in ("*", "*/*") for path in self.folder.glob(pattern) if path.is_file()]
        return {path.relative_to(self.folder).as_posix(): path.stat().st_size for path in paths}

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def to_download(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.has(name) and not (self.folder / name).is_file()]

    def fetch(self, names: Sequence[str], quietly: bool = False) -> list[Path]:
        """Returns the files' paths, after downloading those that are not on disk yet."""
        for name in names:
            if not self.has(name):
                raise LoadError(f"{self.name} lacks {name}{self._hint_for(name)}.")
        if missing := self.to_download(names):
            self.download(missing, quietly)
        return [self.folder / name for name in names]

    def fetch_metadata(self) -> None:
        """Downloads the configs, the tokenizer and the chat template."""
        small_files = [name for name, size in self.sizes.items() if size < _LARGEST_METADATA_FILE and _is_in_use(name)]
        self.fetch([name for name in small_files if name.endswith(_METADATA_SUFFIXES)], quietly=True)

    def download(self, names: Sequence[str], quietly: bool) -> None:
        """A local folder has nothing to download."""

    def mark_served(self) -> None:
        """Records that this version is on disk in full and in use, so that an offline start takes the same one."""

    def open(self, name: str) -> IO[bytes]:
        """If the file is not on disk, only the bytes that are read are fetched."""
        try:
            return self.fetch([name])[0].open("rb")
        except OSError as error:
            raise LoadError(f"Cannot read {name} of {self.name}: {error.strerror}.") from None

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def _hint_for(self, missing: str) -> str:
        if missing.endswith(".safetensors") and any(name.startswith("pytorch_model") for name in self.sizes):
            return "; moonlet does not read pickled weights, so save them as safetensors"
        return ""


def _is_in_use(name: str) -> bool:
    folder, _, _ = name.rpartition("/")
    return not folder or bool(_METADATA_FOLDER.fullmatch(folder))


def split_model_name(model: str) -> tuple[str, str | None]:
    """Splits `NAME:Q4_K_M` or `OWNER/NAME/FILE.gguf` into a repository or folder, and a GGUF variant in it."""
    match = re.fullmatch(r"(.+):([^:]+)", model) or re.fullmatch(r"(\w[^/]*/[^/]+)/(.+\.gguf)", model)
    return (match[1], match[2]) if match else (model, None)
