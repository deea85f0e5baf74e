"""The part of `moonlet plan` that compares ways to use the same ranks."""

import contextlib
from collections.abc import Iterator

from moonlet.common.errors import LoadError
from moonlet.entrypoints.cli.table import table
from moonlet.loading.planner import Layout
from moonlet.weights.units import size


def layout_table(layout: Layout) -> str:
    """Compares this layout with the data-parallel ones that have the fewest and the most engines."""
    cells_by_flags = {_flags(each): _cells(each) for each in (layout, *_data_parallel_layouts(layout))}
    rows = [["Layout", "Held by a rank", "Context that fits", "Tokens cached in all"]]
    rows += [[flags, *cells] for flags, cells in cells_by_flags.items()]
    return table(rows)


def _data_parallel_layouts(layout: Layout) -> Iterator[Layout]:
    parallel = layout.spec.settings.parallel
    ranks = parallel.all_ranks
    if parallel.local_ranks * parallel.nnodes != ranks:  # the user has placed the engines by hand
        return
    for engines in sorted({max(2, parallel.nnodes), ranks}):
        if ranks % engines:
            continue
        for expert_parallel in (False, True) if layout.has_experts else (False,):
            with contextlib.suppress(LoadError):  # the heads do not divide so
                other = layout.changed(
                    data_parallel_size=engines,
                    tensor_parallel_size=ranks // engines,
                    pipeline_parallel_size=1,
                    enable_expert_parallel=expert_parallel,
                )
                if other.ranks:
                    yield other


def _flags(layout: Layout) -> str:
    parallel = layout.spec.settings.parallel
    sizes = {
        "dp": parallel.data_parallel_size,
        "tp": parallel.tensor_parallel_size,
        "pp": parallel.pipeline_parallel_size,
    }
    words = [f"-{name} {count}" for name, count in sizes.items() if count > 1]
    if parallel.enable_expert_parallel:
        words.append("-ep")
    return " ".join(words)


def _cells(layout: Layout) -> list[str]:
    held = size(max(needs.resident_bytes for needs in layout.ranks))
    if not layout.fits:
        return [held, "does not fit", ""]
    memory = layout.memory()
    cached_tokens = memory.cache_tokens * layout.spec.settings.parallel.data_parallel_size
    return [held, f"{memory.context_length:,}", f"{cached_tokens:,}"]
