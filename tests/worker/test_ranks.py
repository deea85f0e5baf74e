"""Split models against whole ones, which other tests hold to `transformers`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fixtures.oracle import greedy
from fixtures.processes import model_processes
from fixtures.replies import chat_reply
from fixtures.samples import image_part, media_part, picture, sound_file, tone, user
from moonlet import LLM, SamplingParams

pytestmark = pytest.mark.slow

EXPERTS = {"enable_expert_parallel": True}


def replies(llm, with_images):
    pictures = [image_part(picture(*size)) for size in [(56, 56), (112, 28), (64, 96)]] if with_images else []
    asks = [
        (user(*pictures, "What are these?"), greedy(8)),
        ("Tell me a long story. " * 3, greedy(8, prompt_logprobs=0)),
        ("Hello", SamplingParams(max_tokens=20, seed=1, logprobs=0, structured_outputs={"regex": "[a-z]{30}"})),
        ("Hi", greedy(30)),
    ]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda ask: chat_reply(llm, *ask), asks))
    return [*together, chat_reply(llm, asks[1][0], greedy(2))]


def assert_same(got, wanted):
    assert got.token_ids == wanted.token_ids
    values = [[x.value for x in (*reply.prompt_logprobs, *reply.logprobs)] for reply in (got, wanted)]
    assert values[0] == pytest.approx(values[1], abs=1e-3)


@pytest.mark.parametrize(
    ("name", "tensor", "stages", "more"),
    [
        ("llama", 4, 1, {}),  # biases, and fewer key heads than ranks
        ("granite", 2, 2, EXPERTS),
        ("smolvlm", 2, 1, {"enforce_eager": True}),
        ("kimi_k2", 3, 1, {}),  # two int4 groups for three ranks, and a vocabulary that does not divide
        ("kimi_vl", 1, 3, {}),
    ],
)
def test_a_split_model_answers_as_a_whole_one(name, tensor, stages, more, request):
    model, settings = request.getfixturevalue(name), {"dtype": "float32", "max_num_batched_tokens": 24}
    with_images = name not in ("llama", "granite")
    before = model_processes()
    with LLM(model, **settings) as whole:
        wanted = replies(whole, with_images)
    with LLM(model, tensor_parallel_size=tensor, pipeline_parallel_size=stages, **settings, **more) as split:
        got = replies(split, with_images)
        assert len(model_processes() - before) == tensor * stages - 1
    for pair in zip(got, wanted, strict=True):
        assert_same(*pair)
    assert got[-1].usage.cached_tokens == wanted[-1].usage.cached_tokens > 0
    assert model_processes() <= before


def test_speech_deepstack_and_auxiliary_states_cross_ranks_and_stages(omni):
    messages = user(image_part(picture(64, 64)), media_part("audio", sound_file(tone(0.5))), "Say it.")
    with LLM(omni, dtype="float32") as whole:
        wanted = chat_reply(whole, messages, greedy(4), voice="")
    with LLM(omni, dtype="float32", tensor_parallel_size=2, pipeline_parallel_size=3) as split:
        first, cached = (chat_reply(split, messages, greedy(4), voice="") for _ in range(2))
    assert cached.usage.cached_tokens > 0
    for got in first, cached:
        assert_same(got, wanted)
        waves = [np.frombuffer(reply.audio.pcm, np.int16).astype(int) for reply in (got, wanted)]
        assert np.abs(waves[0] - waves[1]).max() <= 2


def test_tokens_that_are_still_on_the_device_reach_every_rank(llama):
    with LLM(llama, dtype="float32") as whole:
        wanted = replies(whole, False)
    with LLM(llama, dtype="float32", tensor_parallel_size=2, pipeline_parallel_size=2) as split:
        split._engine.client.core.text.executor.overlaps = True  # as on a GPU
        for pair in zip(replies(split, False), wanted, strict=True):
            assert_same(*pair)
