"""Lists the models on this disk by the names that `moonlet serve` takes. It opens no checkpoint, so it is quick."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants

from moonlet.common.errors import LoadError
from moonlet.weights.files import Files, split_model_name
from moonlet.weights.gguf.variants import choose_variant, variants
from moonlet.weights.hub.cache import Repository
from moonlet.weights.other_apps.lm_studio import find_lm_studio_key, find_lm_studio_model, lm_studio_models
from moonlet.weights.other_apps.ollama import find_ollama_model, ollama_models


class _CachedModel(NamedTuple):
    gguf_files: list[str]  # A model in safetensors has none.
    sizes: dict[str, int]  # of all files in its snapshot


def names_on_disk(download_dir: str | None) -> dict[str, object]:
    """Covers the Hugging Face cache, Ollama and LM Studio. moonlet may not be able to run all of them.

    Each name has a value that changes when the model is downloaded further or again.
    """
    found: dict[str, object] = {name: model.sizes for name, model in _cached_models(download_dir).items()}
    for lm_studio in lm_studio_models():
        found[lm_studio.name] = Files(lm_studio.name, lm_studio.folder).sizes
    for ollama in ollama_models():
        with suppress(OSError):
            found[ollama.name] = ollama.manifest.stat().st_mtime_ns
    return {name: found[name] for name in sorted(found, key=str.lower)}


def name_on_disk(spelled: str, download_dir: str | None) -> str | None:
    """Returns the one of `names_on_disk` that a name stands for. A client chooses it, so it is never used as a path."""
    cached = _cached_models(download_dir)
    if spelled in cached:
        return spelled
    if other_apps := find_ollama_model(spelled) or find_lm_studio_model(spelled) or find_lm_studio_key(spelled):
        return other_apps.name
    repository, variant = split_model_name(spelled)
    by_file = {
        file: name for name, model in cached.items() if name.startswith(f"{repository}:") for file in model.gguf_files
    }
    with suppress(LoadError):
        return by_file[choose_variant(by_file, variant, repository)]
    return None


def _cached_models(download_dir: str | None) -> dict[str, _CachedModel]:
    root = Path(download_dir or constants.HF_HUB_CACHE).expanduser()
    found: dict[str, _CachedModel] = {}
    for folder in root.glob("models--*"):
        repository = Repository(folder.name.removeprefix("models--").replace("--", "/"), None, download_dir)
        with suppress(OSError):  # another program may be deleting it
            found |= _models_in(repository)
    return found


def _models_in(repository: Repository) -> Iterator[tuple[str, _CachedModel]]:
    for snapshot in reversed(repository.snapshots()):  # so that the current commit wins
        if any(name.endswith(".safetensors") for name in snapshot.sizes):
            yield repository.name, _CachedModel([], snapshot.sizes)
        for tag, files in variants(snapshot.sizes).items():
            yield f"{repository.name}:{tag}", _CachedModel(files, snapshot.sizes)
