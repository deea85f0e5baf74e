from array import array

from hypothesis import given
from hypothesis import strategies as st

from moonlet.config.speculative import Speculation
from moonlet.scheduler.sequence import Sequence
from moonlet.worker.spec_decode.ngram import NgramDrafter, longest_match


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
    drafter, sequence = NgramDrafter(Speculation("ngram", 5)), Sequence(0, array("i", [7, 1, 2, 3, 1, 2]))
    first = drafter.chances(sequence)[0]
    sequence.drafts = [0] * 5
    drafter.propose([(sequence,)])
    assert sequence.drafts == [3, 1, 2, 3, 1]
    sequence.tokens.extend([3, 1, 2] * 8)
    assert first < 0.5 < 0.9 < drafter.chances(sequence)[0]
    sequence.append(9)
    assert not drafter.chances(sequence)
