import pytest

from moonlet.kernels.interface import Routing
from tests.kernels.cpu import test_matmul as cpu_tests


@pytest.mark.parametrize(
    "routing", [Routing(1), Routing(8, normalize=False, scale=0.22), Routing(4, sigmoid=True, groups=5, top_groups=2)]
)
def test_route(gpu, routing):
    cpu_tests.test_route(gpu, routing)


def test_route_gives_valid_experts_for_nan(gpu):
    cpu_tests.test_route_gives_valid_experts_for_nan(gpu)
