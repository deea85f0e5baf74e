import pytest

from fixtures import kimi_hybrids
from fixtures.card import Pretend
from fixtures.drafts import NO_DRAFTS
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


def card_with_only_k3s_kernels(precision):
    """The interpreter is slow, and other tests have the kernels that all models share."""
    ops = Pretend(precision)
    mixers = "cos_sin", "rope", "store", "paged_attention", "causal_conv", "delta_rule"
    for op in "embed", "linear", "route", "norm", "sample", *mixers:
        ops.fall_back(op)
    return ops


def test_k3_replays_its_graphs_with_the_experts_on_the_cpu(on_card, tmp_path):  # noqa: F811
    folder = kimi_hybrids.k3(tmp_path, num_hidden_layers=2, attn_res_block_size=1)
    settings = {"dtype": "float32", "cpu_moe": True, "threads": 1, "max_num_batched_tokens": 4}
    llm, driver = on_card(
        folder, card_with_only_k3s_kernels, language_model_only=True, speculative_config=NO_DRAFTS, **settings
    )
    with llm:
        assert_matches(generate_reply(llm, [60, 61, 62], greedy(2)), K3Oracle(folder))
    assert driver.replays >= 2
