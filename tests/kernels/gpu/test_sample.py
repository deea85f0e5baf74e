import itertools
import math

import pytest
import torch

from moonlet.kernels.interface import EXACT, NOT_FINITE
from moonlet.kernels.reference import Reference
from tests.kernels.gpu.common import backend


def check(scores, rules):
    rules = torch.tensor(rules, dtype=torch.float64)
    tokens = backend().sample(scores, rules)
    assert torch.equal(tokens, Reference(EXACT).sample(scores, rules))
    return tokens.tolist()


@pytest.mark.parametrize(("vocabulary", "spread"), [(300, 2), (9000, 4)])
def test_each_filter_gives_the_tokens_of_a_sort(vocabulary, spread):
    filters = [(0, 0, 1, 1), (0.6, 0, math.inf, 1), (1.5, 0.02, math.inf, 0.8), (1, 0, math.inf, 0.95)]
    filters += [(1, 0, 7, 1), (2, 0, 40, 0.7), (9, 0, 5000, 1), (1, 0, math.inf, 0)]
    scores = torch.randn(len(filters), vocabulary) * spread
    scores[:, ::3] = -math.inf
    check(scores, [(*each, float(torch.rand(()))) for each in filters])


def test_of_equal_tokens_the_first_are_kept():
    filters = itertools.product([(0, 1, 1), (1, 3, 1), (1, math.inf, 0.55)], [0, 0.9999])
    rules = [(temperature, 0, top_k, top_p, chance) for (temperature, top_k, top_p), chance in filters]
    assert check(torch.tensor([[-99.0] + [1] * 10] * 6), rules) == [1, 1, 1, 3, 1, 6]


@pytest.mark.filterwarnings("ignore:invalid value")
def test_rows_that_are_not_finite():
    scores = torch.randn(4, 50)
    scores[0, 7], scores[1, 7], scores[2] = math.nan, math.inf, -math.inf
    assert [token == NOT_FINITE for token in check(scores, [(1, 0, 5, 0.5, 0.5)] * 4)] == [True, True, True, False]
