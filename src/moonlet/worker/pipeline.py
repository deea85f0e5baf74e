"""Hands a step from one pipeline stage to the next.

Steps travel in a ring. The last stage sends the few states that are wanted back to the first, which has the head.
Only the first tensor-parallel rank of a stage sends and receives, so a link between machines carries a single copy.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from moonlet.distributed.mesh import Mesh
from moonlet.kernels.transfer import upload
from moonlet.layers.decoder import Decoder
from moonlet.worker.model_input import DeviceInputs, ModelInput
from moonlet.worker.model_runner import ForwardOutput


class PipelineLink:
    def __init__(self, decoder: Decoder, mesh: Mesh) -> None:
        self._decoder = decoder
        self._rank = decoder.rank
        self._mesh = mesh

    def receive(self, step: ModelInput) -> tuple[DeviceInputs, Tensor]:
        """Returns a later stage's inputs, and the auxiliary hidden states that the earlier stages have captured."""
        config = self._decoder.config
        states = self._receive_from_previous((step.num_rows, 1 + len(step.captured_layers), self._decoder.row_width))
        media = None
        if step.media_rows:
            media = self._receive_from_previous((len(step.media_rows), 1 + config.deepstack, config.hidden))
        return DeviceInputs(embeds=states[:, 0].contiguous(), media=media), states[:, 1:]

    def send(self, step: ModelInput, hidden: Tensor, aux_hidden_states: Tensor, media: Tensor | None) -> None:
        if self._rank.tp_rank:
            return
        next_stage = self._rank.pp_rank + 1
        if next_stage < self._rank.pp_size:
            self._mesh.onward.send(torch.cat((hidden[:, None], aux_hidden_states), 1), next_stage)
            if media is not None:
                self._mesh.onward.send(media, next_stage)
            return
        states = torch.cat((hidden[upload(step.output_rows, hidden.device)], aux_hidden_states.flatten(0, 1)))
        if len(states):
            self._mesh.back.send(states, 0)

    def expect_return(self, step: ModelInput) -> Callable[[], ForwardOutput]:
        """Returns the way to wait for the step. The receive is posted at once, so the last stage never has to wait."""
        width = self._decoder.row_width
        num_outputs = len(step.output_rows)
        aux_shape = step.num_rows, len(step.captured_layers), width
        states = self._decoder.ops.empty((num_outputs + aux_shape[0] * aux_shape[1], width), torch.float32)
        wait = self._mesh.back.receive(states, self._rank.pp_size - 1) if len(states) and self._rank.leads else None

        def finish() -> ForwardOutput:
            if wait:
                wait()
            hidden = states[:num_outputs]
            if num_outputs:
                self._mesh.peers.broadcast(hidden)
            num_logits = sum(step.num_logits)
            logits = self._decoder.logits(hidden[:num_logits]) if num_logits else hidden[:0]
            return ForwardOutput(hidden, logits, states[num_outputs:].view(aux_shape))

        return finish

    def _receive_from_previous(self, shape: tuple[int, ...]) -> Tensor:
        tensor = self._decoder.ops.empty(shape, torch.float32)
        if self._rank.tp_rank == 0:
            self._mesh.onward.receive(tensor, self._rank.pp_rank - 1)()
        self._mesh.peers.broadcast(tensor)
        return tensor
