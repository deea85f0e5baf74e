from array import array

from hypothesis import given
from hypothesis import strategies as st

from fixtures.scheduling import sequence_of
from moonlet.config.speculative import Speculation
from moonlet.scheduler.ngram import NgramProposer, longest_match


# These ids also match one another's bytes at places that are no token's start.
@given(st.lists(st.sampled_from([0, 1, 256, 65536]), min_size=1, max_size=40), st.integers(1, 3), st.integers(3, 6))
def test_the_longest_match_wins_and_then_the_latest(tokens, least, most):
    found = [
        (length, source)
        for length in range(least, most + 1)
        for source in range(length, len(tokens))
        if tokens[source - length : source] == tokens[-length:]
    ]
    assert longest_match(array("i", tokens), least, most) == max(found, default=(0, 0))


def test_a_draft_follows_its_source_repeats_a_loop_and_gains_trust_with_each_hit():
    proposer = NgramProposer(Speculation("ngram", 5))
    sequence = sequence_of(0, [7, 1, 2, 3, 1, 2])
    first = proposer.probabilities(sequence)[0]
    assert proposer.propose(sequence, 5) == [3, 1, 2, 3, 1]
    sequence.tokens.extend([3, 1, 2] * 8)
    assert first < 0.5 < 0.9 < proposer.probabilities(sequence)[0]
    sequence.tokens.append(9)
    assert not proposer.probabilities(sequence)


def test_a_draft_starts_after_the_tokens_that_are_still_being_sampled():
    proposer = NgramProposer(Speculation("ngram", 5))
    sequence = sequence_of(0, [1, 2, 3, 4, 5, 1, 2])
    direct = proposer.probabilities(sequence)
    sequence.num_placeholders = 2
    assert proposer.probabilities(sequence)[0] == direct[0] * direct[1] * direct[2]
    assert proposer.propose(sequence, 3) == [5, 1, 2]
