"""One rank's share of a draft model. Its cache lies in the same pages as the target model's."""

import torch
from torch import Tensor

from moonlet.distributed.mesh import Mesh
from moonlet.models.draft_model import DraftModel
from moonlet.worker.cache import StateCache
from moonlet.worker.model_input import DeviceInputs, ModelInput
from moonlet.worker.model_runner import Capacity, ModelRunner


class DraftWorker:
    """A call between ranks carries no tensors. So rank 0 leaves them in `arguments` first, and they are broadcast."""

    def __init__(
        self, model: DraftModel, hidden: int, cache: StateCache, capacity: Capacity, replay: bool, mesh: Mesh | None
    ) -> None:
        self.model = model
        self.hidden = hidden
        self.max_sequences = capacity.sequences
        self.arguments: dict[str, Tensor] = {}
        self._peers = mesh.peers if mesh and model.rank.peers else None
        self._runner = ModelRunner(model, cache, capacity, replay)

    def run(self, step: ModelInput) -> Tensor:
        """Returns the output state of each row."""
        tokens = self._argument("tokens", (step.num_rows,), torch.int64)
        states = self._argument("states", (step.num_rows, self.hidden), torch.float32)
        rewind = self._argument("rewind", (step.num_rows,), torch.int32) if step.has_rewind else None
        output = self._runner.run(step, DeviceInputs(embeds=self.model.inputs(tokens, states), rewind=rewind))
        return self.model.states(output.hidden)

    def propose(self, count: int) -> Tensor:
        """Returns the likeliest token after each of `count` output states."""
        return self.model.propose(self._argument("states", (count, self.hidden), torch.float32))

    def _argument(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = self.arguments.pop(name) if self.model.rank.leads else self.model.ops.empty(shape, dtype)
        if self._peers:
            tensor = tensor.contiguous()
            self._peers.broadcast(tensor)
        return tensor
