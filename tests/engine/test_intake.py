import pytest

from fixtures import qwen
from fixtures.replies import generate_reply
from moonlet import LLM, RequestError, SamplingParams

PROMPT = list(range(30, 130))


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with LLM(qwen.text(tmp_path_factory.mktemp("qwen3")), max_model_len=64) as llm:
        yield llm


@pytest.mark.parametrize(
    ("keep", "side", "kept"),
    [(4, None, PROMPT[-4:]), (4, "left", PROMPT[-4:]), (4, "right", PROMPT[:4]), (-1, "right", PROMPT[:61])],
)
def test_truncation_cuts_the_side_that_is_named_and_leaves_room_for_the_reply(llm, keep, side, kept):
    params = SamplingParams(max_tokens=3, truncate_prompt_tokens=keep, truncation_side=side)
    assert generate_reply(llm, PROMPT, params).prompt_token_ids == kept


@pytest.mark.parametrize(
    "fields",
    [
        {"truncate_prompt_tokens": 0},
        {"truncation_side": "middle"},
        {"thinking_token_budget": 5},
        {"structured_outputs": {"regex": "a", "backend": "outlines"}},
        {"structured_outputs": {"regex": "a", "choice": ["a"]}},
        {"bad_words": "word"},
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(llm, fields):
    with pytest.raises(RequestError, match=f"^{next(iter(fields))}: "):
        generate_reply(llm, PROMPT[:4], SamplingParams(max_tokens=1, **fields))
