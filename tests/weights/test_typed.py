import contextlib
import json
import shutil

import pytest
from PIL import Image

from moonlet import LLM, LoadError
from moonlet.weights.typed import typed
from tests.support.oracle import greedy
from tests.support.replies import chat_reply


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"hidden_size": "128"}, {"hidden_size": 128}),
        ({"hidden_size": 128.0}, {"hidden_size": 128}),
        ({"text_config": {"rms_norm_eps": "1e-05"}}, {"text_config": {"rms_norm_eps": 1e-5}}),
        ({"tie_word_embeddings": "False"}, {"tie_word_embeddings": False}),
        ({"eos_token_id": ["2", 7]}, {"eos_token_id": [2, 7]}),
        ({"architectures": "LlamaForCausalLM"}, {"architectures": ["LlamaForCausalLM"]}),
        ({"head_dim": None, "q_lora_rank": None}, {"q_lora_rank": None}),
        ({"version": "4", "speaker_id": {"depth": "0"}}, {"version": "4", "speaker_id": {"depth": 0}}),
    ],
)
def test_what_is_plain_is_taken_for_what_it_says(given, meant):
    assert json.dumps(typed(given, "config.json")) == json.dumps(meant)


@pytest.mark.parametrize("value", ["many", 1.5, 0, -1, True, [128], {}, float("nan"), 1e400, "1,024"])
def test_the_rest_is_refused_with_its_key(value):
    with pytest.raises(LoadError, match=r"^text_config\.hidden_size in config\.json must be a whole number above 0"):
        typed({"text_config": {"hidden_size": value}}, "config.json")


def spoiled(contents):
    """With nonsense for each number, list and truth value whose key has no type."""

    def value_of(key, value):
        with contextlib.suppress(LoadError):
            if not isinstance(value, str | dict | None) and typed({key: [[]]}, ""):
                return [[]]
        return spoiled(value) if isinstance(value, dict) and key != "speaker_id" else value

    return {key: value_of(key, value) for key, value in contents.items()}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["granite", "smolvlm", "kimi_k2", "omni"])
def test_every_key_that_is_read_has_a_type(family, request, tmp_path):
    def answer():
        with LLM(folder) as llm:
            picture = [{"type": "image", "image": Image.new("RGB", (60, 40), "red")}] * (family != "granite")
            return chat_reply(
                llm, [{"role": "user", "content": [*picture, {"type": "text", "text": "Hi"}]}], greedy(2)
            ).logprobs

    folder = shutil.copytree(request.getfixturevalue(family), tmp_path / "model")
    before = answer()
    for path in folder.glob("*config.json"):
        path.write_text(json.dumps(spoiled(json.loads(path.read_text()))))
    assert answer() == before
