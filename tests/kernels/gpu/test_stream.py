import weakref

import pytest
import torch
import triton

from moonlet.kernels.gpu.task import Task
from moonlet.kernels.matrix import Matrix
from tests.kernels.gpu.common import backend, launched


def test_a_kernel_that_does_not_fit_gets_fewer_stages_from_then_on():
    stream, tried = backend().stream, []

    def run(task):
        tried.append(task.stages)
        if task.stages > task.constants:
            raise triton.OutOfResources(2, 1, "shared memory")

    stream.run = run
    for _ in range(2):
        stream.launch(Task("kernel", 1, (), 2, stages=4))
    assert tried == [4, 3, 2, 2]
    with pytest.raises(triton.OutOfResources):
        stream.launch(Task("kernel", 1, (), 0, stages=2))


def test_a_captured_step_lets_go_of_the_activations_of_its_earlier_layers():
    ops = backend()
    ops.stream.run = lambda task: None
    gain = torch.ones(32)
    x = torch.ones(100, 1, 32)
    ends = torch.ones(100, dtype=torch.int32)
    storages = []
    with ops.stream.fusing():
        for _ in range(5):
            x = ops.norm(ops.attention(x, x, x, ends - 1, ends, 1.0), gain, None, 1e-5)
            storages.append(weakref.ref(x.untyped_storage()))
        assert [storage() for storage in storages[:-1]] == [None] * 4


def test_counters_are_apart_until_they_wrap_around():
    stream = backend().stream
    offsets = [stream.counters(count).storage_offset() for count in (1, 5, 2**18 - 12, 3)]
    assert offsets == [0, 4, 12, 0]


def test_kernels_give_the_same_when_their_memory_travels_as_it_does_for_a_real_card():
    ops = backend()
    ops.stream._copies = True
    memory = torch.randn(3, 100)
    wanted = memory.clone()
    wanted[1:, 7:47] = torch.nn.functional.rms_norm(memory[1:, 7:47], [40], eps=1e-5)
    ops.norm(memory[1:, 7:47], torch.ones(40), None, 1e-5, out=memory[1:, 7:47])
    torch.testing.assert_close(memory, wanted)


@pytest.mark.parametrize("fault", [None, "fails", "writes nothing"])
def test_joined_kernels_that_fail_their_check_are_launched_one_by_one(fault, caplog):
    ops = backend()
    ops.stream.checked = True
    run = ops.stream.run

    def faulty(task):
        if fault is None or task.kernel.__name__ != "_fused":
            run(task)
        elif fault == "fails":
            raise RuntimeError("no code")

    ops.stream.run = faulty
    x = torch.ones(1, 32)
    weight = ops.pack([Matrix.of(torch.eye(32))], 1)
    totals = torch.zeros(1, 32), torch.zeros(1, 32)
    replay = ops.capture(lambda: [ops.linear(x, weight, out=total, accumulate=True) for total in totals])
    tasks = launched(ops)
    replay()
    assert torch.cat(totals).unique().tolist() == [2]
    assert [task.kernel.__name__ for task in tasks] == (["_linear"] * 2 if fault else ["_fused"])
    assert len(caplog.messages) == bool(fault)
