import pytest
import torch

from moonlet.kernels.codec import Codec
from moonlet.kernels.gpu.codec import TritonCodec
from tests.kernels.gpu.common import backend


@pytest.mark.parametrize("bits", [8, 4])
def test_each_step_reads_and_writes_the_plain_codecs_bytes(bits):
    codec, plain, values = backend().codec(bits), Codec(bits), torch.randn(7000)

    def expanded(codec, slices, length):
        codec.expand(slices, (out := torch.zeros(length + 1))[:length])
        assert out[length] == 0
        return out

    def alike(got, wanted):  # a tie may round either way
        assert (got - wanted).norm() < 0.2 / 2 ** (bits - 1) * wanted.norm()

    slices = plain.compress(values, 3)
    alike(expanded(plain, codec.compress(values, 3), 7000), expanded(plain, slices, 7000))
    alike(*(expanded(plain, each.add(slices)[None], 2560) for each in (codec, plain)))
    torch.testing.assert_close(expanded(codec, slices, 7000), expanded(plain, slices, 7000))


def test_kernels_that_fail_their_check_give_way_to_the_plain_codec(monkeypatch, caplog):
    ops = backend()
    ops.start_checking({})
    assert type(ops.codec(4)) is TritonCodec and not caplog.messages
    monkeypatch.setattr(TritonCodec, "add", lambda codec, slices: slices[0])
    assert type(ops.codec(4)) is Codec and "torch replaces it" in caplog.text
