"""`moonlet list`."""

from moonlet.entrypoints.cli.commands import DiskOptions
from moonlet.entrypoints.cli.table import table
from moonlet.weights.on_disk import Disk
from moonlet.weights.units import size


def run(options: DiskOptions) -> None:
    models = Disk(options.download_dir, options.weight_cache_dir).models()
    rows = [
        [each.name, *(size(n) if n else "-" for n in (each.downloaded_bytes, each.packed_bytes))] for each in models
    ]
    print(table([["Model", "Downloaded", "Packed weights"], *rows]) if rows else "No model is on this disk yet.")
