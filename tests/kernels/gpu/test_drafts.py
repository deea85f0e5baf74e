import pytest
import torch
import transformers

from moonlet import LLM
from tests.kernels.gpu.test_backend import assert_same, on_card  # noqa: F401
from tests.support import eagle
from tests.support.drafts import draft_planner_of, widest  # noqa: F401
from tests.support.oracle import greedy
from tests.support.replies import generate_reply

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("widest")]


def test_drafts_are_made_and_verified_in_graphs(llama, on_card, tmp_path):  # noqa: F811
    prompt, params = [60, 61] * 7, greedy(5, allowed_token_ids=[60])
    model = transformers.LlamaForCausalLM.from_pretrained(llama, dtype=torch.float32)
    config = eagle.Draft(model, vocabulary=[60]).save(tmp_path, eagle_aux_hidden_state_layer_ids=[0, 1, 2])
    llm, driver = on_card(llama, dtype="float32", speculative_config=config | {"num_speculative_tokens": 2})
    with llm, LLM(llama, dtype="float32") as cpu:
        assert_same(generate_reply(llm, prompt, params), generate_reply(cpu, prompt, params))
        assert draft_planner_of(llm).stats.verified[1] and driver.replays >= 2
