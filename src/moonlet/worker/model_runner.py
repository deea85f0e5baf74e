"""Runs a rank's share of one model on a step: eagerly, or by replaying a captured decode step."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moonlet.kernels.interface import PAGE_SIZE
from moonlet.kernels.transfer import upload
from moonlet.layers.decoder import Decoder, LayerStack
from moonlet.layers.vocabulary import Embedding
from moonlet.worker.batch import ReplayInputs, RowBuffers, build_batch, eager_batch
from moonlet.worker.cache import StateCache
from moonlet.worker.model_input import DeviceInputs, ModelInput
from moonlet.worker.page_table import PageTable
from moonlet.worker.warm_up import warm_up_layers


class Capacity(NamedTuple):
    pages: int
    sequences: int
    length: int  # The most tokens in a sequence.
    draft_rows: int = 0  # The most rows in a step with drafts.

    @property
    def decode_rows(self) -> int:
        return max(self.sequences, self.draft_rows)


class ForwardOutput(NamedTuple):
    """Its tensors are valid until the runner's next step."""

    hidden: Tensor  # With a head, it has the step's `output_rows`. Without one, it has every row.
    logits: Tensor  # It has the step's `logit_rows`, or no rows if there is no head.
    aux_hidden_states: Tensor  # [rows, captured layers, hidden]


class _CapturedStep(NamedTuple):
    replay: Callable[[], object]
    output: ForwardOutput


class ModelRunner:
    """A GPU captures a few batch sizes as graphs at the start, and pads to them. A CPU records each size it meets."""

    def __init__(
        self,
        model: LayerStack,
        cache: StateCache,
        capacity: Capacity,
        replay: bool,
        *,
        embed: Embedding | None = None,
        head: Decoder | None = None,
        captured_layers: Sequence[int] = (),
    ) -> None:
        """Without `embed`, steps bring their embeddings. `head` is the decoder that turns states into logits.

        `captured_layers` are those of every step that only decodes.
        """
        ops = model.ops
        max_rows = capacity.decode_rows
        self.model = model
        self.page_table = PageTable(max_rows, -(-capacity.length // PAGE_SIZE), cache.spare_page, ops.device)
        self._caches = cache.allocate(model.cache_specs)
        self._embed = embed
        self._head = head
        self._replay = replay
        self._graph_sizes = ops.batch_sizes(max_rows) if replay else ()
        self._min_rows = 0
        self._forced_eager = False

        self._inputs = ReplayInputs(model, max_rows, self.page_table, cache.spare_page, self.uses_graphs)
        self._buffers = RowBuffers(model, max_rows, captured_layers)
        self._hidden = ops.empty((max_rows, model.row_width), torch.float32).zero_()
        self._logits = ops.empty((max_rows, head.config.vocabulary), torch.float32) if head else self._hidden[:0]
        self.empty_step = ModelInput((), (), (), (), (), np.zeros((0, model.rotary.axis_count), np.float32))

        warm_up_layers(model, self._caches, embed)
        self._captured: dict[int, _CapturedStep] = {}
        for size in reversed(self._graph_sizes):  # The largest goes first, so that the others fit in its memory.
            self._inputs.fill(self.empty_step, DeviceInputs(), size)
            self._capture(size)

    @property
    def uses_graphs(self) -> bool:
        return bool(self._graph_sizes)

    def can_replay(self, step: ModelInput) -> bool:
        return self._replay and step.only_decodes

    def constrain(self, min_rows: int, eager: bool) -> None:
        """Makes the next steps pad to `min_rows` or run eagerly, to match those of other data-parallel engines."""
        self._min_rows = min_rows
        self._forced_eager = eager

    def run(self, step: ModelInput, inputs: DeviceInputs) -> ForwardOutput:
        if self._forced_eager or not self.can_replay(step):
            return self._run_eagerly(step, inputs)

        count = size = step.num_rows
        if self._graph_sizes:
            size = next(size for size in self._graph_sizes if size >= max(count, self._min_rows))
        self._inputs.fill(step, inputs, size)
        replay, output = self._captured.get(size) or self._capture(size)
        if inputs.embeds is not None:
            self._hidden[:count] = inputs.embeds
            self._hidden[count:size] = 0
        replay()
        return output if size == count else ForwardOutput(*(tensor[:count] for tensor in output))

    def _run_eagerly(self, step: ModelInput, inputs: DeviceInputs) -> ForwardOutput:
        device = self.model.ops.device
        hidden = inputs.embeds
        if hidden is None:
            assert self._embed
            tokens = upload(np.array(step.tokens, np.int32), device) if inputs.tokens is None else inputs.tokens
            hidden = self._embed(tokens)
            if inputs.media is not None:
                hidden[upload(step.media_rows, device)] = inputs.media[:, 0]
        batch = eager_batch(self.model, step, inputs, self.page_table)
        self.model.forward(hidden, batch, self._caches)

        logits = self._logits[:0]
        if self._head:
            hidden = hidden[upload(step.output_rows, device)]
            if count := sum(step.num_logits):
                logits = self._head.logits(hidden[:count], self._logits[:count])
        return ForwardOutput(hidden, logits, batch.aux_hidden_states)

    def _capture(self, size: int) -> _CapturedStep:
        tokens, paging, positions = self._inputs.views(size)
        output = ForwardOutput(self._hidden[:size], self._logits[:size], self._buffers.aux_hidden_states[:size])

        def step() -> None:
            if self._embed:
                self._embed(tokens, output.hidden)
            self.model.forward(output.hidden, build_batch(self.model, paging, positions, self._buffers), self._caches)
            if self._head:
                self._head.logits(output.hidden, output.logits)

        self._captured[size] = _CapturedStep(self.model.ops.capture(step), output)
        return self._captured[size]
