import pytest
import torch
import transformers

from fixtures import eagle
from fixtures.drafts import draft_planner_of, widest  # noqa: F401
from fixtures.oracle import greedy
from fixtures.replies import generate_reply
from moonlet import LLM
from tests.kernels.gpu.test_backend import assert_same, on_card  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("widest")]


def test_drafts_are_made_and_verified_in_graphs_while_steps_overlap_and_the_host_never_waits(llama, on_card, tmp_path):  # noqa: F811
    prompt, params = [60, 61] * 7, greedy(9, allowed_token_ids=[60, 61], frequency_penalty=2)
    model = transformers.LlamaForCausalLM.from_pretrained(llama, dtype=torch.float32)
    config = eagle.Draft(model, vocabulary=[60]).save(tmp_path, eagle_aux_hidden_state_layer_ids=[0, 1, 2])
    llm, driver = on_card(llama, dtype="float32", speculative_config=config | {"num_speculative_tokens": 2})
    driver.waits.clear()
    with llm, LLM(llama, dtype="float32") as cpu:
        assert_same(generate_reply(llm, prompt, params), generate_reply(cpu, prompt, params))
        verified, accepted = draft_planner_of(llm).stats
        assert verified[1] and sum(accepted) < sum(verified) and driver.replays >= 2
        assert llm._engine.client.core.text.executor.overlaps and driver.waits == []
