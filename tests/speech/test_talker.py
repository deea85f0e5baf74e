import pytest

from fixtures.replies import chat_reply
from fixtures.samples import media_part, sound_file, tone, user
from moonlet import LLM, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=5, allowed_token_ids=range(400))


def conversation(system="Be kind.", seconds=4):
    sound = media_part("audio", sound_file(tone(seconds)))
    return [{"role": "system", "content": system}, *user(sound), {"role": "assistant", "content": "Yes?"}, *user("Go")]


@pytest.fixture(scope="module")
def uncached(omni):
    with LLM(omni, enable_prefix_caching=False) as llm:
        yield llm


def test_the_talker_reads_a_turn_once_and_only_shares_it_with_the_same_context(omni, uncached, monkeypatch):
    with LLM(omni) as llm:
        scheduler, utterances = llm._engine.client.core.speech.talker.scheduler, []
        add = scheduler.add
        monkeypatch.setattr(scheduler, "add", lambda utterance: (utterances.append(utterance), add(utterance)))
        llm.chat(conversation()[:2] + user("Something else " * 4), SamplingParams(max_tokens=0), voice="chelsie")
        # The talker never sees the system's turn, but the sound's states depend on it.
        for messages in conversation(), conversation("Be cold."), conversation(seconds=1):
            assert (
                chat_reply(llm, messages, GREEDY, voice="ethan").audio
                == chat_reply(uncached, messages, GREEDY, voice="ethan").audio
            )
        assert [utterance.num_cached_tokens for utterance in utterances] == [0, 48, 0, 0]
        assert scheduler.cache.pool.available == scheduler.cache.pool.count
