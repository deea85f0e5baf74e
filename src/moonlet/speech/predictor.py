"""Runs the code predictor, which fills in the later codes of a batch of codec frames."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from moonlet.cache.spec import PagedSpec
from moonlet.kernels.interface import PAGE_SIZE
from moonlet.kernels.transfer import upload
from moonlet.layers.batch import ForwardBatch
from moonlet.models.speech import Predictor
from moonlet.worker.batch import fixed_batch
from moonlet.worker.cache import StateCache
from moonlet.worker.sample import SamplingRow
from moonlet.worker.sampler import Sampler
from moonlet.worker.warm_up import warm_up_layers


class PredictorRunner:
    """All of a frame's steps are captured as one, sampling included, since only their numbers differ between frames.

    A frame's sequence is over within the call, so the nth frame simply owns the nth run of pages.
    """

    def __init__(self, predictor: Predictor, max_frames: int, replay: bool) -> None:
        decoder = predictor.decoder
        num_steps = len(predictor.heads)
        pages_per_frame = num_steps // PAGE_SIZE + 1
        self._predictor = predictor
        self._replay = replay
        self._pages = np.arange(max_frames * pages_per_frame).reshape(max_frames, pages_per_frame)
        specs = [spec for spec in decoder.cache_specs if isinstance(spec, PagedSpec)]  # It has no recurrent layers.
        self._caches = StateCache(decoder.ops, self._pages.size).allocate(specs)

        # With a multiple of 4 rows, each step's part of a buffer is aligned alike, so a GPU's kernels compile once.
        rows = max_frames + -max_frames % 4
        zeros = partial(torch.zeros, device=decoder.ops.device)
        self._hidden = zeros((2 * rows, decoder.config.hidden))
        self._sampling = zeros((num_steps, rows, len(SamplingRow._fields)), dtype=torch.float64)
        self._codes = zeros((num_steps, rows), dtype=torch.int32)
        self._embeds = zeros((num_steps, rows, decoder.config.hidden))

        warm_up_layers(decoder, self._caches)
        self._graph_sizes = decoder.ops.batch_sizes(max_frames) if replay else ()
        self._batches: dict[int, list[ForwardBatch]] = {}  # The captured steps point at their tensors.
        self._captured = {size: self._capture(size) for size in reversed(self._graph_sizes)}

    def __call__(self, states: Tensor, first_embeds: Tensor, samplers: Sequence[Sampler]) -> tuple[Tensor, Tensor]:
        """Takes the talker's states and the first codes' embeddings. Returns the later codes, and each frame's sum."""
        count = len(samplers)
        size = next((size for size in self._graph_sizes if size >= count), count)
        if size not in self._captured:
            self._captured[size] = self._capture(size)
        sampling = [[sampler.sampling_row(step) for sampler in samplers] for step in range(len(self._predictor.heads))]
        self._sampling[:, :count] = upload(np.array(sampling, np.float64), states.device)
        self._hidden[: 2 * size].zero_()
        self._hidden[:count] = states
        self._hidden[size : size + count] = first_embeds
        self._captured[size]()
        return self._codes[:, :count].T.long(), sum(self._embeds[:, :count], first_embeds)

    def _capture(self, size: int) -> Callable[[], object]:
        predictor = self._predictor
        decoder = predictor.decoder
        ops = decoder.ops
        # The first two positions go as two sequences on the same pages, which makes that a decode step too.
        positions_by_step = [[0, 1], *([position] for position in range(2, len(predictor.heads) + 1))]
        batches = self._batches[size] = [self._batch(size, positions) for positions in positions_by_step]
        latest = self._hidden[size : 2 * size]

        def run_frame() -> None:
            for step, (head, table) in enumerate(zip(predictor.heads, predictor.tables, strict=True)):
                decoder.forward(latest if step else self._hidden[: 2 * size], batches[step], self._caches)
                codes = self._codes[step, :size]
                sampled = ops.sample(head(decoder.logits(latest)), self._sampling[step, :size])
                ops.host(partial(Tensor.copy_, codes, sampled))
                table(codes, self._embeds[step, :size])
                table(codes, latest)

        return ops.capture(run_frame) if self._replay else run_frame

    def _batch(self, size: int, positions: Sequence[int]) -> ForwardBatch:
        """Returns a batch with a sequence of one token for each position in each frame."""
        pages = self._pages[:size].tolist() * len(positions)
        spans = [range(position, position + 1) for position in positions for _ in range(size)]
        return replace(fixed_batch(self._predictor.decoder, pages, spans), extents=())
