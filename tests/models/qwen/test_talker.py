from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from fixtures import qwen
from fixtures.oracle import greedy
from fixtures.qwen import images, sound
from fixtures.replies import chat_reply
from fixtures.samples import image_part, media_part, picture, sound_file, tone, user
from moonlet import LLM, Audio, Finish, RequestError, SamplingParams, Token


def wave(audio):
    return np.frombuffer(audio.pcm, "<i2") / 32767


@pytest.mark.parametrize("media", [False, True])
def test_speech_equals_the_one_piece_decode_also_after_a_prefix_hit(model, oracle, media):
    image, samples = picture(70, 70, 5), tone(1.2)
    parts = [image_part(image), media_part("audio", sound_file(samples))] if media else []
    messages = [
        {"role": "system", "content": "Be kind."},
        *user("Hi"),
        {"role": "assistant", "content": "Yes?"},
        *user(*parts, "Say it"),
    ]
    unspoken = chat_reply(model, messages, greedy(9))
    events = list(model.stream(messages, greedy(8), voice="Chelsie"))
    assert events[0].cached_tokens > 0

    # The oracle never passes its last token on, so it writes one more.
    ids = torch.tensor([unspoken.prompt_token_ids])
    text, [wanted] = oracle.generate(
        ids,
        speaker="chelsie",
        attention_mask=torch.ones_like(ids),
        thinker_max_new_tokens=9,
        thinker_eos_token_id=None,
        talker_max_new_tokens=qwen.FRAMES + 1,
        talker_do_sample=False,
        **(images(image) | sound(samples) if media else {}),
    )
    assert text[0, ids.shape[1] :].tolist() == unspoken.token_ids
    pieces = [wave(event) for event in events if isinstance(event, Audio)]
    assert len(pieces) > 2 and len(pieces[0]) <= 4 * 240 and isinstance(events[-1], Finish)
    assert 0.01 < wanted.abs().max() < 1
    np.testing.assert_allclose(np.concatenate(pieces), wanted.flatten().numpy(), atol=2e-4)


def test_speech_starts_before_the_text_ends(model):
    kinds = [type(event) for event in model.stream("Hello", greedy(40, allowed_token_ids=range(400)), voice="ethan")]
    assert Token in kinds[kinds.index(Audio) :]


@pytest.mark.slow
def test_batching_and_preemption_do_not_change_speech(omni):
    def speak(llm, n):
        params = SamplingParams(max_tokens=5 + 3 * n, seed=n, allowed_token_ids=range(400))
        return wave(chat_reply(llm, "word " * (3 * n + 1), params, voice="ethan").audio)

    with LLM(omni) as llm, ThreadPoolExecutor(6) as pool:
        alone = [speak(llm, n) for n in range(6)]
        talker = llm._engine.client.core.speech.talker.scheduler
        talker.cache.pool.claim(talker.cache.pool.count - 9)
        together = list(pool.map(lambda n: speak(llm, n), range(6)))
        assert talker.preemptions > 0 and talker.cache.pool.available == 9
    for got, wanted in zip(together, alone, strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_only_the_answer_is_spoken(model, script):
    script(model._engine, "one two <|im_end|>")
    wanted = chat_reply(model, "Hi", SamplingParams(temperature=0), voice="ethan")
    script(model._engine, "<think>Hm.</think>one two STOP three")
    reply = chat_reply(model, "Hi", SamplingParams(temperature=0, stop="STOP"), voice="ethan")
    assert reply.text == wanted.text and reply.audio == wanted.audio
    script(model._engine, "<|im_end|>")
    assert chat_reply(model, "Hi", voice="ethan").audio is None


def test_speech_that_cannot_be_given_is_refused(omni, model, llm):
    with pytest.raises(RequestError, match="this model has ethan, chelsie"):
        model.chat("Hi", voice="alloy")
    with pytest.raises(RequestError, match="cannot speak"):
        llm.chat("Hi", voice="ethan")
    with LLM(omni, speech=False) as silent, pytest.raises(RequestError, match="--no-speech"):
        assert silent._engine.memory.weight_bytes < model._engine.memory.weight_bytes
        silent.chat("Hi", voice="ethan")
