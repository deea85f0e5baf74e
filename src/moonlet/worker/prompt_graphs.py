"""A GPU's graphs for the steps that hold prompt tokens.

Launching such a step kernel by kernel takes the host as long as a dozen decode steps take the card. These graphs hold
all the layers, attention included, since its kernels read on the device which rows belong to which sequence. The
embedding and the head stay outside: media replace some rows of the first, and only a few rows need the second.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moonlet.kernels.platform import Platform
from moonlet.kernels.transfer import upload
from moonlet.layers.decoder import Embed, LayerStack
from moonlet.worker.batch import BatchInputs, BatchShape, RowBuffers, empty_step
from moonlet.worker.model_input import DeviceInputs, ModelInput

# No size is more than a quarter above the one before, once a step is large enough for its padding to take time.
_SIZES = 16, *range(32, 256, 32), *range(256, 512, 64), *range(512, 1025, 128)

# A larger step with more pairs of a query and a key keeps the card busy for about as long as the host takes to launch
# it. It runs eagerly, where latent attention can take its faster, expanded form.
_ALWAYS_REPLAYED_ROWS = 512
_MAX_PAIRS = 2**25


def max_prompt_rows(platform: Platform, step_tokens: int) -> int:
    """Returns the most rows of such a graph. Triton's interpreter gets only the smallest, since a capture runs it."""
    if not platform.gpu_kernels:
        return 0
    return min(step_tokens, _SIZES[-1] if platform.is_cuda else _SIZES[0])


class PromptGraphs:
    def __init__(
        self,
        model: LayerStack,
        caches: Sequence[Any],
        inputs: BatchInputs,
        max_rows: int,
        max_sequences: int,
        *,
        embed: Embed | None,
        captured_layers: Sequence[int],
        deepstack: int,
    ) -> None:
        """`max_sequences` counts the one that pads a step. A step may ask for the first few of `captured_layers`."""
        self.max_rows = max_rows
        self._model = model
        self._caches = caches
        self._inputs = inputs
        self._embed = embed
        self._buffers = RowBuffers(model, max_rows, captured_layers)
        self._hidden = model.ops.empty((max_rows, model.row_width), torch.float32).zero_()
        # The graphs add these features to every row, so those of text and padding are zeros.
        self._deepstack = None
        if deepstack:
            self._deepstack = model.ops.empty((max_rows, deepstack, model.row_width), torch.float32).zero_()

        sizes = [*(size for size in _SIZES if size < max_rows), max_rows]
        self._shapes = [BatchShape(size, min(size, max_sequences)) for size in sizes]
        self._replays: dict[BatchShape, Callable[[], object]] = {}
        for shape in reversed(self._shapes):  # The largest goes first, so that the others fit in its memory.
            inputs.fill(empty_step(model), DeviceInputs(), shape)
            self._hidden.zero_()
            self._replays[shape] = model.ops.capture(partial(self._forward, shape))

    def suit(self, step: ModelInput) -> bool:
        num_captured = len(step.captured_layers)
        if tuple(step.captured_layers) != tuple(self._buffers.captured_layers[:num_captured]):
            return False
        if step.num_rows > self.max_rows:
            return False
        if step.num_rows <= _ALWAYS_REPLAYED_ROWS:
            return True
        return sum((stop - start) * stop for start, stop in zip(step.starts, step.stops, strict=True)) <= _MAX_PAIRS

    def run(self, step: ModelInput, inputs: DeviceInputs, min_rows: int = 0) -> tuple[Tensor, Tensor]:
        """Returns the final and the captured states of the step's rows. They are valid until the next step."""
        count = step.num_rows
        shape = next(shape for shape in self._shapes if shape.rows >= max(count, min_rows))
        self._inputs.fill(step, inputs, shape)
        self._hidden[count : shape.rows].zero_()
        hidden = self._hidden[:count]
        if inputs.embeds is not None:
            hidden.copy_(inputs.embeds)
        elif self._embed and count:
            self._embed(self._inputs.indices.tokens[:count], hidden)

        if self._deepstack is not None:
            self._deepstack[: shape.rows].zero_()
        if inputs.media is not None:
            media_rows = upload(step.media_rows, self._model.ops.device)
            if inputs.embeds is None:
                hidden[media_rows, : self._model.branch_width] = inputs.media[:, 0]
            if self._deepstack is not None:
                self._deepstack[media_rows] = inputs.media[:, 1:]
        self._replays[shape]()
        return hidden, self._buffers.aux_hidden_states[:count, : len(step.captured_layers)]

    def _forward(self, shape: BatchShape) -> None:
        deepstack = None if self._deepstack is None else self._deepstack[: shape.rows]
        batch = self._inputs.batch(shape, self._buffers, deepstack=deepstack)
        self._model.forward(self._hidden[: shape.rows], batch, self._caches)
