"""The embedding and the LM head. Tensor-parallel ranks split both by token."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from moonlet.kernels.interface import RUN_LENGTH
from moonlet.kernels.transfer import upload
from moonlet.weights.loader import Loader, Part
from moonlet.weights.policy import Role

_REFINED_RUNS = 16


def is_quantized(load: Loader, module: str, vocabulary: int, hidden: int, tied: bool) -> bool:
    """A table that is `tied` to the head has the head's format, and any other stays as it is stored."""
    role = Role.SENSITIVE if tied else Role.UNQUANTIZED
    return load.with_role(role).spec_of([[Part(module, (vocabulary, hidden))]]).format.quantized


class Embedding:
    def __init__(
        self, load: Loader, module: str, vocabulary: int, hidden: int, scale: float = 1.0, head: "Head | None" = None
    ) -> None:
        """A quantized table that is also the `head` is held once."""
        self.ops = load.ops
        self.peers = load.rank.peers
        self.scale = scale
        self.hidden = hidden
        self.tokens = load.rank.vocabulary(vocabulary)
        if is_quantized(load, module, vocabulary, hidden, tied=head is not None):
            part = Part(module, (vocabulary, hidden), outputs=self.tokens)
            self.table = head.weight if head else load.with_read_share(0).pack([part])
        else:
            self.table = load.table(f"{module}.weight", vocabulary, hidden, tokens=self.tokens)
        # To an adapter, the table is a matrix that multiplies one-hot inputs.
        self.site = load.site([Part(module, (hidden, vocabulary), inputs=self.tokens)], kind="embedding")

    def __call__(self, tokens: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = self.ops.empty((len(tokens), self.hidden), torch.float32)
        self.ops.embed(self.table, tokens, self.scale, out, self.tokens.start)
        if self.site:
            self.site.add_to(out, tokens, scale=self.scale, first=self.tokens.start)
        if self.peers:
            self.ops.host(partial(self.peers.sum, out))
        return out

    def of(self, tokens: list[int]) -> Tensor:
        return self(upload(tokens, self.ops.device).int())


class Head:
    """The LM head. Its errors land on the logits with no later layer to average them out, so it is at least int8.

    A CPU would spend a fifth of an int4 token's time on reading that. So it estimates the logits from an int4 copy, and
    then refines only the runs of tokens around the likeliest. Whoever needs an unlikely token's logit asks for `exact`.
    """

    def __init__(self, load: Loader, module: str, vocabulary: int, hidden: int, scale: float = 1.0) -> None:
        self.ops = load.ops
        self.rank = load.rank
        self.vocabulary = vocabulary
        self.scale = scale
        self.tokens = load.rank.vocabulary(vocabulary)
        part = Part(module, (vocabulary, hidden), outputs=self.tokens)
        fine = load.with_role(Role.SENSITIVE)
        rough = load.with_role(Role.ESTIMATE).as_duplicate()
        refined_share = _REFINED_RUNS * RUN_LENGTH / max(1, part.size[0])
        self.refines = refined_share < 1 / 8 and rough.spec_of([[part]]) != fine.spec_of([[part]])
        self.weight = fine.with_read_share(refined_share if self.refines else 1).pack([part])
        self.rough = rough.pack([part]) if self.refines else self.weight
        # An adapter has this name for the head even where that is tied to the embedding.
        self.site = replace(load, prefix="").site([replace(part, module="lm_head")], kind="head")

    def __call__(self, x: Tensor, out: Tensor | None = None, exact: bool = False) -> Tensor:
        if out is None:
            out = self.ops.empty((len(x), self.vocabulary), torch.float32)
        own = out[:, self.tokens]
        self.ops.linear(x, self.weight if exact else self.rough, scale=self.scale, out=own)
        if self.refines and not exact:
            self.ops.refine(x, self.weight, own, _REFINED_RUNS, self.scale)
        if self.site:  # `refine` has not seen this, so a row whose adapter changes the head must ask for `exact`.
            self.site.add_to(own, x, scale=self.scale)
        if self.rank.peers:
            self.ops.host(partial(self._gather, out))
        return out

    def _gather(self, logits: Tensor) -> None:
        assert self.rank.peers
        own = logits[:, self.tokens]
        padded = logits.new_empty((len(logits), -(-self.vocabulary // self.rank.tp_size)))
        padded[:, : own.shape[1]] = own
        logits.copy_(self.rank.peers.gather(padded).transpose(0, 1).flatten(1)[:, : self.vocabulary])
