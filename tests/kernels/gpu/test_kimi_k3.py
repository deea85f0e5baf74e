import pytest

from fixtures import kimi_hybrids
from fixtures.k3_oracle import K3Oracle
from fixtures.oracle import assert_matches, greedy
from fixtures.replies import generate_reply
from moonlet.kernels.gpu.experts import UNSORTED_CHOICES
from tests.kernels.gpu.common import HALF, backend
from tests.kernels.gpu.test_backend import on_card  # noqa: F401
from tests.kernels.test_kimi_k3 import check_blend_norm, check_situ, check_situ_experts


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")  # A sigmoid then gives 0, as it should.
@pytest.mark.parametrize("on_floor", [False, True])
def test_the_ops(on_floor):
    ops = backend(HALF).floor if on_floor else backend(HALF)
    check_situ(ops, 3e-3)
    check_blend_norm(ops, 3e-3)
    for tokens in 1, UNSORTED_CHOICES // 2 + 1:
        check_situ_experts(ops, tokens, 3e-3)


def test_k3_replays_its_graphs_with_the_experts_on_the_cpu(on_card, tmp_path):  # noqa: F811
    folder = kimi_hybrids.k3(tmp_path, num_hidden_layers=2, attn_res_block_size=1)
    llm, _ = on_card(folder, dtype="float32", cpu_moe=True, threads=1, language_model_only=True)
    with llm:
        assert_matches(generate_reply(llm, [60, 61, 62], greedy(2)), K3Oracle(folder))
