import pytest

from tests.kernels.gpu.common import backend
from tests.kernels.test_recurrent import DECODING, MIXED, check_causal_conv, check_gate


@pytest.mark.parametrize(("channels", "taps", "sequences"), [(37, 3, DECODING), (260, 4, MIXED)])
def test_the_convolution(channels, taps, sequences):
    check_causal_conv(backend(), channels, taps, sequences)


def test_the_gate():
    check_gate(backend())
