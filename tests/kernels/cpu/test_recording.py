import pytest
import torch

from moonlet.kernels.matrix import Matrix


def test_replay_reads_the_buffers_anew_and_equals_eager(native):
    ops = native(exact=False)
    weights = [ops.pack([Matrix.of(torch.randn(64, 64))], 1) for _ in range(4)]
    x, replayed, eager = torch.randn(3, 3, 64)
    gain = torch.randn(64)

    def step(out):
        kept = ops.norm(x, gain, None, 1e-5)  # must outlive the tensors that are made after it
        y = kept
        for weight in weights[:3]:
            y = ops.linear(y, weight)
        ops.linear(y, weights[3], out=out)
        ops.linear(kept[:, :64], weights[0], out=out, accumulate=True)

    replay = ops.capture(lambda: step(replayed))
    for _ in range(2):
        x.normal_()
        replay()
        step(eager)
        assert torch.equal(replayed, eager)


@pytest.mark.parametrize(
    "work", [lambda x: x + 1, lambda x: x.zero_(), lambda x: x[[0, 1]], lambda x: x[:, :2].flatten()]
)
def test_torch_work_is_refused_while_recording(native, work):
    x = torch.ones(3, 4)
    with pytest.raises(RuntimeError, match="cannot be part of a recorded step"):
        native().capture(lambda: work(x))


def test_a_declared_host_call_runs_in_its_place_at_every_replay(native):
    ops, x, gain = native(), torch.ones(1, 4), torch.full((4,), 3.0)
    replay = ops.capture(lambda: (ops.norm(x, gain, None, 0, x), ops.host(x.neg_), ops.norm(x, gain, None, 0, x)))
    assert [replay() and x[0, 0].item() for _ in range(2)] == [-3, 3]
