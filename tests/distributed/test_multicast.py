"""How ranks agree on the fused all-reduce. torch's symmetric memory is stood in for, with a thread for each rank."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _symmetric_memory

from moonlet.distributed.multicast import Multicast


def agreed(monkeypatch, offered=(True, True), joined=(1, 1), error=0.0):
    own, barrier, given, store = threading.local(), threading.Barrier(2, timeout=30), [None, None], dist.HashStore()

    def exchange(value):
        given[own.rank] = value
        barrier.wait()
        values = [*given]
        barrier.wait()
        return values

    def rendezvous(tensor, name):
        assert dist.distributed_c10d._resolve_process_group(name).rank() == own.rank
        return SimpleNamespace(multicast_ptr=joined[own.rank])

    def run(rank):
        own.rank = rank
        return Multicast.agreed(lambda vote: all(exchange(vote)), store, rank, 2, torch.float32, torch.device("cpu"))

    monkeypatch.setattr(Multicast, "offered", staticmethod(lambda dtype, device: offered[own.rank]))
    monkeypatch.setattr(Multicast, "sum", lambda self, x: x.copy_(sum(exchange(x.clone())) + error * own.rank))
    monkeypatch.setattr(_symmetric_memory, "empty", torch.empty)
    monkeypatch.setattr(_symmetric_memory, "rendezvous", rendezvous)
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, range(2)))


def test_only_what_fits_its_buffer_is_summed_there(monkeypatch):
    multicast, _ = agreed(monkeypatch)
    assert multicast.holds(multicast.room((256, 7168))[:3]) and not multicast.holds(torch.empty(3))
    assert multicast.room((8192, 7168)) is None and multicast.room((1, 7)) is None


@pytest.mark.parametrize(
    ("fault", "said"),
    [({"offered": (True, False)}, None), ({"joined": (1, 0)}, "joined"), ({"error": 1.0}, "wrong sum")],
)
def test_if_one_rank_cannot_none_does(monkeypatch, caplog, fault, said):
    assert agreed(monkeypatch, **fault) == [None, None]
    assert said in caplog.text if said else not caplog.messages


def test_torch_has_the_kernel_and_the_question_that_are_asked_for():
    assert [argument.name for argument in torch.ops.symm_mem.multimem_all_reduce_.default._schema.arguments] == [
        "input",
        "reduce_op",
        "group_name",
    ]
    assert hasattr(torch._C._distributed_c10d._SymmetricMemory, "has_multicast_support")
    assert hasattr(torch._C._distributed_c10d._SymmetricMemory, "multicast_ptr")
