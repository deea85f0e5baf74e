"""The part of `moonlet plan` that compares ways to use the same ranks."""

import contextlib
from collections.abc import Iterator

from moonlet.common.errors import LoadError
from moonlet.entrypoints.cli.table import table
from moonlet.loading.planner import Layout
from moonlet.weights.units import size


def compared(layout: Layout) -> str:
    """A table of this layout, and of those with the fewest and the most engines."""
    rows = {_flags(each): _cells(each) for each in (layout, *_data_parallel(layout))}
    columns = ["Layout", "Held by a rank", "Context that fits", "Tokens cached in all"]
    return table([columns, *([flags, *cells] for flags, cells in rows.items())])


def _data_parallel(layout: Layout) -> Iterator[Layout]:
    settings = layout.spec.settings
    ranks, here = settings.parallel.all_ranks, settings.parallel.local_ranks
    for engines in (
        sorted({max(2, settings.parallel.nnodes), ranks}) if here * settings.parallel.nnodes == ranks else ()
    ):
        for shared in (False, True) if ranks % engines == 0 else ():
            sizes = {"data_parallel_size": engines, "tensor_parallel_size": ranks // engines}
            with contextlib.suppress(LoadError):  # the heads do not divide so, or there are no experts
                other = layout.changed(**sizes, pipeline_parallel_size=1, enable_expert_parallel=shared)
                if other.ranks:
                    yield other


def _flags(layout: Layout) -> str:
    settings = layout.spec.settings
    sizes = {"dp": settings.parallel.data_parallel_size, "tp": settings.parallel.tensor_parallel_size}
    sizes |= {"pp": settings.parallel.pipeline_parallel_size}
    words = [f"-{name} {count}" for name, count in sizes.items() if count > 1]
    return " ".join(words + ["-ep"] * settings.parallel.enable_expert_parallel)


def _cells(layout: Layout) -> list[str]:
    held = size(max(needs.held_bytes for needs in layout.ranks))
    if not layout.fits:
        return [held, "does not fit", ""]
    memory = layout.memory()
    return [
        held,
        f"{memory.context_length:,}",
        f"{memory.cache_tokens * layout.spec.settings.parallel.data_parallel_size:,}",
    ]
