import pytest

from fixtures import kimi
from fixtures.kimi import tower_inputs
from fixtures.oracle import assert_matches, greedy
from fixtures.replies import chat_reply
from fixtures.samples import image_part, media_part, picture, prompt_text, user, video_file
from moonlet import LLM, RequestError, SamplingParams

TOLERANCE = 1e-4  # the other GELU in the tower or the projector is off by more


TOOLS = [
    {
        "type": "function",
        "function": {"name": "read-file", "parameters": {"type": "object", "properties": {"path": {"type": "string"}}}},
    }
]


def test_video_is_cut_into_timestamped_chunks_and_mixes_with_images(k2, kimi_k2):
    frames, photo = [picture(60, 40, n) for n in range(18)], picture(30, 30, 99)
    reply = chat_reply(k2, user(media_part("video", video_file(frames, 4)), "then", image_part(photo)), greedy())
    taken = [frames[n] for n in (0, 2, 4, 6, 8, 11, 13, 15, 17)]  # 9 evenly spaced, and 8.5 rounds to the even 8
    chunks = [(taken[n : n + 4], (60, 40)) for n in (0, 4, 8)]
    assert_matches(reply, kimi.oracle(kimi_k2), TOLERANCE, **tower_inputs(*chunks, ([photo], photo.size)))
    chunk = "<|media_begin|>video<|media_content|>" + "<|media_pad|>" * 6 + "<|media_end|>"
    assert f"00:00:00.000{chunk}00:00:02.000{chunk}00:00:04.250{chunk}then" in prompt_text(k2, reply)


@pytest.mark.parametrize(("name", "items"), [("kimi_k2", 4), ("kimi_vl", 7)])
def test_a_long_video_keeps_to_its_budget(name, items, request):
    video = media_part("video", video_file([picture(56, 56)] * 200, 1))
    with LLM(request.getfixturevalue(name), max_video_tokens=100) as llm:
        plain, reply = chat_reply(llm, "", greedy(1)), chat_reply(llm, user(video), greedy(1))
        assert prompt_text(llm, reply).count("<|media_end|>") >= items
    assert reply.usage.prompt_tokens - plain.usage.prompt_tokens <= 100


def test_switching_thinking_off_closes_kimi_vls_block_at_once(kimi_vl, script):
    with LLM(kimi_vl) as llm:
        script(llm._engine, "◁think▷Four.<|im_end|>")
        reply = chat_reply(
            llm, "2 + 2?", SamplingParams(max_tokens=99), chat_template_kwargs={"enable_thinking": False}
        )
        assert (reply.reasoning, reply.text) == ("", "Four.")
        with pytest.raises(RequestError, match="no place for tools"):
            llm.chat("Hi", tools=TOOLS)
