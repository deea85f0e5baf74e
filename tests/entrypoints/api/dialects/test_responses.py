"""The tools that run on the client, reasoning, truncation and keep-alives, held to the SDK's own types."""

import json
import re
from functools import partial

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from moonlet.entrypoints.api.dialects.blocks import BlockTranslator
from tests.entrypoints.api.dialects.test_dialects import FUNCTION, HI, calling

EVENT = TypeAdapter(ResponseStreamEvent)
RUN = {"type": "function", "strict": False, **FUNCTION}


def calling_with(name, arguments):
    call = f"<|tool_call_begin|>functions.{name}:0<|tool_call_argument_begin|>{json.dumps(arguments)}<|tool_call_end|>"
    return f"</think><|tool_calls_section_begin|>{call}<|tool_calls_section_end|><|im_end|>"


def whole(server, **request):
    response = server.client.responses.create(model="m", **request)
    Response.model_validate(response.to_dict())
    return response


def events_of(server, **request):
    raw = [event.to_dict() for event in server.client.responses.create(model="m", stream=True, **request)]
    assert [event["sequence_number"] for event in raw] == list(range(len(raw)))
    return [EVENT.validate_python(event) for event in raw]


def streamed(server, **request):
    events_of(server, **request)
    with server.client.responses.stream(model="m", **request) as stream:
        return stream.get_final_response()


SHELL_OUTPUT = [
    {"stdout": "a.txt", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}},
    {"stdout": "", "stderr": "slow disk", "outcome": {"type": "timeout"}},
]
BUILT_INS = [
    (
        "shell",
        {"commands": ["ls", "du"], "timeout_ms": 900},
        "action",
        {"output": SHELL_OUTPUT},
        ["Exit code: 0", "a.txt", "Timed out", "slow disk"],
    ),
    ("local_shell", {"command": ["ls", "-l"], "env": {"A": "b"}}, "action", {"output": "a.txt"}, ["a.txt"]),
    (
        "apply_patch",
        {"type": "update_file", "path": "a.txt", "diff": "@@\n-a\n+b\n"},
        "operation",
        {"status": "failed", "output": "no such line"},
        ["Error", "no such line"],
    ),
]


@pytest.mark.parametrize("create", [whole, streamed])
@pytest.mark.parametrize(("tool", "arguments", "key", "result", "shown"), BUILT_INS, ids=[row[0] for row in BUILT_INS])
def test_a_built_in_tool_makes_a_round_trip(k2, script, prompts, create, tool, arguments, key, result, shown):
    script(k2.engine, calling_with(tool, arguments))
    first = create(k2, input="Hi", tools=[{"type": tool}])
    [call] = [item.to_dict() for item in first.output]
    assert call["type"] == f"{tool}_call" and arguments.items() <= call[key].items()

    result = result | {"type": f"{tool}_call_output", "id" if tool == "local_shell" else "call_id": call["call_id"]}
    whole(k2, input=[*HI, call, result], tools=[{"type": tool}], max_output_tokens=1)
    whole(k2, input=[result], previous_response_id=first.id, tools=[{"type": tool}], max_output_tokens=1)
    assert prompts[-1] == prompts[-2]
    assert json.loads(re.search(rf"functions.{tool}:0 (.*?)<\|im_end", prompts[-1])[1]) == arguments
    assert all(text in prompts[-1].partition(f"[functions.{tool}:0]")[2] for text in shown)


def test_a_built_in_tool_can_be_required_and_half_a_patch_is_never_offered(k2, script):
    script(k2.engine, calling_with("apply_patch", {"type": "delete_file", "path": "a b c d e f", "diff": ""}))
    request = {"input": "Hi", "tools": [RUN, {"type": "apply_patch"}], "tool_choice": {"type": "apply_patch"}}
    response = whole(k2, **request)
    assert response.output[0].operation.to_dict() == {"type": "delete_file", "path": "a b c d e f"}
    cut = events_of(k2, **request, max_output_tokens=response.usage.output_tokens - 12)[-1].response
    assert [(item.type, item.status) for item in cut.output] == [("function_call", "incomplete")]


def test_a_deferred_tool_is_shown_once_the_client_has_found_it(k2, script, prompts):
    script(k2.engine, calling_with("tool_search", {"query": "runner"}))
    tools = [RUN | {"defer_loading": True}, {"type": "tool_search", "execution": "client"}]
    first = whole(k2, input="Hi", tools=tools)
    [call] = first.output
    assert (call.type, call.execution, call.arguments) == ("tool_search_call", "client", {"query": "runner"})
    found = {"type": "tool_search_output", "execution": "client", "call_id": call.call_id, "tools": tools[:1]}
    whole(k2, input=[found], previous_response_id=first.id, tools=tools, max_output_tokens=1)
    assert ["Runs it." in prompt for prompt in prompts] == [False, True]


def test_a_custom_tools_grammar_holds(k2, script):
    script(k2.engine, calling(("code", "not digits")))
    tool = {
        "type": "custom",
        "name": "code",
        "format": {"type": "grammar", "syntax": "regex", "definition": "[0-9]{3}"},
    }
    response = whole(k2, input="Hi", tools=[tool], parallel_tool_calls=False, max_output_tokens=60)
    assert re.fullmatch("[0-9]{3}", response.output[-1].input)


@pytest.mark.parametrize("create", [whole, streamed])
def test_reasoning_comes_as_a_summary_and_returns_in_encrypted_content(k2, script, prompts, create):
    script(k2.engine, "Owls hunt.</think>Yes.<|im_end|>")
    response = create(k2, input="Hi", reasoning={"summary": "auto"}, include=["reasoning.encrypted_content"])
    reasoning, message = response.output
    assert reasoning.summary[0].text == "Owls hunt."
    replayed = {"type": "reasoning", "summary": [], "encrypted_content": reasoning.encrypted_content}
    history = [*HI, replayed, {"role": "assistant", "content": message.content[0].text}, *HI]
    whole(k2, input=history, max_output_tokens=1)
    whole(k2, input=history, max_output_tokens=1, reasoning={"context": "current_turn"})
    assert "<think>Owls hunt.</think>Yes." in prompts[-2] and "Owls" not in prompts[-1]


def test_reasoning_that_is_left_out_adds_no_logprobs_to_the_text(k2, script):
    script(k2.engine, "Owls hunt.</think>Yes.<|im_end|>")
    [message] = whole(k2, input="Hi", top_logprobs=1, extra_body={"include_reasoning": False}).output
    assert "".join(each.token for each in message.content[0].logprobs) == "Yes."


def test_truncation_drops_the_oldest_turns_and_keeps_the_instructions(k2, prompts):
    turns = [{"role": role, "content": f"Turn {n}: {'z ' * 150}"} for n in range(20) for role in ("user", "assistant")]
    create = partial(whole, k2, instructions="Be kind.", input=[*turns, *HI], max_output_tokens=1)
    with pytest.raises(openai.BadRequestError, match="context"):
        create()
    response = create(truncation="auto")
    kept = [int(number) for number in re.findall(r"Turn (\d+)", prompts[0])]
    assert kept == [n for n in range(kept[0], 20) for _ in range(2)] and "Be kind." in prompts[0]
    assert response.usage.input_tokens > k2.engine.memory.context_length / 2


def test_keep_alives_are_events_that_carry_the_response_so_far(k2, script, monkeypatch):
    step = BlockTranslator.step
    monkeypatch.setattr(BlockTranslator, "step", lambda self, *args: [self.keep_alive(), *step(self, *args)])
    script(k2.engine, calling(("run", "ls")))
    assert streamed(k2, input="Hi", tools=[RUN]).output_text == "On it."

    events = events_of(k2, input="Hi", tools=[RUN])
    assert [event.type for event in events].count("response.created") == 1
    text = ""
    for event in events:
        if event.type == "response.output_text.delta":
            text += event.delta
        elif event.type == "response.in_progress":
            assert event.response.output_text == text
    assert sum(event.type == "response.in_progress" for event in events) == events[-1].response.usage.output_tokens


def test_what_codex_sends_by_default(k2, script, prompts):
    patch = "*** Begin Patch\\n*** Delete File: a.txt\\n*** End Patch"
    script(k2.engine, calling(("apply_patch", patch)))
    grammar = 'start: "*** Begin Patch\\n" ("*** Delete File: " /(.+)/ "\\n")+ "*** End Patch"'
    tools = [
        RUN,
        {
            "type": "custom",
            "name": "apply_patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": grammar},
        },
        {"type": "web_search", "external_web_access": False},
    ]
    response = streamed(
        k2,
        instructions="You are an agent.",
        input=[
            {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "No network."}]},
            *HI,
        ],
        tools=tools,
        tool_choice="auto",
        parallel_tool_calls=False,
        reasoning={"effort": None, "summary": "auto"},
        store=False,
        include=["reasoning.encrypted_content"],
        prompt_cache_key="thread",
        extra_body={"client_metadata": {"a": "b"}},
    )
    assert response.output[-1].input == patch.replace("\\n", "\n")
    assert [tool.type for tool in response.tools] == ["function", "custom"]
