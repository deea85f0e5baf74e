import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moonlet import SamplingParams, Token
from moonlet.inputs.chat.events import CallStart, fold
from moonlet.inputs.chat.markers import Markers
from moonlet.inputs.chat.parser import Parser
from moonlet.inputs.chat.tokenizer import Tokenizer
from moonlet.inputs.chat.writer import ReplyWriter
from tests.inputs.chat.test_parser import FAMILIES, Growing


class Pieces(Tokenizer):
    """Token n is the nth piece. Token -1 is special."""

    def __init__(self, pieces):
        super().__init__({"<|end|>": -1}, [-1])
        self.pieces = pieces

    def encode_text(self, text):
        return []

    def _ordinary_bytes(self, token):
        return self.pieces[token]


def write(pieces, tokens=None, end="length", **params):
    tokens = range(len(pieces)) if tokens is None else tokens
    stop_tokens = frozenset(tokens[-1:] if end == "stop" else ())
    params = SamplingParams(max_tokens=len(tokens), **params)
    writer = ReplyWriter(Parser(Markers(), Pieces(pieces)), params, [1, 2, 3], stop_tokens, set(params.stop_token_ids))
    events = writer.start(0, ())
    for token in tokens:
        if not writer.finished:
            events += writer.add(Token(token, None))
    return fold(events)


def cut(data, places):
    edges = [0, *sorted(place % (len(data) + 1) for place in places), len(data)]
    return [data[start:stop] for start, stop in zip(edges, edges[1:])]  # noqa: B905, RUF007


@given(st.text().map(str.encode) | st.binary(), st.lists(st.integers(0, 99)))
def test_text_is_the_same_wherever_tokens_cut_its_characters(data, places):
    assert write(cut(data, places)).text == data.decode(errors="replace")


@given(st.text("ab月"), st.lists(st.text("ab月", min_size=1, max_size=4), max_size=3), st.lists(st.integers(0, 99)))
def test_the_reply_ends_before_the_first_stop_string_to_be_complete(text, stops, places):
    wanted = text, "length", None
    for length in reversed(range(len(text) + 1)):
        for stop in sorted(stops, key=len):
            if text[:length].endswith(stop):
                wanted = text[: length - len(stop)], "stop", stop
    reply = write(cut(text.encode(), places), stop=stops)
    assert (reply.text, reply.finish_reason, reply.stop_reason) == wanted


def test_usage_counts_up_to_the_token_that_completes_the_stop_string():
    reply = write([b"one ", b"tw", b"o three", b"four"], stop="two", include_stop_str_in_output=True)
    assert (reply.text, reply.usage.prompt_tokens, reply.usage.completion_tokens) == ("one two", 3, 3)


@pytest.mark.parametrize(("skip", "text"), [(True, "aa"), (False, "a<|end|>a")])
def test_special_tokens(skip, text):
    assert write([b"a"], [0, -1, 0], skip_special_tokens=skip).text == text


def test_a_stop_token_is_counted_but_not_shown():
    reply = write([b"a", b"."], end="stop", stop_token_ids=[1])
    assert (reply.text, reply.token_ids, reply.finish_reason, reply.stop_reason) == ("a", [0, 1], "stop", 1)


_FRAGMENTS = ["a", "b c", " ", "\n", "月", "<", "think>", "</think>", "◁think▷", "◁/", "think▷", "<function=f>", "{}"]
_FRAGMENTS += ['{"name": "f", "arguments": ', "}", "</function>", b"\xe6", b"\x9c\x88"]


def trace_of(family, seed, has_short_way):
    """All that can be seen of a writer and its parser after each token of a random reply."""
    markers, control = FAMILIES[family]
    tokenizer = Growing(control)
    vocabulary = [*tokenizer.control.values(), *(tokenizer.encode_text(each)[0] for each in _FRAGMENTS)]
    generator = random.Random(seed)
    params = SamplingParams(max_tokens=30, stop=generator.choice([[], ["b c\n"], ["月a", "c}"]]))
    parser = Parser(markers, tokenizer)
    if not has_short_way:
        parser.prose_kind = lambda: None
    writer = ReplyWriter(parser, params, [0], {generator.choice([-1, 1, 99, 99])}, set())
    trace = []
    while not writer.finished:
        events = writer.add(Token(generator.choice(vocabulary), None))
        trace += [replace(each, id="") if isinstance(each, CallStart) else each for each in events]
        trace += [writer.take_answer_tokens(), parser.previous_state, parser.state, parser.after_marker]
    return trace


@pytest.mark.parametrize("family", FAMILIES)
def test_the_short_way_for_prose_gives_what_the_parser_gives(family):
    for seed in range(200):
        assert trace_of(family, seed, has_short_way=True) == trace_of(family, seed, has_short_way=False)
