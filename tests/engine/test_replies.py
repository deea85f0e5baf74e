import asyncio
from dataclasses import replace

from fixtures.replies import generate_reply
from moonlet import SamplingParams
from moonlet.inputs.chat.events import fold
from moonlet.inputs.prompt import Prompt

PROMPTS = [[*range(30, 70)], [*range(100, 120)]]


def test_replies_to_one_prompt_share_its_pages_and_its_scores_and_count_their_seeds_up(llm):
    engine, params = llm._engine, SamplingParams(seed=5, max_tokens=6, ignore_eos=True, prompt_logprobs=1)
    replies = engine.replies([replace(engine.request(Prompt(tokens), params), n=3) for tokens in PROMPTS])

    async def gather():
        events = [[] for _ in range(len(replies))]
        async for steps in replies.steps():
            for index, step in steps:
                events[index] += step
        return [*map(fold, events)]

    got = asyncio.run(gather())
    alone = [generate_reply(llm, tokens, replace(params, seed=5 + n)) for tokens in PROMPTS for n in range(3)]
    assert [(r.token_ids, r.prompt_logprobs) for r in got] == [(r.token_ids, r.prompt_logprobs) for r in alone]
    assert [reply.usage.cached_tokens for reply in got] == [0, 32, 32, 0, 16, 16]
