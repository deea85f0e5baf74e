"""The oracle is Python's `re`, on texts for which it agrees with ECMAScript."""

import json
import random
import re

import pytest

from moonlet.inputs.chat.structured.json_strings import quoted
from moonlet.inputs.chat.structured.lark import TextMatcher
from moonlet.inputs.chat.structured.patterns import Pattern

ALPHABET = 'abAB01.-"\\/ \té'


@pytest.mark.parametrize(
    "source",
    [
        "",
        "ab?",
        "^a|b$",
        "(^|/)a($|/)",
        "^(a|b+)*$|^$",
        r"^[\w.-]{2,3}$",
        r"^[^\d\s]+$",
        r'^["\\/]\S',
        r"^[]a-]+?[.-0]$",
        "(?i)^a[b]",
        r"^(?P<name>\x61|\u00e9){,2}\t?.$",
        r"^(?!\.)(?!.*\.\.)[a.]+$",
        r"^(?=.*\d)(?=.*[A-Z]).{3}$",
        r"^(?!^[-.]*$)-?0*(?:\d{0,1}|(?=[\d.]{1,3}0*$)\d{0,1}\.\d{0,1}0*)$",
        "a(?!b)",
        "^a(b(?=0))?",
        r"a{|\}",
    ],
)
def test_a_pattern_matches_what_re_finds_bare_and_in_json(source):
    pattern = Pattern(source)
    in_json = TextMatcher.of_terminal(quoted(pattern.terminal))
    generator = random.Random(0)
    for _ in range(400):
        text = "".join(generator.choices(ALPHABET, k=generator.randrange(5)))
        found = re.search(source, text, re.ASCII) is not None
        assert pattern.search(text) == found, text
        assert in_json.matches(json.dumps(text, ensure_ascii=False)) == found, text


@pytest.mark.parametrize("source", ["(", "a)", "[a", "*a", r"\bword", "(?<=a)b", "((?!a).)*", "[z-a]", "\\"])
def test_a_pattern_that_is_faulty_or_not_regular_is_refused(source):
    with pytest.raises(ValueError):
        Pattern(source)


def test_a_pattern_on_which_backtracking_would_never_end():
    assert not Pattern("^(a+)+$").search("a" * 100 + "b")
