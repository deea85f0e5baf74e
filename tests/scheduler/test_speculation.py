"""Replies with drafts against replies without."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import transformers

from fixtures.drafts import NO_DRAFTS, draft_planner_of, widest  # noqa: F401
from fixtures.miniatures import edited
from fixtures.oracle import greedy
from fixtures.replies import chat_reply, generate_reply
from fixtures.samples import image_part, picture, user
from moonlet import LLM, SamplingParams
from moonlet.worker.batch_sampler import BatchSampler

pytestmark = pytest.mark.usefixtures("widest")

TOOL = {"type": "function", "function": {"name": "look_up", "parameters": {"properties": {"ok": {"type": "boolean"}}}}}


class Peeking:
    """It knows the replies, and gets one token in five wrong."""

    def __init__(self, replies):
        self.texts = [reply.prompt_token_ids + reply.token_ids for reply in replies]

    def probabilities(self, sequence):
        return [1] * 6

    def propose(self, sequence, count):
        known = list(sequence.tokens)
        text = next((text for text in self.texts if text[: len(known)] == known), [])
        rest = text[sequence.num_tokens :] + [50] * count
        return [token if random.random() < 0.8 else 51 for token in rest[:count]]

    def observe(self, outcomes):
        pass

    def forget(self, sequence_id):
        pass


def assert_drafts_change_nothing(model, questions, min_accepted=1, **settings):
    def ask(llm):
        with ThreadPoolExecutor(len(questions)) as pool:
            replies = list(pool.map(lambda each: chat_reply(llm, each[0], each[1], **each[2]), questions))
        calls = [[replace(call, id="") for call in reply.tool_calls] for reply in replies]
        return [
            replace(r, usage=replace(r.usage, cached_tokens=0), tool_calls=c)
            for r, c in zip(replies, calls, strict=True)
        ]

    with LLM(model, **settings) as llm:
        stage = llm._engine.client.core.text
        planner = stage.scheduler.draft_planner
        stage.scheduler.draft_planner = None
        wanted = ask(llm)
        planner.proposer = Peeking(wanted)
        stage.scheduler.draft_planner = planner
        for overlaps in False, True:  # A GPU overlaps its steps.
            stage.executor.overlaps = overlaps
            before = planner.stats
            assert ask(llm) == wanted
            accepted = sum(planner.stats.accepted) - sum(before.accepted)
            assert min_accepted <= accepted < sum(planner.stats.verified) - sum(before.verified)
        return wanted, stage.scheduler


def sampled(seed, **params):
    return SamplingParams(**{"seed": seed, "max_tokens": 40, "logprobs": 2} | params)


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_sampling_penalties_and_stops_under_preemption_and_with_prefix_hits(granite, quantization):
    all_params = [
        greedy(60, prompt_logprobs=1),
        sampled(1, top_p=0.9, ignore_eos=True),
        sampled(2, frequency_penalty=1, repetition_penalty=1.3, min_tokens=30),
        sampled(3, stop=["e"], stop_token_ids=range(300, 330)),
        sampled(4, allowed_token_ids=range(60, 63), bad_words=["GG", "HI"]),
    ]
    questions = [(f"Tell me the name of {n // 2} things.", params, {}) for n, params in enumerate(all_params * 2)]
    crowded = {"max_num_batched_tokens": 40, "max_model_len": 160, "kv_cache_memory_bytes": 384 * 280}
    _, scheduler = assert_drafts_change_nothing(granite, questions, quantization=quantization, **crowded)
    assert scheduler.preemptions and scheduler.cache.pool.available == scheduler.cache.pool.count


@pytest.mark.parametrize("paused", [False, True])
def test_grammars_and_reasoning_budgets(kimi_k2, paused, monkeypatch):
    if paused:
        monkeypatch.setattr("moonlet.engine.outputs._GUIDE_MAX_OVERRUN", -1)
    questions = [
        ("Go", sampled(0, thinking_token_budget=9, structured_outputs={"regex": "[ab]{9} is the name"}), {}),
        ("Go", sampled(1, thinking_token_budget=4, max_tokens=80), {"tools": [TOOL], "tool_choice": TOOL}),
    ]
    # A sequence that pauses after each token for its grammar may lose all the other rows of its drafts.
    (answer, call), _ = assert_drafts_change_nothing(kimi_k2, questions, min_accepted=0 if paused else 1)
    assert answer.text.endswith(" is the name") and call.tool_calls


def test_pictures_and_speech(omni, tmp_path):
    model = edited(omni, tmp_path, "generation_config.json", talker_max_new_tokens=12)
    [reply], _ = assert_drafts_change_nothing(model, [(user(image_part(picture(64, 64))), greedy(20), {"voice": ""})])
    assert reply.audio


@pytest.mark.slow
def test_ranks(granite):
    layout = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "enable_expert_parallel": True}
    assert_drafts_change_nothing(granite, [(f"Say {n}", sampled(n), {}) for n in range(3)], **layout)


def test_the_only_way_on_that_a_grammar_allows_is_a_draft(llama):
    with LLM(llama) as llm:
        reply = generate_reply(
            llm, [40], SamplingParams(structured_outputs={"choice": ["No two words here come again"]})
        )
        verified, accepted = draft_planner_of(llm).stats
    assert verified[0] < len(reply.token_ids) / 4 and sum(accepted) == sum(verified) > len(reply.token_ids) / 2


@pytest.mark.parametrize("always_accepted", [False, True])
def test_a_drafted_token_has_the_models_distribution(llama, always_accepted, monkeypatch):
    prompt, allowed, count = [60, 61, 62, 60, 61, 62, 60], [61, 62, 63, 64], 200
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
        expected = count * model(torch.tensor([[*prompt, 61]])).logits[0, -1, allowed].div(2).softmax(0)

    def rigged(self, logits, runs):
        for run in runs:
            if run.state.sampler.length == 0:
                logits[run.first_row, 61] = 1000  # so that the draft is 62
            elif always_accepted and run.draft:
                logits[run.first_row, run.draft[0]] = 1000
        return sample(self, logits, runs)

    sample = BatchSampler.sample
    monkeypatch.setattr(BatchSampler, "sample", rigged)
    with LLM(llama, dtype="float32") as llm:
        params = (sampled(seed, max_tokens=3, temperature=2, allowed_token_ids=allowed) for seed in range(count))
        drawn = Counter(generate_reply(llm, prompt, each).token_ids[1] for each in params)
        assert draft_planner_of(llm).stats.verified[0] == count
    chi_square = ((torch.tensor([drawn[token] for token in allowed]) - expected) ** 2 / expected).sum()
    assert (chi_square > 16.3) == always_accepted  # which three degrees of freedom pass once in a thousand


def test_none_turns_all_drafting_off(llama):
    with LLM(llama, speculative_config=NO_DRAFTS) as llm:
        assert draft_planner_of(llm) is None
