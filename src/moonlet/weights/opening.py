"""From the name that a user gives to a checkpoint."""

import contextlib
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.files import Files, name_and_choice
from moonlet.weights.gguf.copies import is_gguf, only_gguf
from moonlet.weights.hugging_face import HuggingFaceCheckpoint

log = logging.getLogger(__name__)


def open_checkpoint(settings: EngineConfig, update: bool = True) -> Checkpoint:
    """With `update`, a model that is on disk already is brought up to date, if the Hub allows."""
    path = Path(settings.model.model).expanduser()
    if path.is_dir():
        return _checkpoint(settings, None, Files(settings.model.model, path))
    if path.is_file():
        return _checkpoint(settings, path.name, Files(settings.model.model, path.parent))
    name, choice = name_and_choice(settings.model.model)
    if (folder := Path(name).expanduser()).is_dir():
        return _checkpoint(settings, choice, Files(name, folder))
    if is_gguf(name):
        raise LoadError(f"There is no file {settings.model.model}.")
    return _from_hub(name, settings, partial(_checkpoint, settings, choice), update)


def _checkpoint(settings: EngineConfig, choice: str | None, files: Files) -> Checkpoint:
    """`choice` is one of several copies among the files: the name of a file, or what follows the colon."""
    if choice and choice.endswith((".safetensors", ".json")):
        raise LoadError(f"{choice} is only one of a model's files; name their folder.")
    if choice or only_gguf(files.sizes):
        from moonlet.weights.gguf.checkpoint import GgufCheckpoint  # only such a copy needs the gguf package

        return GgufCheckpoint(files, choice, settings.model.mmproj)
    if settings.model.mmproj:
        raise LoadError(f"--mmproj is for a GGUF copy, and {files.name} is none.")
    return HuggingFaceCheckpoint(files)


def _from_hub(name: str, settings: EngineConfig, read: Callable[[Files], Checkpoint], update: bool) -> Checkpoint:
    from huggingface_hub import constants  # a model in a folder needs no client

    from moonlet.weights.hub import HubFiles, Repository

    repository, at_hand = Repository(name, settings.model.revision, settings.model.download_dir), []
    for snapshot in repository.snapshots():
        with contextlib.suppress(LoadError):
            at_hand.append(read(snapshot))
            if at_hand[-1].has_weights:
                break
    # Planning and random weights need only the description, so they make do with any copy.
    whole, wants_weights = bool(at_hand) and at_hand[-1].has_weights, update and settings.model.load_format != "dummy"
    fallback = at_hand[-1] if whole else at_hand[0] if at_hand and not wants_weights else None
    if fallback and constants.HF_HUB_OFFLINE:
        return fallback
    try:
        latest = read(HubFiles(repository, hurried=fallback is not None))
        if whole and wants_weights:
            latest.shards()
        return latest
    except LoadError as error:
        if not fallback:
            raise
        log.warning(f"{error} Using the copy on disk, of commit {fallback.files.folder.name[:7]}.")
        return fallback
