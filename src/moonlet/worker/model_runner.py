"""Runs a rank's share of one model on a step: eagerly, or by replaying a captured step."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from moonlet.cache.layout import PLAIN, CacheLayout
from moonlet.kernels.transfer import upload
from moonlet.layers.decoder import Decoder, Embed, LayerStack
from moonlet.worker.batch import BatchInputs, BatchShape, RowBuffers, eager_batch, empty_step
from moonlet.worker.cache import StateCache
from moonlet.worker.layer_caches import LayerCaches
from moonlet.worker.model_input import DeviceInputs, ModelInput
from moonlet.worker.prompt_graphs import PromptGraphs
from moonlet.worker.warm_up import warm_up_layers


class Capacity(NamedTuple):
    pages: int
    sequences: int
    length: int  # The most tokens in a sequence.
    draft_rows: int = 0  # The most rows in a step with drafts.
    prompt_rows: int = 0  # The most rows in a GPU's graph of a step with prompt tokens.
    layout: CacheLayout = PLAIN  # It is the decoder's. A draft model uses only the first page table.

    @property
    def decode_rows(self) -> int:
        return max(self.sequences, self.draft_rows)


class StepMode(IntEnum):
    """The ways to run a step. Each can also run the steps of those before it."""

    DECODE = 0  # A captured step in which every row gives logits.
    PROMPT = 1  # One of the `PromptGraphs`.
    EAGER = 2


class ForwardOutput(NamedTuple):
    """Its tensors are valid until the runner's next step."""

    hidden: Tensor  # With a head, it has the step's `output_rows`. Without one, it has every row.
    logits: Tensor  # It has the step's `logit_rows`, or no rows if there is no head.
    aux_hidden_states: Tensor  # [rows, captured layers, row width]


class _CapturedStep(NamedTuple):
    replay: Callable[[], object]
    output: ForwardOutput


class ModelRunner:
    """A GPU captures a few batch sizes as graphs at the start, and pads to them.

    A CPU records each size of decode step that it meets, and runs prompts eagerly.
    """

    def __init__(
        self,
        model: LayerStack,
        cache: StateCache,
        capacity: Capacity,
        replay: bool,
        *,
        embed: Embed | None = None,
        head: Decoder | None = None,
        captured_layers: Sequence[int] = (),
        media_layers: Sequence[int] = (),
        deepstack: int = 0,
        layout: CacheLayout = PLAIN,
    ) -> None:
        """Without `embed`, steps bring their embeddings. `head` is the decoder that turns states into logits.

        Every step captures the states of `captured_layers`, and one with media those of `media_layers` after them.
        Media bring `deepstack` features for each of their rows.
        """
        ops = model.ops
        max_rows = capacity.decode_rows
        self.model = model
        self.caches = LayerCaches(
            ops,
            model.cache_specs,
            cache,
            layout,
            sequences=capacity.sequences,
            decode_rows=max_rows,
            length=capacity.length,
            replay=replay,
        )
        self.page_table = self.caches.page_table
        self.empty_step = empty_step(model)
        self._caches = self.caches.by_layer
        self._embed = embed
        self._head = head
        self._replay = replay
        self._graph_sizes = ops.batch_sizes(max_rows) if replay else ()
        self._min_rows = 0
        self._min_mode = StepMode.DECODE

        prompt_rows = capacity.prompt_rows if self.uses_graphs else 0
        self._inputs = BatchInputs(model, max(max_rows, prompt_rows), self.caches)
        self._buffers = RowBuffers(model, max_rows, captured_layers)
        self._hidden = ops.empty((max_rows, model.row_width), torch.float32).zero_()
        self._logits = ops.empty((max_rows, head.config.logits_width), torch.float32) if head else self._hidden[:0]

        warm_up_layers(model, self._caches, embed)
        self._prompt_graphs = None
        if prompt_rows:
            self._prompt_graphs = PromptGraphs(
                model,
                self._caches,
                self._inputs,
                prompt_rows,
                capacity.sequences + 1,
                embed=embed,
                captured_layers=(*captured_layers, *media_layers),
                deepstack=deepstack,
            )
        self._captured: dict[int, _CapturedStep] = {}
        for size in reversed(self._graph_sizes):  # The largest goes first, so that the others fit in its memory.
            self._inputs.fill(self.empty_step, DeviceInputs(), self._decode_shape(size))
            self._capture(size)

    @property
    def uses_graphs(self) -> bool:
        return bool(self._graph_sizes)

    def mode_of(self, step: ModelInput) -> StepMode:
        if self._replay and step.only_decodes:
            return StepMode.DECODE
        if step.media_rows and isinstance(self.model, Decoder) and self.model.config.bidirectional_media:
            return StepMode.EAGER  # A graph's attention is causal.
        if self._prompt_graphs and self._prompt_graphs.suit(step):
            return StepMode.PROMPT
        return StepMode.EAGER

    def align(self, rows: int, mode: StepMode) -> bool:
        """Matches the next step to the largest of the data-parallel engines'. Returns whether it is padded to that.

        A CUDA graph fixes the sizes of the all-to-all, so all engines replay the same graph or all run eagerly.
        A CPU's replay has no such limit.
        """
        if not self.uses_graphs:
            return False
        if mode is StepMode.PROMPT and not (self._prompt_graphs and rows <= self._prompt_graphs.max_rows):
            mode = StepMode.EAGER
        self._min_rows = rows
        self._min_mode = mode
        return mode is not StepMode.EAGER

    def run(self, step: ModelInput, inputs: DeviceInputs) -> ForwardOutput:
        slots = self.caches.slots
        if slots is None:
            return self._run(step, inputs)
        slots.before_step(step, inputs.rewind)
        output = self._run(step, inputs)
        slots.after_step(step)
        return output

    def _run(self, step: ModelInput, inputs: DeviceInputs) -> ForwardOutput:
        mode = max(self.mode_of(step), self._min_mode)
        if mode is StepMode.DECODE:
            return self._replay_decode(step, inputs)
        if mode is StepMode.PROMPT:
            assert self._prompt_graphs
            hidden, aux_hidden_states = self._prompt_graphs.run(step, inputs, self._min_rows)
        else:
            hidden, aux_hidden_states = self._run_eagerly(step, inputs)

        logits = self._logits[:0]
        if self._head:
            hidden = hidden[upload(step.output_rows, self.model.ops.device)]
            if count := sum(step.num_logits):
                logits = self._head.logits(hidden[:count], self._logits[:count])
        return ForwardOutput(hidden, logits, aux_hidden_states)

    def _run_eagerly(self, step: ModelInput, inputs: DeviceInputs) -> tuple[Tensor, Tensor]:
        tokens, batch = eager_batch(self.model, step, inputs, self.caches)
        hidden = inputs.embeds
        if hidden is None:
            assert self._embed
            hidden = self.model.ops.empty((len(tokens), self.model.row_width), torch.float32)
            self._embed(tokens, hidden)
            if inputs.media is not None:
                hidden[batch.media_rows, : self.model.branch_width] = inputs.media[:, 0]
        self.model.forward(hidden, batch, self._caches)
        return hidden, batch.aux_hidden_states

    def _replay_decode(self, step: ModelInput, inputs: DeviceInputs) -> ForwardOutput:
        count = size = step.num_rows
        if self._graph_sizes:
            size = next(size for size in self._graph_sizes if size >= max(count, self._min_rows))
        self._inputs.fill(step, inputs, self._decode_shape(size))
        replay, output = self._captured.get(size) or self._capture(size)
        if inputs.embeds is not None:
            self._hidden[:count] = inputs.embeds
            self._hidden[count:size] = 0
        replay()
        return output if size == count else ForwardOutput(*(tensor[:count] for tensor in output))

    def _decode_shape(self, size: int) -> BatchShape:
        """A GPU's decode graph is made for one row to a sequence, so draft tokens pass as sequences on the same pages.

        A CPU reads where each sequence starts, and so reads a cache once for all its rows.
        """
        return BatchShape(size, size, decoding=size if self.uses_graphs else 0)

    def _capture(self, size: int) -> _CapturedStep:
        shape = self._decode_shape(size)
        output = ForwardOutput(self._hidden[:size], self._logits[:size], self._buffers.aux_hidden_states[:size])

        def step() -> None:
            if self._embed:
                self._embed(self._inputs.indices.tokens[:size], output.hidden)
            self.model.forward(output.hidden, self._inputs.batch(shape, self._buffers), self._caches)
            if self._head:
                self._head.logits(output.hidden, output.logits)

        self._captured[size] = _CapturedStep(self.model.ops.capture(step), output)
        return self._captured[size]
