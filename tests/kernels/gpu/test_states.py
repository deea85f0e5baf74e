import pytest

from fixtures import hybrids
from fixtures.drafts import draft_planner_of, widest  # noqa: F401
from fixtures.oracle import greedy
from fixtures.replies import generate_reply
from moonlet import LLM
from tests.kernels.gpu.test_backend import assert_same, on_card  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("widest")]

SIZES = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}


def test_drafts_are_replayed_and_states_restored_while_steps_overlap_and_the_host_never_waits(on_card, tmp_path):  # noqa: F811
    folder = hybrids.text(tmp_path, **SIZES)
    prompt = [60, 60, 61] * 6
    params = greedy(5, allowed_token_ids=[60, 61], frequency_penalty=2)
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
    llm, driver = on_card(folder, dtype="float32", speculative_config=drafts)
    driver.waits.clear()
    with llm, LLM(folder, dtype="float32") as cpu:
        wanted = generate_reply(cpu, prompt, params)
        assert_same(generate_reply(llm, prompt, params), wanted)
        again = generate_reply(llm, prompt, params)
        assert_same(again, wanted)
        verified, accepted = draft_planner_of(llm).stats
        assert driver.waits == []
        assert again.usage.cached_tokens == 17
        assert sum(accepted) < sum(verified)


def test_an_mtp_head_drafts_with_the_experts_on_the_cpu_and_a_state_comes_back_from_ram(on_card, tmp_path):  # noqa: F811
    folder = hybrids.with_mtp_head(hybrids.text(tmp_path, experts=True, **SIZES), tmp_path / "with-head")
    prompt = list(range(60, 78))
    drafts = {"method": "mtp", "num_speculative_tokens": 2}
    llm, _ = on_card(folder, dtype="float32", speculative_config=drafts, cpu_moe=True, kv_offloading_size=0.01)
    with llm, LLM(folder, dtype="float32") as cpu:
        wanted = generate_reply(cpu, prompt, greedy(4))
        assert_same(generate_reply(llm, prompt, greedy(4)), wanted)
        llm._engine.reset_prefix_cache()
        again = generate_reply(llm, prompt, greedy(4))
        assert_same(again, wanted)
        assert again.usage.cached_tokens == 17
        assert draft_planner_of(llm).stats.verified[1]
