"""Finds the adapter that a user names, in a folder or on the Hub, and the base model that the adapter names."""

import logging
import math
import re
from pathlib import Path

from moonlet.common.errors import LoadError
from moonlet.weights.files import Files
from moonlet.weights.lora.peft import CONFIG_FILE, WEIGHTS_FILE, read_config
from moonlet.weights.sources.safetensors import read_headers

log = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def existing_folder(name: str) -> Path | None:
    try:
        path = Path(name).expanduser()
        return path if path.is_dir() else None
    except (OSError, RuntimeError):  # The name is too long, or begins with the ~ of an unknown user.
        return None


def is_hub_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name)) and existing_folder(name) is None


def files_on_disk(name: str, revision: str | None, download_dir: str | None) -> list[Files]:
    """Returns the folder of this name, or else what has been downloaded of the Hub's repository, the latest first."""
    if is_hub_name(name):
        from moonlet.weights.hub.cache import Repository  # a folder need not import the Hub client

        return list(Repository(name, revision, download_dir).snapshots())
    folder = existing_folder(name)
    return [Files(name, folder)] if folder else []


def open_adapter(
    name: str, revision: str | None = None, download_dir: str | None = None, local_files_only: bool = False
) -> Files:
    """An adapter on the Hub is brought up to date. If the Hub cannot be reached, the copy on disk serves."""
    on_disk = files_on_disk(name, revision, download_dir)
    if not is_hub_name(name):
        if not on_disk:
            raise LoadError(f"There is no folder {name[:200]}, and that is not the name of an adapter on the Hub.")
        return on_disk[0]

    from huggingface_hub import constants

    from moonlet.weights.hub.cache import Repository
    from moonlet.weights.hub.files import HubFiles

    cached = next((files for files in on_disk if files.has(CONFIG_FILE) and files.has(WEIGHTS_FILE)), None)
    if cached and (constants.HF_HUB_OFFLINE or local_files_only):
        return cached
    if local_files_only:
        raise LoadError(f"The adapter {name} is not on this disk; `moonlet pull` downloads it.")
    try:
        latest = HubFiles(Repository(name, revision, download_dir), fail_fast=cached is not None)
        if latest.has(CONFIG_FILE):
            latest.fetch(list(filter(latest.has, (CONFIG_FILE, WEIGHTS_FILE))), quietly=True)
            latest.mark_served()
    except LoadError as error:
        if not cached:
            raise
        log.warning(f"{error} Using the adapter on disk, of commit {cached.folder.name[:7]}.")
        return cached
    return latest


def count_numbers(adapter: Files) -> int:
    """Returns how many numbers an adapter's factors have, or 0 if its file is not at hand or cannot be read."""
    try:
        tensors = read_headers(adapter, [WEIGHTS_FILE])
    except LoadError:
        return 0
    return sum(math.prod(tensor.shape) for name, tensor in tensors.items() if ".lora_" in name)


def base_of(adapter: Files) -> tuple[str | None, str | None]:
    """Returns the name of the adapter's base and its revision. A relative path may count from the adapter's folder."""
    config = read_config(adapter)
    name = config.base_model_name_or_path or None
    if name and name.startswith(".") and files_on_disk(str(adapter.folder / name), None, None):
        name = str((adapter.folder / name).resolve())
    return name, config.revision
