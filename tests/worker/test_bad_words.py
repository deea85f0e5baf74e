from itertools import product

import pytest

from fixtures.replies import generate_reply
from moonlet import RequestError, SamplingParams
from moonlet.worker.bad_words import BadWordCompiler
from moonlet.worker.rules import TokenRules
from moonlet.worker.sampler import Sampler

VOCABULARY = [b"a", b"b", b"c", b"ab", b"bc", b"abc", b"a", b"", b"x" * 20]


def is_ruled_out(nodes, tokens):
    sampler = Sampler(SamplingParams(), TokenRules(SamplingParams(), (), nodes), seed=0)
    for token in tokens[:-1]:
        sampler.accept(token)
    return any(tokens[-1] in node.endings for node in (nodes[0], *sampler.open_bad_words))


def test_exactly_the_runs_of_tokens_that_spell_a_word_are_ruled_out():
    usual_tokens = [[5], [3, 3], [2, 0], [0, 8]]
    words = {b"".join(VOCABULARY[token] for token in word) for word in usual_tokens}
    nodes = BadWordCompiler(VOCABULARY.__getitem__, len(VOCABULARY)).compile(usual_tokens)
    for tokens in product([0, 1, 2, 3, 4, 5, 6, 8], repeat=4):
        ends = {b"".join(VOCABULARY[token] for token in tokens[start:]) for start in range(4)}
        assert is_ruled_out(nodes, tokens) == bool(ends & words), tokens


@pytest.mark.parametrize("seed", range(3))
def test_a_grammar_cannot_make_the_model_spell_a_bad_word(llm, seed):
    params = SamplingParams(seed=seed, bad_words=["the"], structured_outputs={"regex": "the[ab]|thx"})
    assert generate_reply(llm, [40], params).text == "thx"


def test_a_grammar_that_allows_only_a_bad_word_is_an_error_of_that_request(llm):
    with pytest.raises(RequestError, match="bad_words: together with the grammar"):
        generate_reply(llm, [40], SamplingParams(bad_words=["the"], structured_outputs={"choice": ["the"]}))
    assert generate_reply(llm, [40], SamplingParams(structured_outputs={"choice": ["the"]})).text == "the"
