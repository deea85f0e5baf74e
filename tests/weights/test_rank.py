import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from moonlet.kernels.interface import Paging
from moonlet.kernels.reference import Reference
from moonlet.layers.attention import Batch
from moonlet.models.family import Wanted
from moonlet.models.registry import family_of
from moonlet.weights.checkpoint import Checkpoint
from moonlet.weights.files import read_headers
from moonlet.weights.loader import Loader
from moonlet.weights.rank import Rank
from moonlet.weights.source import Stored

TOKENS = torch.arange(30, 41)


class Sum:
    """An all-reduce among threads."""

    def __init__(self, count):
        self.parts, self.barrier = {}, threading.Barrier(count, timeout=30)

    def __call__(self, tensor):
        self.parts[threading.get_ident()] = tensor.clone()
        self.barrier.wait()
        tensor.copy_(sum(self.parts.values()))
        self.barrier.wait()


@pytest.mark.parametrize("name", ["llama", "granite"])
@pytest.mark.parametrize(("count", "stages"), [(2, 1), (4, 1), (2, 2)])
def test_the_shares_of_all_ranks_make_the_whole_model(name, count, stages, request):
    folder = request.getfixturevalue(name)
    checkpoint = Checkpoint(str(folder))

    def run(rank, hidden):
        load = Loader(Stored(read_headers(checkpoint.shards())), Reference(True), torch.float32, rank=rank)
        decoder = family_of(checkpoint).network(checkpoint, load, Wanted()).decoder
        load.source.check_all_used()
        hidden = decoder.embed(TOKENS) if hidden is None else hidden.clone()
        at = torch.arange(len(TOKENS))
        batch = Batch(
            decoder.config.rotary.turns(at[:, None].float()),
            Paging(at, at + 1, torch.tensor([0, len(at)]), torch.tensor([[0]])),
        )
        decoder.forward(hidden, batch, [load.ops.new_cache(shape, 1) for shape in decoder.cache_shapes])
        return hidden, decoder.logits(hidden)

    hidden = None
    for stage in range(stages):
        all_reduce = Sum(count)
        with ThreadPoolExecutor(count) as pool:
            ranks = [Rank(index, count, stage, stages, all_reduce) for index in range(count)]
            *_, (hidden, logits) = pool.map(run, ranks, [hidden] * count)

    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    torch.testing.assert_close(logits, oracle(TOKENS[None]).logits[0].detach(), atol=1e-4, rtol=1e-4)
