"""`moonlet list`."""

from moonlet.entrypoints.cli.commands import DiskOptions
from moonlet.entrypoints.cli.table import table
from moonlet.weights.on_disk import Disk
from moonlet.weights.units import size


def run(options: DiskOptions) -> None:
    models = Disk(options.download_dir, options.weight_cache_dir).models()
    if not models:
        print("No model is on this disk yet.")
        return
    rows = [["Model", "Downloaded", "Packed weights"]]
    for model in models:
        downloaded = f"by {model.kept_by}" if model.kept_by else _size_or_dash(model.downloaded_bytes)
        rows.append([model.name, downloaded, _size_or_dash(model.packed_bytes)])
    print(table(rows))


def _size_or_dash(count: int) -> str:
    return size(count) if count else "-"
