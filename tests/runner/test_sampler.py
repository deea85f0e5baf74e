import itertools
import math
from collections import Counter

import pytest
import torch
import transformers

from moonlet import EngineError, SamplingParams
from moonlet.runner.draw import NOT_FINITE, draw, draw_together
from moonlet.runner.logprobs import PendingLogprobs
from moonlet.runner.sampler import Sampler

LOGITS = torch.tensor([0.05, 0.4, 0.1, 0.3, 0.15]).log()


def draws(count, logits=LOGITS, prompt=(), stop=(), **params):
    sampler = Sampler(SamplingParams(**{"seed": 0} | params), prompt, stop)
    tokens = []
    for _ in range(count):
        tokens += draw([sampler.scores(logits)], [sampler.rule()]).tolist()
        sampler.accept(tokens[-1])
    return tokens


@pytest.mark.parametrize(
    ("params", "weights"),
    [
        ({}, [5, 40, 10, 30, 15]),
        ({"temperature": 0.5}, [25, 1600, 100, 900, 225]),
        ({"top_k": 2}, [0, 40, 0, 30, 0]),
        ({"top_k": -1}, [5, 40, 10, 30, 15]),
        ({"top_p": 0.71}, [0, 40, 0, 30, 15]),
        ({"top_p": 0.69}, [0, 40, 0, 30, 0]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0, 40, 0, 30, 0]),  # 70 of the 85 that top-k leaves
        ({"min_p": 0.3}, [0, 40, 0, 30, 15]),
        ({"logit_bias": {0: math.log(8), 1: -100}}, [40, 0, 10, 30, 15]),
    ],
)
def test_tokens_are_drawn_in_proportion(params, weights):
    counts = Counter(draws(3000, **params))
    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    assert [counts[token] / 3000 for token in range(5)] == pytest.approx([w / sum(weights) for w in weights], abs=0.03)


@pytest.mark.parametrize("spread", [0.0, 0.1, 3.0])
def test_top_p_keeps_as_many_tokens_as_transformers(spread):
    logits = torch.randn(60, generator=torch.Generator().manual_seed(0)) * spread
    kept = transformers.TopPLogitsWarper(0.61)(None, logits[None].clone())[0].isfinite()
    drawn = set(draws(2000, logits, top_p=0.61))
    assert sorted(logits[list(drawn)].tolist()) == sorted(logits[kept].tolist())


def test_drawing_rows_together_gives_the_tokens_of_drawing_them_one_by_one():
    options = itertools.product([0, 0.6, 1.5], [None, 1, 7, 10**30], [None, 0, 0.8], [None, 0.2], range(5))
    names = "temperature", "top_k", "top_p", "min_p", "seed"
    rules = [Sampler(SamplingParams(**dict(zip(names, values, strict=True)))).rule() for values in options]
    scores = torch.randn(len(rules), 300, generator=torch.Generator().manual_seed(0)) * 2
    scores[:, ::3], scores[5, 7], scores[200, 7], scores[300] = -math.inf, math.nan, math.inf, -math.inf
    tokens = draw_together(scores, rules)
    assert torch.equal(tokens, draw(scores.unbind(), rules))
    assert (tokens == NOT_FINITE).nonzero()[:, 0].tolist() == [5, 200, 300]


def test_a_seed_fixes_the_draws():
    assert draws(30, seed=1) == draws(30, seed=1) != draws(30, seed=2)


def test_presence_and_frequency_penalties_count_the_reply_alone():
    logits = torch.tensor([3.0, 2.5, 0.9])
    assert draws(5, logits, prompt=[0], temperature=0, presence_penalty=1) == [0, 1, 0, 0, 0]
    assert draws(6, logits, prompt=[0], temperature=0, frequency_penalty=1) == [0, 1, 0, 1, 0, 2]
    assert logits.tolist() == pytest.approx([3.0, 2.5, 0.9])


def test_the_repetition_penalty_counts_the_prompt_and_lowers_either_sign():
    assert draws(2, torch.tensor([3.0, 2.0]), prompt=[0], temperature=0, repetition_penalty=2) == [1, 0]
    assert draws(2, torch.tensor([-1.0, -1.5]), prompt=[0], temperature=0, repetition_penalty=2) == [1, 0]


def test_stop_tokens_wait_for_min_tokens():
    assert draws(3, stop=[1], temperature=0, min_tokens=2) == [3, 3, 1]


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_logits_that_are_not_finite_are_an_error(temperature, value):
    with pytest.raises(EngineError, match="not finite"):
        draws(1, torch.tensor([1.0, value, 2.0]), temperature=temperature)


def test_logprobs():
    [logprobs] = PendingLogprobs(LOGITS[None] + 7, [4], 2).read()
    assert (math.exp(logprobs.value), logprobs.rank) == (pytest.approx(0.15), 3)
    assert [(token, round(math.exp(value), 5)) for token, value in logprobs.top] == [(1, 0.4), (3, 0.3)]
