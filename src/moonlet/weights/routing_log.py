"""Where the layers with routed experts note each step's choices, for a trainer that wants to repeat them."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moonlet.cache.spec import HiddenStateSpec
from moonlet.kernels.interface import Ops


class RoutingLog:
    """The loader hands it to the layers of one decoder."""

    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._num_experts = 0
        self.layers: dict[int, Tensor] = {}  # int32 [rows, top_k], by the number of the layer

    @property
    def cache_specs(self) -> list[HiddenStateSpec]:
        """The choices are cached beside the keys and values, so that a prefix hit brings them too."""
        return [HiddenStateSpec(sum(choices.shape[1] for choices in self.layers.values()))]

    def add_layer(self, ops: Ops, layer: int, num_experts: int, top_k: int) -> None:
        self._num_experts = num_experts
        self.layers[layer] = torch.zeros((self._max_rows, top_k), dtype=torch.int32, device=ops.device)

    def note(self, ops: Ops, layer: int, chosen: Tensor) -> None:
        ops.host(partial(Tensor.copy_, self.layers[layer][: len(chosen)], chosen))

    def of_step(self, num_rows: int) -> Tensor:
        """Returns the choices of the step that has just run, as rows of the cache."""
        return torch.cat([choices[:num_rows] for choices in self.layers.values()], dim=1).float()

    def by_layer(self, rows: Tensor, num_layers: int) -> NDArray[Any]:
        """Turns rows of the cache into `[tokens, layers, top_k]`. A layer without experts gets zeros, as in vLLM."""
        choices = rows.cpu().unflatten(1, (len(self.layers), -1)).numpy()
        dtype = np.uint8 if self._num_experts <= 256 else np.uint16
        spread = np.zeros((len(rows), num_layers, choices.shape[2]), dtype)
        spread[:, list(self.layers)] = choices
        return spread
