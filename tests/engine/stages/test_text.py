from fixtures.oracle import greedy
from fixtures.replies import chat_reply
from fixtures.samples import image_part, media_part, picture, user, video_file
from moonlet import LLM
from moonlet.inputs.chat.conversation import Conversation
from moonlet.inputs.chat.events import fold
from moonlet.inputs.chat.messages import read_messages
from moonlet.models.family import Network


def test_the_same_frames_at_another_pace_are_computed_again(omni):
    frames = [picture(64, 64, seed) for seed in range(4)]
    fast, slow = (user(media_part("video", video_file(frames, rate)), "What happens? " * 5) for rate in (4, 2))
    with LLM(omni, speech=False) as llm:
        first, after = chat_reply(llm, fast, greedy(1)), chat_reply(llm, slow, greedy(1))
        llm._engine.reset_prefix_cache()
        alone, again = chat_reply(llm, slow, greedy(1)), chat_reply(llm, slow, greedy(1))
    assert first.prompt_token_ids == after.prompt_token_ids
    assert after.logprobs == alone.logprobs != first.logprobs and again.usage.cached_tokens > after.usage.cached_tokens


def test_tenants_share_no_page_of_either_decoder_and_no_encoder_output(omni, monkeypatch):
    messages = read_messages(user(image_part(picture(64, 64)), "Say it. " * 20) + user("Go"))
    encoded, utterances = [], []
    encode = Network.encode
    monkeypatch.setattr(Network, "encode", lambda network, item: encoded.append(item) or encode(network, item))

    def reused(tenant):
        encoded.clear()
        request = engine.request(Conversation(messages, voice=""), greedy(1), tenant=tenant)
        reply = fold(engine.replies([request]).events())
        return reply.usage.cached_tokens > 0, utterances[-1].num_cached_tokens > 0, not encoded

    with LLM(omni) as llm:
        engine = llm._engine
        talker = engine.client.core.speech.talker.scheduler
        add = talker.add
        monkeypatch.setattr(talker, "add", lambda sequence: utterances.append(sequence) or add(sequence))
        assert [reused(tenant) for tenant in "aab"] == [(False,) * 3, (True,) * 3, (False,) * 3]
