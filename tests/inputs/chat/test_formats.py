"""Each family's reasoning and calls, through the prompter, the parser and the guide, with a stand-in for the model."""

import json
import random
from functools import cache
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest

from fixtures import families
from fixtures.grammars import TOOL_SCHEMAS, record, text, tool, whole
from moonlet import LoadError, SamplingParams
from moonlet.config.engine import EngineConfig
from moonlet.engine.intake import Intake
from moonlet.inputs.chat.conversation import Conversation, Message
from moonlet.inputs.chat.events import CallArguments, CallStart, Finish, Reasoning, Text, Token
from moonlet.inputs.chat.formats import check_markers
from moonlet.inputs.chat.markers import CALLS, Markers

TOOLS = [tool(record(city={"type": "string"}, days=whole(1, 9)), "weather"), tool(record(), "ping")]
ASK = [Message("user", "Go")]
ARGUMENTS = '{"city": "東京 <b>", "days": 3}'
WEATHER = "weather", ARGUMENTS
PING = "ping", "{}"
DEEPSEEK = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{}\n```json\n{}\n```<｜tool▁call▁end｜>"
GLM = (
    "<arg_key>city</arg_key>{0}<arg_value>東京 <b></arg_value>{0}<arg_key>days</arg_key>{0}<arg_value>3</arg_value>{0}"
)
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"

# The model, what it writes, and the reasoning, the text and the calls that a client is to get.
REPLIES = [
    ("llama", f'{{"name": "weather", "parameters": {ARGUMENTS}}}<|eot_id|>', "", "", [WEATHER]),
    ("llama", f'<|python_tag|>{{"name": "weather", "parameters": {ARGUMENTS}}}<|eom_id|>', "", "", [WEATHER]),
    ("llama", '{"type": "function", "name": "ping", "parameters": {}}<|eot_id|>', "", "", [PING]),
    ("llama", '{"name": "Ada", "born": 1815}<|eot_id|>', "", '{"name": "Ada", "born": 1815}', []),
    ("mistral", " Sunny.</s>", "", "Sunny.", []),
    (
        "mistral",
        f'[TOOL_CALLS] [{{"name": "weather", "arguments": {ARGUMENTS}}}, {{"name": "ping", "arguments": {{}}}}]</s>',
        *("", "", [WEATHER, PING]),
    ),
    (
        "devstral",
        f"On it.[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]ping[CALL_ID]abc123XYZ[ARGS]{{}}</s>",
        *("", "On it.", [WEATHER, PING]),
    ),
    (
        "glm",
        "\n<think>Hm.</think>\nOn it.\n<tool_call>weather\n" + GLM.format("\n") + "</tool_call>\n"
        "<tool_call>ping\n</tool_call><|observation|>",
        *("Hm.", "On it.", [WEATHER, PING]),
    ),
    (
        "glm",
        f"<tool_call>ping</tool_call><tool_call>weather{GLM.format('')}</tool_call><|observation|>",
        *("", "", [PING, WEATHER]),
    ),
    (
        "deepseek",
        f"Hm.\n</think>\n\nOn it.<｜tool▁calls▁begin｜>{DEEPSEEK.format(*WEATHER)}\n{DEEPSEEK.format(*PING)}"
        "<｜tool▁calls▁end｜><｜end▁of▁sentence｜>",
        *("Hm.", "On it.", [WEATHER, PING]),
    ),
    *(
        (name, f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>{end}', "", "", [WEATHER])
        for name, end in [("gemma", "<end_of_turn>"), ("qwen2", "<|im_end|>")]
    ),
    ("gpt_oss", f"{THOUGHT}<|channel|>final<|message|>東京.<|return|>", "Hm.", "東京.", []),
    (
        "gpt_oss",
        f"{THOUGHT}<|channel|>commentary<|message|>On it.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
        *("Hm.", "On it.", [WEATHER]),
    ),
    ("gpt_oss", " to=functions.ping<|channel|>commentary json<|message|>{}<|call|>", "", "", [PING]),
]


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    """Gives a model's prompter and intake, which need no weights."""

    @cache
    def of(name):
        prompter = families.prompter(tmp_path_factory.mktemp(name), name)
        memory = SimpleNamespace(context_length=9999)
        limits = SimpleNamespace(prefix_caching=False)
        info = SimpleNamespace(voices=(), vocabulary=families.VOCABULARY, memory=memory, limits=limits)
        return prompter, Intake(EngineConfig.from_flags(model=name), info, prompter)

    return of


def possible_tokens(allowed):
    possible = np.ones(families.VOCABULARY, bool)
    if allowed.mask:
        possible = np.unpackbits(np.frombuffer(allowed.mask, np.uint8), count=len(possible), bitorder="little") > 0
    if allowed.only is not None:
        possible = np.arange(len(possible)) == allowed.only
    possible[list(allowed.banned)] = False
    return possible


def reply(front, written=None, seed=0, messages=ASK, params=None, **fields):
    """The model writes `written`, byte for byte, and the guide must let it. Without that it chooses at random."""
    prompter, intake = front
    tokenizer = prompter.tokenizer
    conversation = Conversation(messages, **fields)
    request = intake.request(prompter.prompt(conversation), SamplingParams(**params or {}), "", "", conversation)
    writer, guide = intake.writer_and_guide(request)
    spellings = [tokenizer.bytes_of(token) for token in range(families.VOCABULARY)]
    # A model that chooses at random is fond of ending things.
    is_ending = [token in tokenizer.control.values() or each in b'"]},' for token, each in enumerate(spellings)]
    weights = np.where(is_ending, 100, 1) * np.array([len(each) > 0 for each in spellings])
    generator = random.Random(seed)
    rest = (written or "").encode()
    events = []
    while not writer.finished:
        possible = possible_tokens(guide.allowed()) if guide else np.ones(len(spellings), bool)
        if written is None:
            [token] = generator.choices(range(len(spellings)), weights * possible)
        else:
            fitting = [
                each for each in np.flatnonzero(possible) if spellings[each] and rest.startswith(spellings[each])
            ]
            assert fitting, f"the guide does not allow {rest}"
            token = int(max(fitting, key=lambda each: len(spellings[each])))
            rest = rest.removeprefix(spellings[token])
        events += writer.add(Token(token, None))
        if guide:
            guide.advance(token)

    def joined(kind, index=None):
        return "".join(each.text for each in events if type(each) is kind and getattr(each, "index", None) == index)

    calls = [(each.name, joined(CallArguments, each.index)) for each in events if isinstance(each, CallStart)]
    assert isinstance(events[-1], Finish) and events[-1].reason == ("tool_calls" if calls else "stop")
    return joined(Reasoning), joined(Text), calls


@pytest.mark.parametrize(("name", "written", "reasoning", "answer", "calls"), REPLIES, ids=range(len(REPLIES)))
def test_what_a_model_writes_is_allowed_and_parsed(front, name, written, reasoning, answer, calls):
    assert reply(front(name), written, tools=TOOLS) == (reasoning, answer, calls)


@pytest.mark.parametrize("name", ["llama", "mistral", "devstral", "glm", "deepseek", "gemma", "gpt_oss"])
def test_a_required_call_fits_its_schema_whatever_the_model_wants(front, name):
    tools = [tool(schema, key, strict=True) for key, schema in TOOL_SCHEMAS.items()]
    for seed in range(8):
        *_, calls = reply(
            front(name), seed=seed, tools=tools, tool_choice="required", params={"thinking_token_budget": 2}
        )
        assert calls
        for function, arguments in calls:
            jsonschema.validate(json.loads(arguments), TOOL_SCHEMAS[function] or {})


@pytest.mark.parametrize("name", ["mistral", "glm", "gpt_oss"])
def test_an_answer_fits_its_schema_whatever_the_model_wants(front, name):
    schema = record(city=text(5))
    for seed in range(4):
        _, answer, _ = reply(front(name), seed=seed, params={"structured_outputs": {"json": schema}})
        jsonschema.validate(json.loads(answer), schema)


def test_harmony_without_reasoning_starts_with_the_answer(front):
    with pytest.raises(AssertionError, match="does not allow b'analysis"):
        reply(front("gpt_oss"), THOUGHT, template_variables={"thinking": False})


def test_harmony_ends_reasoning_at_its_budget(front):
    written = "<|channel|>analysis<|message|>~~<|end|><|start|>assistant<|channel|>final<|message|>Yes<|return|>"
    assert reply(front("gpt_oss"), written, params={"thinking_token_budget": 2}) == ("~~", "Yes", [])
    with pytest.raises(AssertionError, match="does not allow b'~<"):
        reply(front("gpt_oss"), written, params={"thinking_token_budget": 1})


@pytest.mark.parametrize(
    ("written", "parsed"),
    [
        ("Plain words.<|return|>", ("", "Plain words.", [])),
        ("<|channel|>analysis to=python code<|message|>1 + 1<|call|>", ("1 + 1", "", [])),
    ],
)
def test_harmony_that_strays(front, written, parsed):
    assert reply(front("gpt_oss"), written) == parsed


def test_harmony_continues_a_message(front):
    messages = [Message("user", "Go"), Message("assistant", "It is")]
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    assert reply(front("gpt_oss"), " so.<|return|>", messages=messages, **fields) == ("", " so.", [])


def test_harmony_is_refused_for_another_vocabulary(front):
    with pytest.raises(LoadError, match="gpt-oss's tokens"):
        check_markers(Markers(calls=CALLS["openai"]), front("llama")[0].tokenizer)
