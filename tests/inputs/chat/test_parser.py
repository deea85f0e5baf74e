"""Each output is cut into tokens at every possible point, and must always parse alike."""

# ruff: noqa: E501

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moonlet import SamplingParams, Token
from moonlet.inputs.chat.events import fold
from moonlet.inputs.chat.markers import CALLS, THINKING, Markers
from moonlet.inputs.chat.parser import Parser
from moonlet.inputs.chat.tokenizer import Tokenizer
from moonlet.inputs.chat.writer import ReplyWriter

SECTION, CALL, ARGUMENTS, END_CALL, END_SECTION, *_ = vars(CALLS["kimi_k2"]).values()
FAMILIES = {
    "vl": (Markers(THINKING["kimi"]), []),
    "k2": (
        Markers(THINKING["kimi_k2"], CALLS["kimi_k2"]),
        ["<think>", "</think>", SECTION, CALL, ARGUMENTS, END_CALL, END_SECTION],
    ),
    "qwen": (Markers(THINKING["qwen3"], CALLS["hermes"]), ["<think>", "</think>", "<tool_call>", "</tool_call>"]),
    "coder": (Markers(calls=CALLS["qwen3_coder"]), ["<tool_call>", "</tool_call>"]),
    "granite": (Markers(calls=CALLS["granite"]), ["<|tool_call|>"]),
}


class Growing(Tokenizer):
    """Any bytes can be a token."""

    def __init__(self, control):
        super().__init__({name: -n for n, name in enumerate(["<end>", *control], 1)}, [-1])
        self.pieces = []

    def encode_text(self, text):
        self.pieces.append(text.encode() if isinstance(text, str) else text)
        return [len(self.pieces) - 1]

    def _ordinary_bytes(self, token):
        return self.pieces[token]


def parse(family, output, cuts, prompt="", **params):
    """A marker in `output` is its control token if the family has one; with a \\0 in it, it is spelled out."""
    markers, control = FAMILIES[family]
    tokenizer, tokens, offset = Growing(control), [], 0
    for piece in re.split("(" + "|".join(map(re.escape, tokenizer.control)) + ")", output):
        if piece in tokenizer.control:
            tokens.append(tokenizer.control[piece])
        elif data := piece.replace("\0", "").encode():
            edges = [0, *(at for at in range(1, len(data)) if offset + at in cuts), len(data)]
            tokens += [tokenizer.encode_text(data[a:b])[0] for a, b in zip(edges, edges[1:], strict=False)]  # noqa: RUF007
            offset += len(data)
    parser = Parser(markers, tokenizer, tokenizer.encode(prompt))
    writer = ReplyWriter(parser, SamplingParams(max_tokens=len(tokens), **params), [0], {-1}, set())
    events = writer.start(0, ())
    for token in tokens:
        events += [] if writer.finished else writer.add(Token(token, None))
    return fold(events)


def k2_call(name, arguments):
    return f"{CALL} functions.{name}:0 {ARGUMENTS}{arguments}{END_CALL}"


TRICKY = '{"a": "}\\"<\0/tool_call>◁", "b": [1, {"name": "x"}]}'
PLAIN = TRICKY.replace("\0", "")

CASES = [
    ("vl", "", "◁think▷Hm, ◁ it's 4.◁/think▷Four.<end>", "Hm, ◁ it's 4.", "Four.", [], "stop"),
    ("vl", "", "Just ◁this◁ ◁thin<end>", "", "Just ◁this◁ ◁thin", [], "stop"),
    ("vl", "", "◁think▷Cut off ◁/thi", "Cut off ◁/thi", "", [], "length"),
    ("k2", "<think>", "Hm. <\0/think> is a tag.</think>Four.<end>", "Hm. </think> is a tag.", "Four.", [], "stop"),
    ("k2", "<think></think>", "Four.</think><end>", "", "Four.", [], "stop"),
    ("k2", "<think>", "Still going", "Still going", "", [], "length"),
    (
        "k2",
        "<think>",
        f"Hm.{SECTION}{k2_call('get-time', '')}{END_SECTION}<end>",
        "Hm.",
        "",
        [("get-time", "{}")],
        "tool_calls",
    ),
    (
        "k2",
        "<think>",
        f"</think>Sure. {SECTION}\n{k2_call('a.b', ' ' + TRICKY + ' ')} filler {k2_call('c', '{}')}\n{END_SECTION}\n<end>",
        "",
        "Sure. ",
        [("a.b", PLAIN), ("c", "{}")],
        "tool_calls",
    ),
    ("k2", "", f'{SECTION}{CALL}functions.a:0{ARGUMENTS}{{"x": 1', "", "", [("a", '{"x": 1')], "length"),
    ("k2", "", f"{SECTION}{CALL}functions.cu", "", "", [], "length"),
    ("qwen", "", "<think>\nOne.\n\nTwo.\n</think>\n\nFour.\n<end>", "One.\n\nTwo.", "Four.\n", [], "stop"),
    (
        "qwen",
        "",
        f'Sure.\n<tool_call>\n{{"name": "a", "arguments": {TRICKY}}}\n</tool_call>\n<tool_call>{{"name":"b"}}</tool_call><end>',
        "",
        "Sure.",
        [("a", PLAIN), ("b", "{}")],
        "tool_calls",
    ),
    (
        "granite",
        "",
        f'<tool_call>[{{"arguments": {TRICKY}, "name": "a"}}, {{"name": "b", "arguments": {{}}}}]<end>',
        "",
        "",
        [("a", PLAIN), ("b", "{}")],
        "tool_calls",
    ),
    (
        "granite",
        "",
        'Yes.<|tool_call|> [{"name": "a", "arguments": {"x": 1}}]<end>',
        "",
        "Yes.",
        [("a", '{"x": 1}')],
        "tool_calls",
    ),
    (
        "coder",
        "",
        "Sure.<tool_call>\n<function=a>\n<parameter=x>\né <\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=b>\n</function>\n</tool_call><end>",
        "",
        "Sure.",
        [("a", '{"x": "é <"}'), ("b", "{}")],
        "tool_calls",
    ),
    ("granite", "", "Write <tool_call> to call, or <tool<end>", "", "Write <tool_call> to call, or <tool", [], "stop"),
]


@pytest.mark.parametrize(
    ("family", "prompt", "output", "reasoning", "text", "calls", "reason"), CASES, ids=range(len(CASES))
)
def test_every_cut_gives_the_same_result(family, prompt, output, reasoning, text, calls, reason):
    size = len(output.encode())
    for cuts in [(), range(size), *([at] for at in range(size)), *(range(0, size, step) for step in (2, 3, 5))]:
        reply = parse(family, output, cuts, prompt)
        got = (
            reply.reasoning,
            reply.text,
            [(call.name, call.arguments) for call in reply.tool_calls],
            reply.finish_reason,
        )
        assert got == (reasoning, text, calls, reason), cuts


@pytest.mark.parametrize("family", ["k2", "qwen"])
def test_a_large_argument_arrives_whole(family):
    arguments = '{"file": "' + "line \\n" * 15000 + '"}'
    output = (
        SECTION + k2_call("w", arguments) if family == "k2" else f'<tool_call>{{"name": "w", "arguments": {arguments}}}'
    )
    assert parse(family, output + "<end>", range(0, 200_000, 4)).tool_calls[0].arguments == arguments


def test_call_ids_never_repeat_and_use_safe_characters():
    ids = [call.id for _ in range(2) for call in parse("k2", SECTION + k2_call("a", "{}") * 2, ()).tool_calls]
    assert len(set(ids)) == 4 and all(re.fullmatch(r"[A-Za-z0-9_-]+", id) for id in ids)


def test_a_stop_string_ends_the_answer_and_not_the_reasoning():
    reply = parse("k2", "One. Two.</think>Three. Four.<end>", range(99), "<think>", stop=".")
    assert (reply.reasoning, reply.text, reply.usage.reasoning_tokens) == ("One. Two.", "Three", 9)


FRAGMENTS = [SECTION, CALL, ARGUMENTS, END_CALL, END_SECTION, *vars(THINKING["kimi"]).values(), "<think>", "</think>"]
FRAGMENTS += ["<tool_call>", "</tool_call>", "<|tool_call|>", '{"name": "a"', ', "arguments": ', *'{}[]"\\,:\n a◁<']


@settings(max_examples=400)
@given(
    st.sampled_from(list(FAMILIES)),
    st.lists(st.sampled_from([fragment for fragment in FRAGMENTS if isinstance(fragment, str)]), max_size=14).map(
        "".join
    ),
    st.sets(st.integers(0, 150)),
)
def test_any_output_parses_alike_however_it_is_cut(family, output, cuts):
    replies = [parse(family, output + "<end>", each) for each in ((), cuts, range(999))]
    assert (
        len({(r.reasoning, r.text, r.finish_reason, *((c.name, c.arguments) for c in r.tool_calls)) for r in replies})
        == 1
    )
