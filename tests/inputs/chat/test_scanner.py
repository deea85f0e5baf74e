from hypothesis import given
from hypothesis import strategies as st

from moonlet.inputs.chat.scanner import Scanner


@given(st.lists(st.text("ab", max_size=3), max_size=12), st.lists(st.text("ab", min_size=3, max_size=7), max_size=3))
def test_it_holds_back_just_what_may_begin_a_string_and_finds_the_first_that_ends(pieces, wanted):
    scanner, seen, passed = Scanner(), "", ""
    for piece in pieces:
        before, found, after = scanner.feed(piece, wanted)
        seen, passed = seen + piece, passed + before
        assert bool(found) == any(string in seen for string in wanted)
        if found:
            assert passed + found + after == seen and not any(string in passed + found[:-1] for string in wanted)
            return
        safe = min((at for at in range(len(seen)) for s in wanted if s.startswith(seen[at:])), default=len(seen))
        assert passed == seen[:safe]
