"""Takes the calibration text through a model one layer at a time, each as the only layer of a pipeline's stage."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from torch import Tensor

from moonlet.cache.layout import CacheLayout
from moonlet.calibration.observer import ObservingLoader, ObservingOps, Product
from moonlet.distributed.rank import Rank
from moonlet.kernels.interface import PAGE_SIZE, Ops
from moonlet.loading.model_spec import ModelSpec
from moonlet.models.family import Family, Network, Wanted
from moonlet.weights.loader import Loader
from moonlet.weights.policy import Policy
from moonlet.weights.source import Source
from moonlet.worker.model_input import DeviceInputs, ModelInput
from moonlet.worker.model_runner import Capacity
from moonlet.worker.worker import Worker

_SEQUENCES_AT_ONCE = 4


class LayerRunner:
    """It keeps the hidden states between two layers. These come from the weights as they were before rounding."""

    def __init__(
        self, spec: ModelSpec, source: Source, policy: Policy, ops: Ops, sequences: Sequence[Sequence[int]]
    ) -> None:
        self._spec = spec
        self._source = source
        self._policy = policy
        self._ops = ops
        starts = range(0, len(sequences), _SEQUENCES_AT_ONCE)
        self._batches = [sequences[start : start + _SEQUENCES_AT_ONCE] for start in starts]
        self._hidden: list[Tensor | None] = [None] * len(self._batches)  # The first layer embeds the tokens.
        self._length = max(map(len, sequences))
        self._pages_each = -(-self._length // PAGE_SIZE)
        survey = Loader(source, policy, {"cpu": ops}, surveying=True, estimating=True)
        self.num_layers = self._build(survey).decoder.config.layers

    def run(self, layer: int) -> list[Product]:
        """Call this for each layer in order. The head is among the products of the first, and meets no inputs."""
        observer = ObservingOps(self._ops)
        rank = Rank(pp_rank=layer, pp_size=self.num_layers, all_stages_have_tokens=True)
        loader = ObservingLoader(self._source, self._policy, {"cpu": cast(Ops, observer)}, rank, observer=observer)
        network = self._build(loader)
        pages = _SEQUENCES_AT_ONCE * self._pages_each
        capacity = Capacity(pages, _SEQUENCES_AT_ONCE, self._length, layout=CacheLayout(state_pages=pages))
        worker = Worker(network, capacity, replay=False)
        for index, batch in enumerate(self._batches):
            for slot in range(len(batch)):
                worker.load_state(slot, [])
            worker.device_inputs = DeviceInputs(embeds=self._hidden[index])
            worker.execute(self._step(batch, network.decoder.rotary.axis_count))
            self._hidden[index] = worker.finish().hidden
        return list(observer.products.values())

    def _build(self, loader: Loader) -> Network:
        assert isinstance(self._spec.family, Family)
        return self._spec.family.network(self._spec.checkpoint, loader, Wanted(media=False, speech=False))

    def _step(self, batch: Sequence[Sequence[int]], num_axes: int) -> ModelInput:
        rows = range(len(batch))
        columns = range(self._pages_each)
        positions = np.concatenate([np.arange(len(tokens), dtype=np.float32) for tokens in batch])
        return ModelInput(
            table_rows=rows,
            starts=[0] * len(batch),
            stops=[len(tokens) for tokens in batch],
            num_logits=[0] * len(batch),
            new_pages=[(row, column, row * self._pages_each + column) for row in rows for column in columns],
            positions=positions[:, None].repeat(num_axes, 1),
            tokens=[token for tokens in batch for token in tokens],
            scored_rows=range(len(positions)),  # Or else the last layer's MLP would skip them.
        )
