from moonlet import LLM
from tests.support.oracle import greedy
from tests.support.replies import chat_reply
from tests.support.samples import media_part, picture, user, video_file


def test_the_same_frames_at_another_pace_are_computed_again(omni):
    frames = [picture(64, 64, seed) for seed in range(4)]
    fast, slow = (user(media_part("video", video_file(frames, rate)), "What happens? " * 5) for rate in (4, 2))
    with LLM(omni, speech=False) as llm:
        first, after = chat_reply(llm, fast, greedy(1)), chat_reply(llm, slow, greedy(1))
        llm._engine.reset_prefix_cache()
        alone, again = chat_reply(llm, slow, greedy(1)), chat_reply(llm, slow, greedy(1))
    assert first.prompt_token_ids == after.prompt_token_ids
    assert after.logprobs == alone.logprobs != first.logprobs and again.usage.cached_tokens > after.usage.cached_tokens
