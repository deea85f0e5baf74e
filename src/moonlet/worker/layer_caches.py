"""The caches of one model's layers on a rank, with the tables that say what belongs to which sequence."""

from collections.abc import Sequence

from moonlet.cache.layout import CacheLayout
from moonlet.cache.spec import CacheSpec, HiddenStateSpec, PagedSpec, StateSpec
from moonlet.kernels.interface import PAGE_SIZE, Ops
from moonlet.worker.cache import StateCache
from moonlet.worker.page_table import PageTable
from moonlet.worker.state_slots import StateSlots


class LayerCaches:
    def __init__(
        self,
        ops: Ops,
        specs: Sequence[CacheSpec],
        cache: StateCache,
        layout: CacheLayout,
        *,
        sequences: int,
        decode_rows: int,
        length: int,
        replay: bool,
    ) -> None:
        paged_specs = [spec for spec in specs if isinstance(spec, PagedSpec)]
        state_specs = [spec for spec in specs if isinstance(spec, StateSpec)]
        places = layout.place(paged_specs)
        tensors = list(dict.fromkeys(place.tensor for place in places))
        shared_caches = dict(zip(tensors, cache.allocate([shape for shape, _ in tensors]), strict=True))
        self.slots = (
            StateSlots(ops, state_specs, cache, layout, sequences, decode_rows, replay) if state_specs else None
        )

        self.by_layer: list[object] = []  # This is what the model's `forward` takes.
        self.table_of_layer: list[int] = []
        remaining_places = iter(places)
        recurrent_caches = iter(self.slots.caches if self.slots else ())
        for spec in specs:
            if isinstance(spec, StateSpec):
                self.by_layer.append(next(recurrent_caches))
                self.table_of_layer.append(0)
            elif isinstance(spec, HiddenStateSpec):  # As the layout expects, it comes too late to hold snapshots.
                self.by_layer += cache.allocate([spec])
                self.table_of_layer.append(0)
            else:
                place = next(remaining_places)
                self.by_layer.append(shared_caches[place.tensor])
                self.table_of_layer.append(place.table)

        self.spare_page = cache.spare_page
        max_sequences = max(decode_rows, sequences + 1)  # The padding of a step with prompts is one more.
        max_pages = -(-length // PAGE_SIZE)
        self.page_table = PageTable(max_sequences, max_pages, cache.spare_page, ops.device, len(layout.windows))
