"""Lists the models on this disk by the names that `moonlet serve` takes. It opens no checkpoint, so it is quick."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from moonlet.common.errors import LoadError
from moonlet.weights.files import split_model_name
from moonlet.weights.gguf.variants import choose_variant, variants
from moonlet.weights.hub.cache import Repository
from moonlet.weights.other_apps.lm_studio import find_lm_studio_model, lm_studio_models
from moonlet.weights.other_apps.ollama import find_ollama_model, ollama_models


def names_on_disk(download_dir: str | None) -> list[str]:
    """Covers the Hugging Face cache, Ollama and LM Studio. moonlet may not be able to run all of them."""
    names = {
        *_cached_models(download_dir),
        *(model.name for model in ollama_models()),
        *(model.name for model in lm_studio_models()),
    }
    return sorted(names, key=str.lower)


def name_on_disk(spelled: str, download_dir: str | None) -> str | None:
    """Returns the one of `names_on_disk` that a name stands for. A client chooses it, so it is never used as a path."""
    cached = _cached_models(download_dir)
    if spelled in cached:
        return spelled
    if other_apps := find_ollama_model(spelled) or find_lm_studio_model(spelled):
        return other_apps.name
    repository, variant = split_model_name(spelled)
    by_file = {file: name for name, files in cached.items() if name.startswith(f"{repository}:") for file in files}
    with suppress(LoadError):
        return by_file[choose_variant(by_file, variant, repository)]
    return None


def _cached_models(download_dir: str | None) -> dict[str, list[str]]:
    """Returns the GGUF files of each model by its name. A model in safetensors has none."""
    root = Path(download_dir or constants.HF_HUB_CACHE).expanduser()
    found: dict[str, list[str]] = {}
    for folder in root.glob("models--*"):
        repository = Repository(folder.name.removeprefix("models--").replace("--", "/"), None, download_dir)
        with suppress(OSError):  # another program may be deleting it
            found |= _models_in(repository)
    return found


def _models_in(repository: Repository) -> Iterator[tuple[str, list[str]]]:
    for snapshot in repository.snapshots():
        if any(name.endswith(".safetensors") for name in snapshot.sizes):
            yield repository.name, []
        for tag, files in variants(snapshot.sizes).items():
            yield f"{repository.name}:{tag}", files
