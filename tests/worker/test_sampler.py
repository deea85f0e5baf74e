import math

import pytest
import torch
import transformers

from moonlet import EngineError, RequestError, SamplingParams
from moonlet.inputs.chat.guide import Allowed
from moonlet.kernels.interface import NOT_FINITE
from moonlet.worker.bad_words import BadWordCompiler
from moonlet.worker.logits import process_logits
from moonlet.worker.rules import TokenRules
from moonlet.worker.sample import sample_on_host
from moonlet.worker.sampler import Sampler

ONE_BYTE_EACH = BadWordCompiler(lambda token: bytes([token]), 256)
LOGITS = torch.tensor([0.05, 0.4, 0.1, 0.3, 0.15]).log()


def sampler_of(prompt=(), stop=(), forbidden=(), seed=0, **params):
    params = SamplingParams(**params)
    return Sampler(params, TokenRules(params, stop, ONE_BYTE_EACH.compile(forbidden)), seed, prompt)


def samples(count, logits=LOGITS, prompt=(), stop=(), allowed=None, **params):
    sampler = sampler_of(prompt, stop, **params)
    sampler.allowed = allowed
    tokens = []
    for _ in range(count):
        process_logits(scores := logits[None].clone(), [sampler])
        tokens += sample_on_host(scores, [sampler.sampling_row()])
        if tokens[-1] == NOT_FINITE:
            raise sampler.explain_failure(len(logits))
        sampler.accept(tokens[-1])
    return tokens


def test_a_seed_fixes_the_samples():
    assert samples(30, seed=1) == samples(30, seed=1) != samples(30, seed=2)


def test_presence_and_frequency_penalties_count_the_reply_alone():
    logits = torch.tensor([3.0, 2.5, 0.9])
    assert samples(5, logits, prompt=[0], temperature=0, presence_penalty=1) == [0, 1, 0, 0, 0]
    assert samples(6, logits, prompt=[0], temperature=0, frequency_penalty=1) == [0, 1, 0, 1, 0, 2]


def test_the_repetition_penalty_counts_the_prompt_and_lowers_either_sign():
    assert samples(2, torch.tensor([3.0, 2.0]), prompt=[0], temperature=0, repetition_penalty=2) == [1, 0]
    assert samples(2, torch.tensor([-1.0, -1.5]), prompt=[0], temperature=0, repetition_penalty=2) == [1, 0]


def test_stop_tokens_wait_for_min_tokens():
    assert samples(3, stop=[1], temperature=0, min_tokens=2) == [3, 3, 1]


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_logits_that_are_not_finite_are_an_error(temperature, value):
    with pytest.raises(EngineError, match="not finite"):
        samples(1, torch.tensor([1.0, value, 2.0]), temperature=temperature)


def test_no_forbidden_run_is_completed_even_where_runs_overlap():
    logits = torch.tensor([3.0, 2.0, 1.0, 9.0])
    assert samples(7, logits, temperature=0, forbidden=[[3], [0, 0, 0], [0, 1, 0], [1, 1]]) == [0, 0, 1, 2, 0, 0, 1]


def test_each_row_gets_its_own_rules_in_transformers_order():
    logits = torch.randn(6, 40, generator=torch.Generator().manual_seed(0))
    samplers = [
        sampler_of(),
        sampler_of([4, 8, 3, 4], repetition_penalty=1.5, logit_bias={4: 2.0}),
        sampler_of([9], frequency_penalty=0.5, presence_penalty=0.25),
        *(sampler_of() for _ in range(3)),
    ]
    for token in 7, 7, 8:
        for sampler in samplers:
            sampler.accept(token)
    samplers[3].allowed = Allowed(mask=bytes([0b101, 0, 0, 0, 0x80, 0xFF, 0xFF, 0xFF]))
    samplers[4].allowed, samplers[5].allowed = Allowed(only=6), Allowed(banned=[1, 2])

    wanted = logits.clone()
    wanted[1, 4] += 2
    wanted[1:2] = transformers.RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([[3, 4, 7, 8]]), wanted[1:2])
    wanted[2, 7:9] -= torch.tensor([1.25, 0.75])
    wanted[3, sorted({*range(40)} - {0, 2, 39})] = wanted[4] = wanted[5, 1:3] = -math.inf
    wanted[4, 6] = logits[4, 6]
    process_logits(logits, samplers)
    torch.testing.assert_close(logits, wanted)


@pytest.mark.parametrize(("preferred", "token", "taken"), [([1], 1, True), ([3], 0, False)])
def test_a_preferred_token_is_taken_only_if_it_is_the_best(preferred, token, taken):
    sampler = sampler_of()
    sampler.allowed = Allowed(only=0, preferred=preferred)
    process_logits(scores := LOGITS[None].clone(), [sampler])
    assert (scores[0].isfinite().nonzero().tolist(), sampler.took_preferred) == ([[token]], taken)


@pytest.mark.parametrize(
    ("rules", "token"),
    [
        ({}, 1),
        ({"allowed_token_ids": [0, 3]}, 0),
        ({"forbidden": [[1]]}, 2),
        ({"min_tokens": 1, "stop": [1]}, 2),
        ({"logit_bias": {0: 5, 3: 100}}, 0),
    ],
)
def test_rules_hold_under_a_grammar(rules, token):
    assert samples(1, allowed=Allowed(mask=bytes([0b111])), temperature=0, **rules) == [token]


@pytest.mark.parametrize("allowed", [Allowed(only=1), Allowed(mask=bytes([0b10])), Allowed(banned=[0, 2, 3, 4])])
@pytest.mark.parametrize(
    ("rules", "field"),
    [
        ({"allowed_token_ids": [0, 3]}, "allowed_token_ids"),
        ({"forbidden": [[1]]}, "bad_words"),
        ({"forbidden": [[1, 1]], "allowed_token_ids": [1, 2]}, "bad_words"),
        ({"min_tokens": 2, "stop": [1]}, "min_tokens"),
    ],
)
def test_rules_that_leave_a_grammar_no_token_are_named(allowed, rules, field):
    with pytest.raises(RequestError, match="together with the grammar") as raised:
        samples(2, allowed=allowed, **rules)
    assert raised.value.field == field


def test_rules_that_leave_each_other_no_token_are_named():
    with pytest.raises(RequestError, match="bad_words: together with allowed_token_ids"):
        samples(1, allowed_token_ids=[1], forbidden=[[1]])


def test_logits_that_are_not_finite_are_not_blamed_on_the_request():
    with pytest.raises(EngineError, match="not finite"):
        samples(1, torch.tensor([1.0, math.nan]), allowed_token_ids=[1])
