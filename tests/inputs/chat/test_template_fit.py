"""Templates written to drop or refuse things, as published ones do. transformers is the oracle of what they render."""

import json
from dataclasses import replace

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from fixtures import qwen
from fixtures.grammars import tool
from moonlet import LLM, RequestError
from moonlet.inputs.chat.conversation import Conversation, Media, Message, ToolCall
from moonlet.inputs.chat.template_fit import fit_to_template

TOOLS = "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"
TURN = "[{{ m.role }}]{{ m.content }}" + CALLS


def each_message(body):
    return TOOLS + "{% for m in messages %}" + body + "{% endfor %}"


def only_if(condition):
    return each_message("{% if " + condition + " %}" + TURN + "{% endif %}")


def raising_if(condition):
    return each_message("{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}" + TURN)


LOSSY = {
    "first system only": only_if("m.role != 'system' or loop.first"),
    "no system": only_if("m.role != 'system'"),
    "no results": only_if("m.role != 'tool'"),
    "no calls": each_message("[{{ m.role }}]{{ m.content }}"),
    "calls or text": each_message("{% if not m.tool_calls %}{{ m.content }}{% endif %}" + CALLS),
    "raises on late system": raising_if("m.role == 'system' and not loop.first"),
    "raises on system": raising_if("m.role == 'system'"),
    "must alternate": raising_if("(m.role == 'user') != (loop.index0 % 2 == 0)"),
}
AGENT = Conversation(
    [
        Message("system", "Alpha"),
        Message("system", ["Bravo", "Charlie"]),
        Message("user", "Delta"),
        Message("assistant", "Echo", tool_calls=[ToolCall("a", "foxtrot", '{"golf": 1}')]),
        Message("tool", "Hotel", tool_call_id="a"),
        Message("system", "India"),
        Message("user", "Juliett"),
    ],
    tools=[tool({}, "kilo")],
)


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    with LLM(qwen.text(tmp_path_factory.mktemp("qwen3"))) as llm:
        prompter = llm._engine.prompter

    def render(template, conversation):
        prompter.use_template(template)
        return prompter.render(conversation)

    return render


@pytest.mark.parametrize("template", LOSSY.values(), ids=LOSSY)
def test_everything_reaches_the_prompt_once_and_in_order(render, template):
    prompt = render(template, AGENT)
    words = ["kilo", "Alpha", "Bravo", "Charlie", "Delta", "Echo", "foxtrot", "golf", "Hotel", "India", "Juliett"]
    assert [prompt.count(word) for word in words] == [1] * len(words)
    assert sorted(words, key=prompt.index) == words


def test_leading_system_messages_merge_and_a_later_one_keeps_the_prefix(render):
    earlier = render(LOSSY["first system only"], replace(AGENT, messages=AGENT.messages[:5]))
    assert "[system]Alpha\n\nBravo\n\nCharlie[user]" in earlier
    assert render(LOSSY["first system only"], AGENT) == earlier + "[user]India[user]Juliett"


def test_tools_that_are_printed_only_in_a_system_message(render):
    template = "{% if messages[0].role == 'system' %}" + TOOLS + "{% endif %}{{ messages[-1].content }}"
    assert "kilo" in render(template, replace(AGENT, messages=[Message("user", "Hi")]))


def test_what_no_rearranging_shows_is_refused(render):
    with pytest.raises(RequestError, match=r"^messages: .*assistant message"):
        render(only_if("m.role != 'assistant'"), AGENT)
    with pytest.raises(RequestError, match=r"^messages: .*refuses this: no"):
        render(raising_if("true"), AGENT)
    with pytest.raises(RequestError, match=r"^documents: "):
        render(each_message(TURN), replace(AGENT, documents=[{"text": "Lima"}]))


@pytest.mark.parametrize(
    ("arguments", "as_object"),
    [
        ("{{ a | tojson }}", True),
        ("{% for key, value in a | items %}<{{ key }}>{{ value }}{% endfor %}", True),
        ("{% if a is string %}{{ a }}{% else %}{% for key in a %}<{{ key }}>{{ a[key] }}{% endfor %}{% endif %}", True),
        ("{{ '(' + a + ')' }}", False),
        ("{{ a }}", False),
        ("{{ a if a is string else a | tojson }}", False),
    ],
)
def test_a_template_that_shows_everything_renders_as_in_transformers(render, arguments, as_object):
    text = '{"city":"Zürich", "n": [1]}'
    calls = "{% for c in m.tool_calls or [] %}{% set a = c.function.arguments %}{{ c.function.name }}"
    template = "{% for d in documents or [] %}{{ d.title }}:{{ d.text }}{% endfor %}" + each_message(
        "[{{ m.role }}]{{ m.content }}" + calls + arguments + "{% endfor %}"
    )
    documents = [{"title": "Lima", "text": "Mike"}]
    messages = [
        Message("system", "A"),
        Message("system", "B"),
        Message("assistant", "C", None, None, [ToolCall("a", "f", text)]),
    ]
    plain = [{"role": message.role, "content": message.content} for message in messages]
    plain[2]["tool_calls"] = [{"function": {"name": "f", "arguments": json.loads(text) if as_object else text}}]
    [expected], _ = render_jinja_template([plain], documents=documents, chat_template=template)
    assert render(template, Conversation(messages, documents=documents)) == expected


def test_a_call_that_was_cut_off_still_renders_with_a_template_that_iterates(render):
    calls = "{{ c.function.name }}{% for key, value in c.function.arguments | items %}{{ value }}{% endfor %}"
    template = each_message("{{ m.content }}{% for c in m.tool_calls or [] %}" + calls + "{% endfor %}")
    cut = Message("assistant", tool_calls=[ToolCall("a", "f", '{"path": "/tm')])
    assert render(template, Conversation([cut])) == 'f{"path": "/tm'


def test_a_custom_tools_grammar_is_shown_in_its_description(render):
    custom = {"function": {"name": "f", "input_grammar": {"syntax": "regex", "definition": "[0-9]+"}}}
    shown = json.loads(render(each_message(""), Conversation([], tools=[custom])))["function"]
    assert shown.keys() == {"name", "description"} and shown["description"].endswith("[0-9]+")


EFFORTS = (
    "{% if reasoning_effort | default('xhigh') not in ('low', 'medium', 'xhigh') %}{{ raise_exception('no') }}"
    "{% endif %}{{ reasoning_effort }}" + each_message(TURN)
)


def with_effort(effort):
    return Conversation([Message("user", "Hi")], template_variables={"reasoning_effort": effort})


@pytest.mark.parametrize(
    ("asked", "given"), [("minimal", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")]
)
def test_a_template_gets_the_nearest_effort_that_it_accepts(render, asked, given):
    assert render(EFFORTS, with_effort(asked)) == f"{given}[user]Hi"


def test_an_effort_that_is_on_no_scale_is_refused_with_those_that_the_template_has(render):
    with pytest.raises(RequestError, match="it has low, medium, xhigh") as refusal:
        render(EFFORTS, with_effort("utmost"))
    assert refusal.value.field == "reasoning_effort"


def test_media_that_a_system_message_may_not_hold_move_to_a_user_turn_and_nothing_else_changes():
    def refuses_media(conversation):
        if any(message.role == "system" for message in conversation.messages if Media in map(type, message.parts)):
            raise RequestError("no", "messages")
        return repr(conversation)

    system = Message("system", ["Alpha", Media("image", "file.png", "messages")])
    conversation = replace(AGENT, messages=[system, *AGENT.messages[3:5]])
    fitted = fit_to_template(conversation, refuses_media)
    assert fitted.messages == [replace(system, role="user"), *AGENT.messages[3:5]]
