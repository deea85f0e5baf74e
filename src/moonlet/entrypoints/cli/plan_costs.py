"""The part of `moonlet plan` that says what a launch line downloads, and where its disk and memory go."""

from collections.abc import Iterator

from moonlet.loading.memory_plan import working_bytes
from moonlet.loading.planner import Layout
from moonlet.loading.weight_cache import store_bytes
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.policy import QUANTIZED
from moonlet.weights.units import size

_WORTH_NAMING = 10**7  # bytes; the cache leaves a remainder of less than a page


def memory_line(layout: Layout) -> str:
    """Accounts for all the memory of the fullest GPU, or of the machine."""
    settings = layout.spec.settings
    hardware = layout.hardware
    ranks = layout.placed[: settings.parallel.ranks_per_machine]
    if hardware.gpus:
        ranks = [max(layout.placed, key=lambda needs: needs.resident_bytes)]
    memory = layout.memory()
    expert_cache = 0 if hardware.gpus else sum(needs.offload.cache_bytes for needs in ranks)
    uses = {
        "for weights": sum(needs.resident_bytes for needs in ranks) - expert_cache,
        "for recently used experts": expert_cache,
        "for the KV cache": sum(memory.pages * needs.page_bytes + memory.slots * needs.slot_bytes for needs in ranks),
        "for activations and other working memory": sum(working_bytes(settings, needs) for needs in ranks),
        "beyond --gpu-memory-utilization": hardware.memory - hardware.budget(settings),
    }
    uses["left free"] = hardware.memory - sum(uses.values())
    parts = [f"{size(nbytes)} {use}" for use, nbytes in uses.items() if nbytes >= _WORTH_NAMING]
    owner = "a GPU's" if hardware.gpus else "the machine's"
    return f"Of {owner} {size(hardware.memory)}: {', '.join(parts)}."


def disk_lines(layout: Layout) -> Iterator[str]:
    spec = layout.spec
    checkpoint = spec.checkpoint
    if checkpoint.has_weights:
        download = _download_bytes(checkpoint)
    else:
        download = layout.changed(quantization=None, dtype="auto").whole.weight_bytes + layout.whole.table_bytes
    if spec.draft:
        download += _download_bytes(spec.draft)
    if spec.has_dummy_weights:
        download = 0
    repacked = sum(store_bytes(spec, needs) for needs in layout.placed[: spec.settings.parallel.ranks_per_machine])

    line = f"It downloads {size(download)}" if download else "It downloads nothing"
    if repacked:
        line += f", and keeps {size(repacked)} of repacked weights on disk"
    if download:
        who = "each machine" if spec.settings.parallel.nnodes > 1 else "it"
        line += f", so {who} needs {size(download + repacked)} of disk"
    yield f"{line}."
    if layout.whole.table_bytes:
        yield f"A table of {size(layout.whole.table_bytes)} takes no memory: its rows are read from the model's files."
    if download and spec.settings.model.quantization in QUANTIZED:
        yield (
            "A checkpoint that is already quantized is a smaller download. Name one in place of the model, without "
            "--quantization: a GGUF file as OWNER/NAME:Q4_K_M, or an AWQ, GPTQ or FP8 repository as OWNER/NAME."
        )


def _download_bytes(checkpoint: Checkpoint) -> int:
    files = checkpoint.files
    return sum(files.sizes[name] for name in files.to_download(checkpoint.weight_files))
