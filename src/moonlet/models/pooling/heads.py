"""The small linear layers that turn pooled states into an embedding or into a classifier's logits.

They run on the CPU in float32, on one input at a time, so that a result does not depend on the rest of its batch.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import tokenizers
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from moonlet.common.errors import LoadError
from moonlet.layers.decoder import DecoderConfig
from moonlet.models.pooling.spec import OutputActivation, PoolingSpec
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.loader import Loader
from moonlet.weights.source import FileSource
from moonlet.weights.sources.safetensors import read_headers

_ACTIVATIONS = {"tanh": torch.tanh, "sigmoid": torch.sigmoid}


class Dense(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    activation: OutputActivation = "identity"

    @classmethod
    def load(
        cls, load: Loader, module: str, *shape: int, bias: bool = True, activation: OutputActivation = "identity"
    ) -> "Dense":
        weight = load.tensor(f"{module}.weight", *shape).cpu()
        return cls(weight, load.tensor(f"{module}.bias", shape[0]).cpu() if bias else None, activation)


def apply_head(head: Sequence[Dense], states: Tensor) -> NDArray[Any]:
    """`states` are one input's, `[hidden]` or `[tokens, hidden]`. The result shares no memory with the step."""
    states = states.clone()
    for layer in head:
        states = F.linear(states, layer.weight, layer.bias)
        if layer.activation != "identity":
            states = _ACTIVATIONS[layer.activation](states)
    return states.numpy()


def dense_modules(checkpoint: Checkpoint, load: Loader, spec: PoolingSpec) -> list[Dense]:
    """Loads the layers that sentence-transformers keeps in files of their own."""
    layers = []
    for dense in spec.dense:
        name = f"{dense.folder}/model.safetensors"
        checkpoint.files.fetch([name], quietly=True)
        own = replace(load, source=FileSource(read_headers(checkpoint.files, [name])), prefix="")
        shape = dense.outputs, dense.inputs
        layers.append(Dense.load(own, "linear", *shape, bias=dense.bias, activation=dense.activation))
    return layers


def decoder_head(checkpoint: Checkpoint, load: Loader, spec: PoolingSpec, config: DecoderConfig) -> list[Dense]:
    """Loads what follows the last token's final state. The language model's head itself is not loaded."""
    load.ignore("lm_head.")
    if spec.task == "embed":
        return dense_modules(checkpoint, load, spec)
    if not spec.answer_tokens:
        return [Dense.load(load, "score", spec.width, config.hidden, bias=False)]

    module = f"{config.body}.{config.embedding}" if config.tied and not load.has("lm_head") else "lm_head"
    table = load.source.matrix(module, (config.vocabulary, config.hidden))
    if load.surveying:
        return []
    rows = []
    for token in _token_ids(checkpoint, spec.answer_tokens):
        if token >= config.vocabulary:
            raise LoadError(f"{checkpoint.name} answers with token {token}, which is outside its vocabulary.")
        rows.append(table.read(slice(token, token + 1)).float().cpu())
    # The difference of two logits is one product with the difference of their rows.
    return [Dense(rows[0] - rows[1] if len(rows) == 2 else rows[0].clone())]


def _token_ids(checkpoint: Checkpoint, tokens: Sequence[int | str]) -> list[int]:
    ids = [token for token in tokens if isinstance(token, int)]
    if ids:
        return ids
    tokenizer = tokenizers.Tokenizer.from_str(checkpoint.text("tokenizer.json"))
    for token in tokens:
        id = tokenizer.token_to_id(str(token))
        if id is None:
            raise LoadError(f"{checkpoint.name} has no token {token!r} to answer with.")
        ids.append(id)
    return ids
