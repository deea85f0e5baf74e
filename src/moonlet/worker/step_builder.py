"""Turns a `SchedulerOutput` into the inputs of the workers. It runs on rank 0."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moonlet.kernels.transfer import Download, upload
from moonlet.scheduler.output import LAST_SAMPLED, PROPOSED, Chunk, ModelOutput, SchedulerOutput
from moonlet.worker.batch_sampler import LogitRun, SampledBatch
from moonlet.worker.draft_runner import DraftRunner
from moonlet.worker.encoder_cache import EncoderCache
from moonlet.worker.model_input import DeviceInputs, ModelInput
from moonlet.worker.model_runner import ForwardOutput
from moonlet.worker.ranks import WorkerGroup
from moonlet.worker.sequence_state import SequenceState


class PromptScoring(NamedTuple):
    """Some prompt tokens whose log-probabilities a step gives."""

    sequence_id: int
    first_index: int  # Where their rows start in the step's `scored_rows`.
    tokens: Sequence[int]


@dataclass(slots=True)
class PendingStep:
    """A step on its way through the executor. Its sequences may be removed at any time."""

    output: ModelOutput  # What the next `Executor.read` returns.
    chunks: list[Chunk] = field(default_factory=list)  # They leave out the sequences whose media have failed.
    model_input: ModelInput | None = None  # It is None if no chunk is left.
    device_inputs: DeviceInputs = DeviceInputs()  # noqa: RUF009, since it is a tuple
    proposed: Download | None = None  # The draft model's tokens, for the places marked `PROPOSED`.
    scoring: list[PromptScoring] = field(default_factory=list)
    media_slots: dict[int, list[int]] = field(default_factory=dict)  # For the sequences that want their media states.
    wait_for_read_failures: Callable[[], list[list[str]]] | None = None

    forward_output: ForwardOutput | None = None
    unsampled: list[LogitRun] = field(default_factory=list)
    sampled: list[SampledBatch] = field(default_factory=list)
    unread: SampledBatch | None = None


class StepBuilder:
    def __init__(self, workers: WorkerGroup, sequences: Mapping[int, SequenceState], draft: DraftRunner | None) -> None:
        network = workers.worker.network
        self.encoder_cache = EncoderCache(workers.encode, network.decoder.config)
        self._sequences = sequences
        self._draft = draft
        self._device = workers.worker.ops.device
        self._num_axes = network.decoder.rotary.axis_count
        self._draft_layers = network.draft_layers
        self._media_step_layers = network.draft_layers
        if network.speech:
            assert network.decoder.config.aux_layer is not None
            self._media_step_layers += (network.decoder.config.aux_layer,)

    def build(self, scheduled: SchedulerOutput, previous: SampledBatch | None) -> PendingStep:
        """`previous` has the tokens that `LAST_SAMPLED` stands for."""
        step = PendingStep(ModelOutput())
        states = [self._sequences[chunk.sequence_id] for chunk in scheduled.chunks]
        with_media = [
            (state.media, chunk)
            for state, chunk in zip(states, scheduled.chunks, strict=True)
            if state.media.spans and not state.failed
        ]
        if with_media:
            self.encoder_cache.prepare(with_media)

        tokens: list[int] = []
        media_rows: list[int] = []
        media_pieces: list[Tensor] = []
        scored_rows: list[int] = []
        for state, chunk in zip(states, scheduled.chunks, strict=True):
            if state.media.outputs and not state.failed:
                try:
                    offsets, pieces = self.encoder_cache.take(state.media, chunk)
                except Exception as error:
                    step.output.errors[chunk.sequence_id] = error
                    state.failed = True
                else:
                    media_rows += (len(tokens) + offset for offset in offsets)
                    media_pieces += pieces
            if state.failed:
                continue
            if state.unscored:
                offsets = _take_unscored(state, chunk)
                following = [*chunk.tokens[1:], chunk.next_token or 0]
                scoring = PromptScoring(chunk.sequence_id, len(scored_rows), [following[offset] for offset in offsets])
                step.scoring.append(scoring)
                scored_rows += (len(tokens) + offset for offset in offsets)
            step.chunks.append(chunk)
            tokens += chunk.tokens
        if not step.chunks:
            return step

        if len(step.chunks) < len(states):
            states = [self._sequences[chunk.sequence_id] for chunk in step.chunks]
        step.model_input = ModelInput.of(
            step.chunks,
            self._positions(step.chunks, states),
            tokens=tokens,
            media_rows=media_rows,
            scored_rows=scored_rows,
            adapter_ids=[state.adapter_id for state in states],
            captured_layers=self._media_step_layers if media_rows else self._draft_layers,
        )
        if media_pieces:
            step.device_inputs = DeviceInputs(media=torch.cat(media_pieces))
        if min(tokens) < 0:
            self._fill_from_device(step, previous)
        return step

    def _positions(self, chunks: Sequence[Chunk], states: Sequence[SequenceState]) -> NDArray[np.float32]:
        counted: list[float] = []
        given = []
        for chunk, state in zip(chunks, states, strict=True):
            if state.prompt_positions is not None and chunk.start < len(state.prompt_positions):
                given.append((len(counted), state.prompt_positions[chunk.start : chunk.stop]))
            if chunk.stop == chunk.start + 1:
                counted.append(chunk.start + state.position_shift)
            else:
                counted += [index + state.position_shift for index in range(chunk.start, chunk.stop)]
        positions = np.array(counted, np.float32)[:, None]
        if self._num_axes > 1:
            positions = positions.repeat(self._num_axes, 1)
        for first_row, piece in given:
            positions[first_row : first_row + len(piece)] = piece
        return positions

    def _fill_from_device(self, step: PendingStep, previous: SampledBatch | None) -> None:
        """Puts in the tokens that the host does not know, and moves rows back past rejected draft tokens."""
        model_input = step.model_input
        assert model_input
        host_tokens = np.array(model_input.tokens, np.int32)
        last_sampled_rows = np.flatnonzero(host_tokens == LAST_SAMPLED)
        proposed_rows = np.flatnonzero(host_tokens == PROPOSED)
        tokens = upload(host_tokens, self._device)

        rewind = None  # It has a value for each chunk.
        if len(last_sampled_rows):
            assert previous
            accepted = previous.accepted_on_device
            run_of = {run.sequence_id: index for index, run in enumerate(previous.runs)}
            following = [index for index, chunk in enumerate(step.chunks) if chunk.tokens[0] == LAST_SAMPLED]
            runs = upload([run_of[step.chunks[index].sequence_id] for index in following], self._device)
            tokens[upload(last_sampled_rows, self._device)] = accepted.last_tokens[runs].int()
            if accepted.num_rejected is not None:
                rewind = tokens.new_zeros(len(step.chunks))
                rewind[upload(following, self._device)] = accepted.num_rejected[runs].int()

        if len(proposed_rows):
            assert self._draft
            drafting = [index for index, chunk in enumerate(step.chunks) if chunk.tokens[-1] == PROPOSED]
            own_rewind = None if rewind is None else rewind[upload(drafting, self._device)]
            proposed = self._draft.propose([step.chunks[index] for index in drafting], own_rewind)
            tokens[upload(proposed_rows, self._device)] = proposed.int()
            step.proposed = Download(proposed)

        if rewind is not None:
            rewind = rewind[upload(model_input.for_each_row(range(len(step.chunks))), self._device)]
        step.device_inputs = step.device_inputs._replace(tokens=tokens, rewind=rewind)
        step.model_input = model_input._replace(has_device_tokens=True, has_rewind=rewind is not None)


def _take_unscored(state: SequenceState, chunk: Chunk) -> list[int]:
    """Returns the positions that the chunk scores, counted from its start."""
    count = max(0, chunk.stop - state.unscored.start)
    positions = state.unscored[:count]
    state.unscored = state.unscored[count:]
    return [position - chunk.start for position in positions]
