"""`moonlet remove`."""

import contextlib

from moonlet.common.errors import LoadError
from moonlet.entrypoints.cli.commands import RemoveOptions
from moonlet.weights.on_disk import Disk
from moonlet.weights.units import size


def run(options: RemoveOptions) -> int:
    if not options.model:
        raise LoadError("Name the model to remove, as `moonlet list` shows it.")
    model = Disk(options.download_dir, options.weight_cache_dir).named(options.model)
    parts = []
    if model.download:
        parts.append(f"{size(model.downloaded_bytes)} in the Hugging Face cache")
    if model.stores:
        parts.append(f"{size(model.packed_bytes)} of packed weights")
    what = f"{' and '.join(parts)} of {model.name}"
    if not (options.yes or _agreed(f"Remove {what}? [y/N] ")):
        print("Nothing was removed.")
        return 1
    try:
        model.remove()
    except OSError as error:
        raise LoadError(f"Cannot remove {error.filename}: {error.strerror}.") from None
    print(f"Removed {what}.")
    return 0


def _agreed(question: str) -> bool:
    with contextlib.suppress(EOFError):
        return input(question).strip().lower() in ("y", "yes")
    return False
