"""The GGUF models that LM Studio has downloaded. They are read in place, from PUBLISHER/REPOSITORY/FILE.gguf."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import yaml

from moonlet.common.errors import LoadError
from moonlet.weights.files import Files, split_model_name
from moonlet.weights.gguf.variants import choose_variant, variants


class _Settings(msgspec.Struct, rename="camel"):
    downloads_folder: str = ""


class _Base(msgspec.Struct):
    key: str  # PUBLISHER/REPOSITORY


class _Definition(msgspec.Struct):
    """A model.yaml, by which a key of LM Studio's own catalog stands for some repositories."""

    base: list[_Base]


@dataclass(frozen=True)
class LmStudioModel:
    name: str  # the name that it has on the Hub, PUBLISHER/REPOSITORY:TYPE
    folder: Path
    files: list[str]  # its shards, relative to the folder


def lm_studio_models() -> list[LmStudioModel]:
    found = []
    with suppress(OSError):
        for folder in sorted(_models_folder().glob("*/*/")):
            repository = f"{folder.parent.name}/{folder.name}"
            for tag, files in variants(Files(repository, folder).sizes).items():
                found.append(LmStudioModel(f"{repository}:{tag}", folder, files))
    return found


def find_lm_studio_model(name: str) -> LmStudioModel | None:
    """`name` is the Hub's, or LM Studio's own: the repository in lower case without "-GGUF", perhaps with @TYPE."""
    key, at, tag = name.partition("@")
    repository, variant = (key, tag) if at else split_model_name(name)
    candidates = [model for model in lm_studio_models() if repository.lower() in _names_of(model.folder)]
    for folder in dict.fromkeys(model.folder for model in candidates):
        in_folder = [model for model in candidates if model.folder == folder]
        with suppress(LoadError):  # another publisher, or the Hub, may have the variant
            file = choose_variant([file for model in in_folder for file in model.files], variant, repository)
            return next(model for model in in_folder if file in model.files)
    return None


def find_lm_studio_key(name: str) -> LmStudioModel | None:
    """`name` is a key of LM Studio's catalog, such as qwen/qwen3-4b, perhaps with @TYPE.

    Case matters, because Qwen/Qwen3-4B is another model: the maker's own on the Hub.
    """
    key, at, tag = name.partition("@")
    with suppress(OSError, yaml.YAMLError, msgspec.ValidationError):
        for path in _home().glob("hub/models/*/*/model.yaml"):
            if "/".join(path.parts[-3:-1]) == key:
                for base in msgspec.convert(yaml.safe_load(path.read_bytes()), _Definition).base:
                    if model := find_lm_studio_model(base.key + at + tag):
                        return model
    return None


def _names_of(folder: Path) -> tuple[str, str]:
    repository = folder.name.lower()
    return f"{folder.parent.name.lower()}/{repository}", re.sub(r"[-_.]gguf$", "", repository)


def _models_folder() -> Path:
    home = _home()
    with suppress(OSError, msgspec.DecodeError):
        settings = msgspec.json.decode((home / "settings.json").read_bytes(), type=_Settings)
        if settings.downloads_folder:
            return Path(settings.downloads_folder).expanduser()
    return home / "models"


def _home() -> Path:
    with suppress(OSError, UnicodeError):
        return Path((Path.home() / ".lmstudio-home-pointer").read_text(encoding="utf-8-sig").strip()).expanduser()
    earlier_default = Path.home() / ".cache" / "lm-studio"
    return earlier_default if earlier_default.is_dir() else Path.home() / ".lmstudio"
