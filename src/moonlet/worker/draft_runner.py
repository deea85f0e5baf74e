"""Drives a draft model from rank 0: it follows the target's steps, and proposes the drafts of the next one.

The host never waits in here.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moonlet.kernels.transfer import upload
from moonlet.scheduler.output import Chunk
from moonlet.worker.batch_sampler import SampledBatch
from moonlet.worker.model_input import DeviceInputs, ModelInput, page_table_changes
from moonlet.worker.ranks import WorkerGroup
from moonlet.worker.worker import Worker


class DraftRunner:
    def __init__(self, workers: WorkerGroup) -> None:
        draft = workers.worker.draft
        assert draft
        self._workers = workers
        self._draft = draft
        self._model = draft.model
        self._layers = workers.worker.network.draft_layers
        self._device = self._model.ops.device
        # For each row of the page table, this is the output from which the sequence's next draft starts.
        self._last_states = torch.zeros((draft.max_sequences, draft.hidden), device=self._device)

    def propose(self, chunks: Sequence[Chunk], rewind: Tensor | None) -> Tensor:
        """Returns the draft tokens of these chunks, laid end to end. `rewind` has a value for each chunk."""
        # The longest drafts come first, so that those which go on are always the first rows.
        order = sorted(range(len(chunks)), key=lambda index: -chunks[index].num_logits)
        ordered = [chunks[index] for index in order]
        if rewind is not None:
            rewind = rewind[upload(order, self._device)]
        states = self._last_states[upload([chunk.row for chunk in ordered], self._device)]
        by_depth = [self._propose(states)]
        for depth in range(1, ordered[0].num_logits - 1):
            going_on = [chunk for chunk in ordered if chunk.num_logits - 1 > depth]
            count = len(going_on)
            stops = [chunk.start + depth for chunk in going_on]
            step = ModelInput(
                table_rows=[chunk.row for chunk in going_on],
                starts=[stop - 1 for stop in stops],
                stops=stops,
                num_logits=[1] * count,
                new_pages=page_table_changes(going_on) if depth == 1 else (),
                positions=_positions(stops),
            )
            own_rewind = None if rewind is None else rewind[:count]
            states = self._run(step, by_depth[-1][:count], self._model.feed_back(states[:count]), own_rewind)
            by_depth.append(self._propose(states))

        depth_starts = np.cumsum([0, *map(len, by_depth)])
        place_of = {index: place for place, index in enumerate(order)}
        indices = [
            depth_starts[depth] + place_of[index]
            for index, chunk in enumerate(chunks)
            for depth in range(chunk.num_logits - 1)
        ]
        return torch.cat(by_depth)[upload(indices, self._device)]

    def follow(
        self,
        chunks: Sequence[Chunk],
        step: ModelInput,
        inputs: DeviceInputs,
        aux_hidden_states: Tensor,
        sampled: Sequence[SampledBatch],
    ) -> None:
        """Takes the target's step too, with its true hidden states. What rejected rows leave is never read."""
        known = [max(0, token) for chunk in chunks for token in (*chunk.tokens[1:], chunk.next_token or 0)]
        next_tokens = upload(known, self._device)
        logit_rows = np.array(step.logit_rows, np.int64)
        sampled_rows = [upload(logit_rows[batch.rows], self._device) for batch in sampled]
        for batch, rows in zip(sampled, sampled_rows, strict=True):
            next_tokens[rows] = batch.device_tokens.clamp(min=0)

        own_step = ModelInput(
            step.table_rows, step.starts, step.stops, step.num_logits, step.new_pages, _positions(step.lengths)
        )
        fused = self._model.fuse(self._target_states(step, inputs, aux_hidden_states))
        states = self._run(own_step, next_tokens, fused, inputs.rewind)

        table_row_of = {chunk.sequence_id: chunk.row for chunk in chunks}
        for batch, rows in zip(sampled, sampled_rows, strict=True):
            table_rows = upload([table_row_of[run.sequence_id] for run in batch.runs], self._device)
            self._last_states[table_rows] = states[rows[batch.accepted_on_device.last_indices]]

    def _target_states(self, step: ModelInput, inputs: DeviceInputs, aux_hidden_states: Tensor) -> Tensor:
        """The decoder captures a state before it adds deepstack features, and the draft model reads it with them."""
        states = aux_hidden_states[:, : len(self._layers)]
        if inputs.media is not None:
            media_rows = upload(step.media_rows, self._device)
            for index, layer in enumerate(self._layers):
                if 0 < layer < inputs.media.shape[1]:
                    states[media_rows, index] += inputs.media[:, layer]
        return states.contiguous()

    def _run(self, step: ModelInput, tokens: Tensor, states: Tensor, rewind: Tensor | None) -> Tensor:
        self._draft.arguments = {"tokens": tokens, "states": states}
        if rewind is not None:
            self._draft.arguments["rewind"] = rewind
            step = step._replace(has_rewind=True)
        if self._model.rank.peers:
            return self._workers.on_first_stage(Worker.run_draft, step)
        return self._workers.worker.run_draft(step)

    def _propose(self, states: Tensor) -> Tensor:
        self._draft.arguments = {"states": states}
        if self._model.rank.peers:
            return self._workers.on_first_stage(Worker.propose_draft, len(states))
        return self._workers.worker.propose_draft(len(states))


def _positions(lengths: Sequence[int]) -> NDArray[np.float32]:
    return np.array(lengths, np.float32)[:, None] - np.float32(1)
