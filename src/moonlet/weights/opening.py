"""Finds the checkpoint that a user names, in a folder, among another program's downloads, or on the Hub."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.config.model import ModelConfig
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.files import Files, split_model_name
from moonlet.weights.gguf.variants import is_gguf, only_gguf
from moonlet.weights.hugging_face import HuggingFaceCheckpoint, IsAdapter
from moonlet.weights.lora.opening import base_of, files_on_disk, open_adapter
from moonlet.weights.lora.peft import is_adapter
from moonlet.weights.other_apps.lm_studio import find_lm_studio_key, find_lm_studio_model
from moonlet.weights.other_apps.ollama import find_ollama_model
from moonlet.weights.tokenizer_files import TokenizerFiles

if TYPE_CHECKING:
    from moonlet.weights.hub.cache import Repository

log = logging.getLogger(__name__)


def open_checkpoint(settings: EngineConfig, update: bool = True) -> Checkpoint:
    """With `update`, a model whose weights are on disk already is brought up to date, if the Hub allows."""
    checkpoint = _open_model_or_base(settings.model, update)
    if settings.model.hf_overrides:
        checkpoint.override(settings.model.hf_overrides)
    return checkpoint


def _open_model_or_base(config: ModelConfig, update: bool) -> Checkpoint:
    if any(map(is_adapter, files_on_disk(config.model, config.revision, config.download_dir))):
        return _open_base(config, update)
    try:
        checkpoint = _open_model(config, update)
    except IsAdapter:
        return _open_base(config, update)
    checkpoint.tokenizer_files = _open_tokenizer(config)
    return checkpoint


def _open_base(config: ModelConfig, update: bool) -> Checkpoint:
    """Opens the base of the adapter that is named as the model. A tokenizer that was saved with the adapter wins."""
    adapter = open_adapter(config.model, config.revision, config.download_dir, config.local_files_only)
    name, revision = base_of(adapter)
    advice = "Name the base as the model, and the adapter in --lora-modules."
    if name is None:
        raise LoadError(f"{adapter.name} is an adapter that does not name its base. {advice}")
    try:
        checkpoint = _open_model(replace(config, model=name, revision=revision), update)
    except LoadError as error:
        raise LoadError(f"{adapter.name} is an adapter whose base cannot be opened. {error} {advice}") from None
    checkpoint.adapter = adapter
    checkpoint.tokenizer_files = _open_tokenizer(config)
    if checkpoint.tokenizer_files is None and adapter.has("tokenizer.json"):
        checkpoint.tokenizer_files = TokenizerFiles(adapter)
    return checkpoint


def _open_model(config: ModelConfig, update: bool) -> Checkpoint:
    path = Path(config.model).expanduser()
    if path.is_dir():
        return _read_checkpoint(config, None, Files(config.model, path))
    if path.is_file():
        return _read_checkpoint(config, path.name, Files(config.model, path.parent))
    name, variant = split_model_name(config.model)
    folder = Path(name).expanduser()
    if folder.is_dir():
        return _read_checkpoint(config, variant, Files(name, folder))
    if is_gguf(name):
        raise LoadError(f"There is no file {config.model}.")
    if not config.revision and (downloaded := _open_from_other_app(config)):
        return downloaded
    repository = _repository(name, config.revision, config)
    read = partial(_read_checkpoint, config, variant)
    if config.local_files_only:
        return _open_from_cache(repository, read, config.load_format == "dummy")
    return _open_from_hub(repository, read, update, config.load_format == "dummy")


def _open_from_other_app(config: ModelConfig) -> Checkpoint | None:
    if ollama := find_ollama_model(config.model):
        if ollama.projector and not config.mmproj:
            config = replace(config, mmproj=str(ollama.projector))
        return _read_checkpoint(config, ollama.weights.name, Files(ollama.name, ollama.blobs))
    lm_studio = find_lm_studio_model(config.model)
    # A key such as openai/gpt-oss-20b also names a repository on the Hub, which wins if it has been downloaded.
    if not lm_studio and not _repository(config.model, None, config).has_weights():
        lm_studio = find_lm_studio_key(config.model)
    if lm_studio:
        return _read_checkpoint(config, lm_studio.files[0], Files(lm_studio.name, lm_studio.folder))
    return None


def _read_checkpoint(config: ModelConfig, variant: str | None, files: Files) -> Checkpoint:
    """`variant` picks one of several GGUF files: it is a file's name, or what follows the colon."""
    if variant and variant.endswith((".safetensors", ".json")):
        raise LoadError(f"{variant} is only one of a model's files; name their folder.")
    holds_gguf = bool(variant) or only_gguf(files.sizes)
    if config.load_format == "safetensors" and holds_gguf:
        raise LoadError(f"--load-format is safetensors, and {config.model} is a GGUF checkpoint.")
    if config.load_format == "gguf" and not (variant or any(map(is_gguf, files.sizes))):
        raise LoadError(f"--load-format is gguf, and {config.model} has no GGUF file.")
    if holds_gguf or config.load_format == "gguf":
        from moonlet.weights.gguf.checkpoint import GgufCheckpoint  # other checkpoints need not import gguf

        return GgufCheckpoint(files, variant, config.mmproj)
    if config.mmproj:
        raise LoadError(f"--mmproj is for a GGUF checkpoint, and {files.name} is not one.")
    return HuggingFaceCheckpoint(files)


def _repository(name: str, revision: str | None, config: ModelConfig) -> "Repository":
    from moonlet.weights.hub.cache import Repository  # a model in a folder need not import the Hub client

    return Repository(name, revision, config.download_dir)


def _open_from_cache(repository: "Repository", read: Callable[[Files], Checkpoint], dummy: bool) -> Checkpoint:
    cached = _cached_checkpoint(repository, read)
    if cached and (cached.has_weights or dummy):
        return cached
    if not cached and repository.has_weights():
        read(repository.snapshots()[0])  # this raises the reason why those files cannot be used
    raise LoadError(f"{repository.name} is not on this disk in full; `moonlet pull` downloads it.")


def _open_from_hub(
    repository: "Repository", read: Callable[[Files], Checkpoint], update: bool, dummy: bool
) -> Checkpoint:
    """Prefers the latest commit, and falls back on the one on disk."""
    from huggingface_hub import constants

    from moonlet.weights.hub.errors import HubRefusal
    from moonlet.weights.hub.files import HubFiles
    from moonlet.weights.hub.partial_files import remove_abandoned

    remove_abandoned(repository.folder)
    needs_weights = update and not dummy
    cached = _cached_checkpoint(repository, read)
    if cached and needs_weights and not cached.has_weights:
        cached = None
    if cached and constants.HF_HUB_OFFLINE:
        return cached

    # Without the weights' headers a plan can only estimate from the config, so the Hub is then worth waiting for.
    cache_suffices = cached is not None and (cached.has_weights or dummy)
    try:
        files = HubFiles(repository, fail_fast=cache_suffices)
        latest = read(files)
        if cached and needs_weights:
            latest.shards()
    except LoadError as error:
        if not cached or (isinstance(error, HubRefusal) and not cache_suffices):
            raise
        log.warning(f"{error} Using the copy on disk, of commit {cached.files.folder.name[:7]}.")
        return cached
    files.fail_fast = False
    if not needs_weights and not repository.has_weights():
        files.mark_served()  # no weights are lost by it, and the config can then be found offline
    return latest


def _cached_checkpoint(repository: "Repository", read: Callable[[Files], Checkpoint]) -> Checkpoint | None:
    """Returns the first snapshot that has all its weights, or else the first that has a config."""
    without_weights = None
    for snapshot in repository.snapshots():
        with suppress(LoadError):
            checkpoint = read(snapshot)
            if checkpoint.has_weights:
                return checkpoint
            without_weights = without_weights or checkpoint
    return without_weights


def _open_tokenizer(config: ModelConfig) -> TokenizerFiles | None:
    """Returns None if the model's own tokenizer is to be used."""
    name = config.tokenizer or config.model
    if name == config.model and config.tokenizer_revision in (None, config.revision):
        return None
    path = Path(name).expanduser()
    if path.is_file() and path.name != "tokenizer.json":
        raise LoadError(f"--tokenizer takes a folder or a model on the Hub, and {name} is a file.")
    if path.exists():
        return TokenizerFiles(Files(name, path if path.is_dir() else path.parent))
    try:
        repository = _repository(split_model_name(name)[0], config.tokenizer_revision, config)
        return _tokenizer_from_hub(repository, config.local_files_only)
    except LoadError as error:
        raise LoadError(f"--tokenizer: {error}") from None


def _tokenizer_from_hub(repository: "Repository", local_files_only: bool) -> TokenizerFiles:
    from huggingface_hub import constants

    from moonlet.weights.hub.files import HubFiles

    cached = None
    for snapshot in repository.snapshots():
        with suppress(LoadError):
            cached = cached or TokenizerFiles(snapshot)
    if cached and (constants.HF_HUB_OFFLINE or local_files_only):
        return cached
    if local_files_only:
        raise LoadError(f"{repository.name} is not on this disk.")
    try:
        files = HubFiles(repository, fail_fast=cached is not None)
        latest = TokenizerFiles(files)
    except LoadError as error:
        if not cached:
            raise
        log.warning(f"{error} Using the tokenizer on disk, of commit {cached.files.folder.name[:7]}.")
        return cached
    files.mark_served()  # the repository's weights, if an older commit has them, are still found by `snapshots`
    return latest
