import json

import pytest
import torch
import transformers

from fixtures import families
from fixtures.oracle import assert_matches, greedy
from fixtures.replies import generate_reply
from moonlet import LLM, LoadError
from moonlet.weights.overrides import with_overrides

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0}


@pytest.fixture(scope="module")
def qwen2(tmp_path_factory):
    return families.qwen2(tmp_path_factory.mktemp("qwen2"))


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_a_model_cards_yarn_lengthens_the_context(qwen2, key):
    with LLM(qwen2, dtype="float32", hf_overrides={key: YARN}) as llm:
        assert llm._engine.memory.context_length == 8192
        reply = generate_reply(llm, list(range(30, 90)), greedy())
    rope = json.loads((qwen2 / "config.json").read_text())["rope_parameters"] | YARN
    oracle = transformers.AutoModelForCausalLM.from_pretrained(qwen2, dtype=torch.float32, rope_parameters=rope)
    assert_matches(reply, oracle, 2e-4)


def test_a_wrong_value_is_refused_by_its_key(qwen2):
    with pytest.raises(LoadError, match=r'hidden_size in config.json .* with --hf-overrides cannot be "wide"'):
        LLM(qwen2, hf_overrides={"hidden_size": "wide"})


@pytest.mark.parametrize(
    ("config", "overrides", "result"),
    [
        ({"a": 1, "b": {"c": 2, "d": 3}}, {"b": {"c": 4}, "e": [5]}, {"a": 1, "b": {"c": 4, "d": 3}, "e": [5]}),
        ({"rope_scaling": LLAMA3}, {"rope_parameters": YARN}, {"rope_scaling": {}, "rope_parameters": YARN}),
        (
            {"rope_parameters": LLAMA3 | {"rope_theta": 5}},
            {"rope_scaling": None},
            {"rope_parameters": {"rope_theta": 5}},
        ),
        (
            {"rope_parameters": {"rope_theta": 5}},
            {"rope_theta": 7},
            {"rope_parameters": {"rope_theta": 7}, "rope_theta": 7},
        ),
        ({"vocab_size": 1}, {"text_config": {"vocab_size": 2}}, {"vocab_size": 2}),
        (
            {"text_config": {"rope_scaling": {"mrope_section": [1, 2, 3]}}},
            {"rope_scaling": YARN},
            {"text_config": {"rope_scaling": {"mrope_section": [1, 2, 3], **YARN}}, "rope_scaling": YARN},
        ),
    ],
)
def test_merging(config, overrides, result):
    before = json.dumps([config, overrides])
    assert with_overrides(config, overrides) == result
    assert json.dumps([config, overrides]) == before
