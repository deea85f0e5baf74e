import pytest
import triton

from moonlet.kernels.gpu.task import Task
from tests.kernels.gpu.common import backend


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


def test_counters_are_apart_until_they_wrap_around():
    stream = backend().stream
    offsets = [stream.counters(count).storage_offset() for count in (1, 5, 2**18 - 12, 3)]
    assert offsets == [0, 4, 12, 0]
