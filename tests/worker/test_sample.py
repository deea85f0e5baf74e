import itertools
import math
from collections import Counter

import pytest
import torch
import transformers

from moonlet.kernels.interface import EXACT, NOT_FINITE
from moonlet.kernels.reference import Reference
from moonlet.worker.sample import sample_on_host
from tests.worker.test_sampler import sampler_of, samples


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
def test_tokens_are_sampled_in_proportion(params, weights):
    counts = Counter(samples(3000, **params))
    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    assert [counts[token] / 3000 for token in range(5)] == pytest.approx([w / sum(weights) for w in weights], abs=0.03)


@pytest.mark.parametrize("spread", [0.0, 0.1, 3.0])
def test_top_p_keeps_as_many_tokens_as_transformers(spread):
    logits = torch.randn(60, generator=torch.Generator().manual_seed(0)) * spread
    kept = transformers.TopPLogitsWarper(0.61)(None, logits[None].clone())[0].isfinite()
    sampled = set(samples(2000, logits, top_p=0.61))
    assert sorted(logits[list(sampled)].tolist()) == sorted(logits[kept].tolist())


def test_sampling_rows_together_gives_the_tokens_of_sampling_them_one_by_one():
    options = itertools.product([0, 0.6, 1.5], [None, 1, 7, 10**30], [None, 0, 0.8], [None, 0.2], range(5))
    names = "temperature", "top_k", "top_p", "min_p", "seed"
    rules = [sampler_of(**dict(zip(names, values, strict=True))).sampling_row() for values in options]
    scores = torch.randn(len(rules), 300, generator=torch.Generator().manual_seed(0)) * 2
    scores[:, ::3], scores[5, 7], scores[200, 7], scores[300] = -math.inf, math.nan, math.inf, -math.inf
    scores[1::2] = scores[1::2].round()  # with ties
    tokens = Reference(EXACT).sample(scores, torch.tensor(rules, dtype=torch.float64))
    assert tokens.tolist() == sample_on_host(scores, rules)
    assert (tokens == NOT_FINITE).nonzero()[:, 0].tolist() == [5, 200, 300]
