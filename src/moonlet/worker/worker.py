"""One rank's share of the network, with its caches. It knows steps, and nothing of requests or sequences.

The executor calls the `@remote` methods on every rank that they concern, in the same order.
"""

import gc
import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from moonlet.cache.connector import PageRef
from moonlet.common.errors import EngineError, LoadError, MoonletError, RankError
from moonlet.common.heap import trim_heap
from moonlet.distributed.mesh import Mesh
from moonlet.inputs.prompt import MediaItem
from moonlet.ipc.rpc import remote
from moonlet.kernels.transfer import upload
from moonlet.models.family import Network
from moonlet.weights.lora.factors import Factors
from moonlet.weights.part import ALL
from moonlet.weights.read_failures import ReadFailures
from moonlet.weights.update import WeightUpdate
from moonlet.worker.adapters import AdapterSlots
from moonlet.worker.cache import StateCache
from moonlet.worker.draft_worker import DraftWorker
from moonlet.worker.model_input import DeviceInputs, ModelInput
from moonlet.worker.model_runner import Capacity, ForwardOutput, ModelRunner, StepMode
from moonlet.worker.pipeline import PipelineLink
from moonlet.worker.tiers.offload import OffloadWorker
from moonlet.worker.warm_up import warm_up_network

log = logging.getLogger(__name__)

_NO_DEVICE_INPUTS = DeviceInputs()


class WeightKeeper(Protocol):
    """What loading gives a worker, so that it can put its weights away and replace them."""

    def offload(self, keep_in_ram: bool) -> None:
        """Gives back the weights' memory. The network must not run until `restore`."""

    def restore(self) -> None: ...

    def prepare(self, update: WeightUpdate) -> Network:
        """Builds a network from new weights, and leaves the old one as it is."""

    def finish(self, commit: bool) -> None:
        """Lets go of the old weights, or else of the prepared ones."""


class Worker:
    offload: OffloadWorker | None = None  # Loading sets it if the prefix cache has slower tiers.
    weights: WeightKeeper  # Loading sets it.

    def __init__(
        self,
        network: Network,
        capacity: Capacity,
        replay: bool,
        mesh: Mesh | None = None,
        failures: ReadFailures | None = None,
    ) -> None:
        """`failures` is given if some rank of a split model reads experts or a table from disk during its steps."""
        self.network = network
        self.ops = network.decoder.ops
        self.rank = network.decoder.rank
        self.failures = failures
        self.adapters = AdapterSlots(network.decoder.adapters)
        self.device_inputs = _NO_DEVICE_INPUTS  # Rank 0 sets them before `execute`, since a call carries no tensors.
        self._capacity = capacity
        self._replay = replay
        self._mesh = mesh
        self._prepared: tuple[Network, WeightUpdate] | None = None
        self._weights_id = ""  # It is empty for the weights that the engine started with.

        self._unfinished: deque[tuple[Callable[[], ForwardOutput], ModelInput, list[int]]] = deque()
        self._last_finished: tuple[ModelInput, Tensor] | None = None  # The step, and the states of its `output_rows`.
        self._read_failures: list[str] = []
        self._encoded: list[Tensor] = []
        self._allocate()

    def _allocate(self) -> None:
        """Makes the caches, and the runners that capture steps on them."""
        network = self.network
        decoder = network.decoder
        capacity = self._capacity
        if self.rank.engines:  # The last step before a sleep may have been eager, and have left its uneven rows.
            self.rank.engines.rows = None
        self._pipeline = PipelineLink(decoder, self._mesh) if self._mesh and self.rank.pp_size > 1 else None
        self.cache = StateCache(self.ops, capacity.pages)
        speech_layer = decoder.config.aux_layer if network.speech else None
        with self.adapters.capturing():
            warm_up_network(network)
            self.runner = ModelRunner(
                decoder,
                self.cache,
                capacity,
                self._replay,
                embed=decoder.embed_rows if self.rank.pp_rank == 0 else None,
                head=None if self._pipeline else decoder,
                captured_layers=network.draft_layers,
                media_layers=() if speech_layer is None else (speech_layer,),
                deepstack=decoder.config.deepstack,
                layout=capacity.layout,
            )
        self.draft = None
        if network.draft:
            self.draft = DraftWorker(network.draft, decoder.row_width, self.cache, capacity, self._replay, self._mesh)
        self._media_states = self.cache.allocate(network.media_state_specs)
        self._routed_experts = self.cache.allocate(decoder.routing_log.cache_specs if decoder.routing_log else ())

    @remote
    def execute(self, step: ModelInput) -> None:
        """Starts a step. A pipeline may have as many under way as it has stages, and they finish in order."""
        with self._noting_failures() as self._read_failures:
            self._execute(step)

    @remote
    def finish(self) -> ForwardOutput:
        """Returns the output of the oldest step, on the first stage. It is valid until the next step starts."""
        get_output, step, media_slots = self._unfinished.popleft()
        with self.adapters.for_head(step, ALL) if self._pipeline else nullcontext():
            output = get_output()
        self._last_finished = step, output.hidden
        if media_slots:
            # The talker's layer is the last in the list.
            states = output.aux_hidden_states[upload(step.media_rows, self.ops.device), -1]
            self._media_states[0].states[upload(media_slots, self.ops.device)] = states
        return output

    @remote
    def exact_logits(self, indices: list[int]) -> Tensor:
        """Returns the logits of some `output_rows` of the step last finished, from the whole head."""
        assert self._last_finished
        step, final_states = self._last_finished
        with self.adapters.for_head(step, indices):
            return self.network.decoder.exact_logits(final_states[upload(indices, self.ops.device)])

    @remote
    def run_draft(self, step: ModelInput) -> Tensor:
        assert self.draft
        # An expert that cannot be read only makes a draft worse, and must not put this rank out of step.
        with self._noting_failures():
            return self.draft.run(step)

    @remote
    def propose_draft(self, count: int) -> Tensor:
        assert self.draft
        return self.draft.propose(count)

    def media_states(self, slots: list[int]) -> Tensor:
        """Returns the hidden states that were kept for the talker, for the media tokens in these slots."""
        return self._media_states[0].states[upload(slots, self.ops.device)]

    def routed_experts(self, slots: list[int]) -> NDArray[Any]:
        """Returns the experts that the tokens in these slots have chosen, as `[tokens, layers, top_k]`."""
        decoder = self.network.decoder
        assert decoder.routing_log
        rows = self._routed_experts[0].states[upload(slots, self.ops.device)]
        return decoder.routing_log.by_layer(rows, decoder.config.layers)

    @remote
    def read_failures(self) -> list[str]:
        """Returns the errors of the last step's reads from disk."""
        return self._read_failures

    @remote
    def align(self, rows_by_engine: list[int], mode: StepMode) -> None:
        """Prepares for a step of the engines that share experts. If this one has no rows, it does its part now."""
        assert self.rank.engines
        pads = self.runner.align(max(rows_by_engine), mode)
        self.rank.engines.rows = None if pads else rows_by_engine
        if rows_by_engine[self.rank.dp_rank]:
            return
        if pads:
            with self._noting_failures():  # Only a table can fail here, and its rows would serve the padding.
                self.runner.run(self.runner.empty_step, _NO_DEVICE_INPUTS)
            return
        no_rows = 0, self.network.decoder.config.hidden
        for block in self.network.decoder.blocks:
            block.mlp(self.ops.empty(no_rows), self.ops.empty(no_rows, torch.float32))

    def encode(self, items: list[MediaItem]) -> list[Tensor | Exception]:
        results: list[Tensor | Exception] = []
        for item in items:
            try:
                results.append(self.network.encode(item))
            except Exception as error:  # It fails only the requests that have this item.
                results.append(error)
        return results

    @remote
    def encode_for_first_rank(self, kinds: list[str], arrays: list[NDArray[Any]]) -> list[tuple[int, int] | str]:
        """Returns the shape of each item's rows, or the name of its error. `send_encoded` then sends the rows."""
        results = self.encode([MediaItem(kind, data, 0, b"") for kind, data in zip(kinds, arrays, strict=True)])
        self._encoded = [rows for rows in results if isinstance(rows, Tensor)]
        return [(len(rows), rows.shape[1]) if isinstance(rows, Tensor) else type(rows).__name__ for rows in results]

    @remote
    def send_encoded(self) -> None:
        assert self._mesh
        while self._encoded:
            self._mesh.peers.send(self._encoded.pop(0), 0)

    # `cache.snapshots.StateCopies` describes the next three. A pipeline stage may have no recurrent layer.

    @remote
    def load_state(self, slot: int, pages: list[int]) -> None:
        if self.runner.caches.slots:
            self.runner.caches.slots.load(slot, pages)

    @remote
    def save_state(self, slot: int, num_replayed: int, pages: list[int]) -> None:
        if self.runner.caches.slots:
            self.runner.caches.slots.save(slot, num_replayed, pages)

    @remote
    def copy_pages(self, sources: list[int], targets: list[int]) -> None:
        self.cache.copy_pages(sources, targets)

    # `cache.connector.PageTransfers` describes the next six.

    @remote
    def find_pages(self, refs: list[PageRef]) -> Future[list[bool]]:
        assert self.offload
        return self.offload.find(refs)

    @remote
    def fetch_pages(self, refs: list[PageRef]) -> Future[list[str]]:
        assert self.offload
        return self.offload.fetch(refs)

    @remote
    def place_pages(self, pages: list[int]) -> None:
        assert self.offload
        self.offload.place(pages)

    @remote
    def store_pages(self, refs: list[PageRef], pages: list[int]) -> Future[list[PageRef]]:
        assert self.offload
        return self.offload.store(refs, pages)

    @remote
    def touch_pages(self, refs: list[PageRef]) -> Future[list[PageRef]]:
        assert self.offload
        return self.offload.touch(refs)

    @remote
    def clear_pages(self) -> Future[list[PageRef]]:
        assert self.offload
        return self.offload.clear()

    # `engine/operations.py` describes these. A rank that fails returns its error, and so stays in step.

    @remote
    def add_adapter(self, id: int, factors: dict[str, Factors]) -> MoonletError | None:
        return _error_of(partial(self.adapters.add, id, factors))

    @remote
    def remove_adapter(self, id: int) -> None:
        self.adapters.remove(id)

    @remote
    def release_cache(self) -> None:
        """No step can run until `restore_cache`."""
        for name in "cache", "runner":
            vars(self).pop(name, None)
        self.draft = None
        self._pipeline = None
        self._last_finished = None
        self._media_states = []
        self._routed_experts = []
        if self.offload:
            self.offload.detach()

    @remote
    def restore_cache(self) -> MoonletError | None:
        error = _error_of(self._allocate)
        if self.offload and not error:
            self.offload.attach(self.cache, self._weights_id)
        return error

    @remote
    def offload_weights(self, keep_in_ram: bool) -> MoonletError | None:
        error = _error_of(partial(self.weights.offload, keep_in_ram))
        self._return_free_memory()
        return error

    @remote
    def restore_weights(self) -> MoonletError | None:
        return _error_of(self.weights.restore)

    @remote
    def prepare_weights(self, update: WeightUpdate) -> MoonletError | None:
        def prepare() -> None:
            network = self.weights.prepare(update)
            if not self.adapters.fit(network.decoder.adapters):
                raise LoadError("The new weights are stored in other formats; unload the adapters before the update.")
            self._prepared = network, update

        return _error_of(prepare)

    @remote
    def finish_weights(self, commit: bool) -> None:
        if commit and self._prepared is None:
            raise EngineError("The updated weights, which the other replicas serve, could not be loaded.")
        self.weights.finish(commit)
        if commit and self._prepared:
            self.network, update = self._prepared
            self._weights_id = update.id
            self.adapters.move_to(self.network.decoder.adapters)
        self._prepared = None

    @remote
    def collect_garbage(self) -> None:
        was_frozen = gc.get_freeze_count()  # A server puts all that it has loaded out of the collector's sight.
        gc.unfreeze()
        gc.collect()  # Captured steps and their buffers refer to each other.
        if was_frozen:
            gc.freeze()
        self._return_free_memory()

    @remote
    def stop(self) -> None:
        """Rank 0 calls this last, from `Mesh.close`."""
        assert self._mesh
        self._mesh.watch.stop()
        self._mesh.connections[0].stop_serving()

    def _noting_failures(self) -> AbstractContextManager[list[str]]:
        return self.failures.noting() if self.failures else nullcontext([])

    def _return_free_memory(self) -> None:
        trim_heap()
        if self.ops.platform.is_cuda:
            torch.cuda.empty_cache()

    def _execute(self, step: ModelInput) -> None:
        if self._pipeline and self.rank.pp_rank:
            inputs, earlier_states = self._pipeline.receive(step)
            output = self._run(step, inputs)
            self._pipeline.send(step, output.hidden, output.aux_hidden_states + earlier_states, inputs.media)
        else:
            self._execute_first_stage(step)

    def _execute_first_stage(self, step: ModelInput) -> None:
        inputs = self.device_inputs
        self.device_inputs = _NO_DEVICE_INPUTS
        if self.rank.tp_size > 1:
            inputs = self._share_with_peers(step, inputs)
        output = self._run(step, inputs)

        media_slots = []
        if step.media_rows and self._media_states:
            slots = self.runner.page_table.slots(step)
            media_slots = [slots[row] for row in step.media_rows]
        if self._pipeline:
            self._pipeline.send(step, output.hidden, output.aux_hidden_states, inputs.media)
            self._unfinished.append((self._pipeline.expect_return(step), step, media_slots))
        else:
            self._unfinished.append((lambda: output, step, media_slots))

    def _run(self, step: ModelInput, inputs: DeviceInputs) -> ForwardOutput:
        with self.adapters.for_step(step):
            output = self.runner.run(step, inputs)
        if routing_log := self.network.decoder.routing_log:
            slots = upload(self.runner.page_table.slots(step), self.ops.device)
            self._routed_experts[0].states[slots] = routing_log.of_step(step.num_rows)
        return output

    def _share_with_peers(self, step: ModelInput, inputs: DeviceInputs) -> DeviceInputs:
        def share(tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            assert self._mesh
            if tensor is None:
                tensor = self.ops.empty(shape, dtype)
            self._mesh.peers.broadcast(tensor)
            return tensor

        config = self.network.decoder.config
        media_shape = len(step.media_rows), 1 + config.deepstack, config.hidden
        return DeviceInputs(
            media=share(inputs.media, media_shape, torch.float32) if step.media_rows else None,
            tokens=share(inputs.tokens, (step.num_rows,), torch.int32) if step.has_device_tokens else None,
            rewind=share(inputs.rewind, (step.num_rows,), torch.int32) if step.has_rewind else None,
        )


def _error_of(work: Callable[[], object]) -> MoonletError | None:
    """Returns what went wrong, unless it dooms the engine. The error is new, so that it keeps no frame alive."""
    try:
        work()
    except (RankError, torch.AcceleratorError):
        raise
    except MoonletError as error:
        return type(error)(str(error))
    except (MemoryError, torch.OutOfMemoryError):
        return EngineError("There is not enough memory for it.")
    except Exception as error:
        log.exception("An operation on the engine failed.")
        return EngineError(f"It failed ({type(error).__name__}); the log has the cause.")
    return None
