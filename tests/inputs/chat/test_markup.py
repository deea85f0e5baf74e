import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fixtures.miniatures import SPECIAL, trained_tokenizer
from moonlet import RequestError
from moonlet.inputs.chat.markup import Escaper, alternatives
from moonlet.inputs.chat.template import Template
from moonlet.inputs.chat.tokenizer import JsonTokenizer

LIBRARY = trained_tokenizer(400, SPECIAL)
LIBRARY.add_tokens(["<think>"])
TOKENIZER = JsonTokenizer.from_json(LIBRARY.to_str())
ESCAPE = Escaper(TOKENIZER.control)
TRICKY = st.lists(st.sampled_from(["<|end|>", "<|", "end", "|>", "<", "image>", "<think>", " ", "é"])).map("".join)


@given(st.text().filter(lambda text: "<" not in text))
def test_ordinary_text_has_the_librarys_tokens_and_decodes_back(text):
    markup = f"<|turn|>{text}<think>{text}"
    assert TOKENIZER.encode(markup) == LIBRARY.encode(markup).ids
    assert TOKENIZER.decode(TOKENIZER.encode(markup)) == markup


@given(st.lists(TRICKY, max_size=4))
def test_client_text_stays_text_even_when_a_template_trims_and_joins_it(parts):
    template = Template("<|turn|>{% for part in parts %}{{ part | trim }}{% endfor %}<|end|>", {})
    tokens = TOKENIZER.encode(template.render(ESCAPE({"parts": parts})))
    assert tokens == [1, *TOKENIZER.encode_text("".join(part.strip() for part in parts)), 0]
    assert not set(tokens[1:-1]) & set(TOKENIZER.control.values())


@given(st.lists(st.text("<|a", min_size=1, max_size=4), min_size=1), st.text("<|a"), st.booleans())
def test_the_longest_name_is_matched(names, text, deeply_nested):
    if deeply_nested:
        names = [*names, *("a" * length for length in range(1, 12))]
        text += "a" * 21
    plain = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    assert alternatives(names).split(text) == re.split(f"({plain})", text)


def test_keys_and_values_stay_text_through_tojson():
    value = {"<|end|>": ["<image>", "ü & <b>"], "a": 1}
    tokens = TOKENIZER.encode(Template("{{ value | tojson }}", {}).render(ESCAPE({"value": value})))
    assert tokens == TOKENIZER.encode_text(json.dumps(value, ensure_ascii=False))


def test_half_a_surrogate_pair_cannot_pose_as_an_escape():
    assert TOKENIZER.decode(TOKENIZER.encode(ESCAPE("\ud83c|end|>"))) == "\ufffd|end|>"


def test_ids_past_the_vocabulary_have_no_text():
    assert TOKENIZER.bytes_of(419) == b""


@pytest.mark.parametrize(
    "source", ["{{ ''.__class__.__mro__ }}", "{{ messages.append(1) }}", "{{ raise_exception('no') }}"]
)
def test_a_template_that_fails_or_leaves_the_sandbox_is_the_requests_error(source):
    with pytest.raises(RequestError, match="chat template"):
        Template(source, {}).render({"messages": []})


def test_a_request_cannot_replace_the_templates_constants():
    template = Template("{% generation %}{{ eos_token }}{% endgeneration %}", {"eos_token": "<|end|>"})
    assert template.render({"eos_token": "mine"}) == "<|end|>"
