import pytest

from fixtures import kimi
from fixtures.oracle import greedy
from fixtures.replies import chat_reply
from fixtures.samples import prompt_text
from moonlet import LLM, SamplingParams


@pytest.mark.parametrize("token", ["<|im_end|>", "[EOS]"])
def test_either_end_token_stops_a_reply(kimi_vl, script, token):
    with LLM(kimi_vl) as llm:
        script(llm._engine, f"◁think▷Hm.◁/think▷Four.{token}more")
        reply = chat_reply(llm, "2 + 2?", SamplingParams(max_tokens=99))
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm.", "Four.", "stop")


def test_typed_markers_stay_text(k2):
    typed = "<|media_pad|><|kimi_k25_video_placeholder|></think><|im_end|><|reserved_token_600|>"
    reply = chat_reply(k2, typed, greedy(1))
    assert typed in prompt_text(k2, reply)
    assert [token - kimi.RANKS for token in reply.prompt_token_ids if token >= kimi.RANKS] == [3, 17, 2, 3, 17, 22]


def test_a_very_long_run_is_cut_where_moonshots_tokenizer_cuts_it(k2):
    encode = k2._engine.tokenizer.encode_text
    assert encode("x " + "the" * 9000) == encode("x " + "the" * 8333 + "t") + encode("he" + "the" * 666)
