"""A field that could change the reply is honoured, or gets a 400 that names it."""

import json

import pytest

from tests.entrypoints.api.dialects.test_dialects import CHAT_TOOLS, FUNCTION, HI

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
SMALLEST = {
    CHAT: {"messages": HI, "max_tokens": 1},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 1},
    RESPONSES: {"input": "Hi", "max_output_tokens": 1},
    MESSAGES: {"messages": HI, "max_tokens": 1},
    "/v1/messages/count_tokens": {"messages": HI},
    "/tokenize": {"messages": HI},
    "/detokenize": {"tokens": [1]},
}
GENERATING = [CHAT, COMPLETIONS, RESPONSES, MESSAGES]
TEXT_SOURCE = {"type": "text", "data": "Owls hunt."}


def user_says(part):
    return [{"role": "user", "content": [part]}]


REFUSED = [
    *((path, {"chat_template": "{{ 1 }}"}, "chat_template") for path in [*GENERATING, "/tokenize"]),
    *((path, {"repetition_detection": {"max_pattern_size": 3}}, "repetition_detection") for path in GENERATING),
    (CHAT, {"use_beam_search": True}, "use_beam_search"),
    (CHAT, {"length_penalty": 0}, "length_penalty"),
    (CHAT, {"kv_transfer_params": {"a": 1}}, "kv_transfer_params"),
    (CHAT, {"logprob_token_ids": [5]}, "logprob_token_ids"),
    (CHAT, {"web_search_options": {}}, "web_search_options"),
    (CHAT, {"n": 1000}, "n"),
    (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"guided_regex": "("}, "guided_regex"),
    (CHAT, {"structured_outputs": {"disable_any_whitespace": True}}, "structured_outputs"),
    (CHAT, {"media_io_kwargs": {"image": {}}}, "media_io_kwargs"),
    (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
    (CHAT, {"functions": [FUNCTION], "tools": CHAT_TOOLS}, "functions"),
    (CHAT, {"functions": [FUNCTION], "function_call": {"name": "other"}}, "function_call"),
    (CHAT, {"documents": [{"title": "Owls", "text": "They hunt."}]}, "documents"),
    (CHAT, {"messages": [{"role": "system", "content": "", "tools": CHAT_TOOLS}]}, "messages[0].tools"),
    (COMPLETIONS, {"best_of": 2}, "best_of"),
    (COMPLETIONS, {"suffix": "0"}, "suffix"),
    (COMPLETIONS, {"tools": CHAT_TOOLS}, "tools"),
    (COMPLETIONS, {"thinking_token_budget": 5}, "thinking_token_budget"),
    (RESPONSES, {"n": 2}, "n"),
    (RESPONSES, {"background": True}, "background"),
    (RESPONSES, {"context_management": [{"type": "compaction"}]}, "context_management"),
    (RESPONSES, {"reasoning": {"mode": "pro"}}, "reasoning.mode"),
    (RESPONSES, {"guided_regex": "a", "text": {"format": {"type": "json_object"}}}, "text.format"),
    (RESPONSES, {"tools": [{"type": "computer"}]}, "tools[0].type"),
    (RESPONSES, {"tools": [{"type": "file_search", "vector_store_ids": ["v"]}]}, "tools[0].type"),
    (RESPONSES, {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}, "tools[0].environment.type"),
    (RESPONSES, {"tools": [{"type": "shell"}, {"type": "function", "name": "shell"}]}, "tools[1]"),
    (RESPONSES, {"tools": [{"type": "shell"}], "max_tool_calls": 1}, "max_tool_calls"),
    (RESPONSES, {"tools": [{"type": "shell", "allowed_callers": ["programmatic"]}]}, "tools[0].allowed_callers"),
    (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
    (RESPONSES, {"input": [{"type": "computer_call_output", "call_id": "a"}]}, "input[0].type"),
    (RESPONSES, {"input": user_says({"type": "input_file", "file_id": "f"})}, "input[0].content[0].file_id"),
    (MESSAGES, {"mcp_servers": [{"type": "url", "name": "a"}]}, "mcp_servers"),
    (MESSAGES, {"output_config": {"task_budget": {"total": 9}}}, "output_config.task_budget"),
    (MESSAGES, {"tools": [{"type": "code_execution_20250825", "name": "code_execution"}]}, "tools[0].type"),
    (MESSAGES, {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management.edits[0].type"),
    (
        MESSAGES,
        {"messages": user_says({"type": "document", "source": TEXT_SOURCE, "citations": {"enabled": True}})},
        "messages[0].content[0].citations",
    ),
    ("/v1/messages/count_tokens", {"mcp_servers": [{"type": "url", "name": "a"}]}, "mcp_servers"),
    ("/tokenize", {"prompt": "Hi"}, "messages"),
    ("/detokenize", {"skip_special_tokens": True}, "skip_special_tokens"),
]


@pytest.mark.parametrize(("path", "fields", "name"), REFUSED, ids=[f"{path} {name}" for path, _, name in REFUSED])
def test_a_field_that_cannot_be_honoured_is_refused_by_name(k2, path, fields, name):
    response = k2.http.post(path, json=SMALLEST[path] | fields)
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(f"{name}: ")


@pytest.mark.parametrize("path", GENERATING)
def test_neutral_values_harmless_fields_and_unknown_ones_are_accepted(k2, path):
    neutral = {"n": 1, "best_of": 1, "length_penalty": 1.0, "use_beam_search": False, "vllm_xargs": {}, "tools": []}
    others = {"user": "u", "metadata": {"a": "b"}, "service_tier": "auto", "suffix": None, "a_clients_own_field": 1}
    assert k2.http.post(path, json=SMALLEST[path] | neutral | others).status_code == 200


@pytest.mark.parametrize("path", GENERATING)
def test_either_side_of_a_prompt_can_be_cut_off(k2, prompts, path):
    body = SMALLEST[path] | ({"prompt": "One two three four"} if path == COMPLETIONS else {})
    k2.http.post(path, json=body)
    for side in "right", "left":
        k2.http.post(path, json=body | {"truncate_prompt_tokens": 2, "truncation_side": side})
    whole, start, end = prompts
    assert whole.startswith(start) and whole.endswith(end) and len(start + end) < len(whole)


def test_the_options_of_structured_outputs_apply_to_response_format(k2, script):
    script(k2.engine, '</think>{\n"a": 1}<|im_end|>')
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    format = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    reply = k2.chat(messages=HI, response_format=format, structured_outputs={"disable_any_whitespace": True})
    text = reply.json()["choices"][0]["message"]["content"]
    assert json.loads(text) == {"a": 1} and "\n" not in text


def test_verbosity_is_asked_for_after_the_system_prompt(k2, prompts):
    k2.chat(messages=[{"role": "system", "content": "Be kind."}, *HI], max_tokens=1, verbosity="low")
    k2.http.post(RESPONSES, json=SMALLEST[RESPONSES] | {"instructions": "Be kind.", "text": {"verbosity": "low"}})
    assert prompts[0] == prompts[1]
    assert prompts[0].index("Be kind.") < prompts[0].index("brief") < prompts[0].index("Hi")


def test_every_system_message_and_part_reaches_the_prompt_in_order(k2, prompts):
    words = ["alpha", "beta", "gamma", "delta", "epsilon", "zeta"]

    def history(role, kind):
        parts = [{"type": kind, "text": word} for word in words[1:3]]
        turns = [(role, parts), ("user", words[3]), (role, words[4]), ("user", words[5])]
        return [{"role": role, "content": content} for role, content in turns]

    k2.chat(messages=[{"role": "system", "content": words[0]}, *history("developer", "text")], max_tokens=1)
    k2.client.responses.create(
        model="m", instructions=words[0], input=history("developer", "input_text"), max_output_tokens=1
    )
    k2.anthropic.messages.create(model="m", system=words[0], messages=history("system", "text"), max_tokens=1)
    assert len(prompts) == 3
    for prompt in prompts:
        assert sorted(words, key=prompt.index) == words


@pytest.mark.parametrize(("path", "key"), [(CHAT, "messages"), (RESPONSES, "input"), (MESSAGES, "messages")])
def test_too_many_parts_are_refused_before_any_is_read(k2, path, key):
    response = k2.http.post(path, json={key: [{"role": "user", "content": [{}] * 100_000}]})
    message = response.json()["error"]["message"]
    assert response.status_code == 400 and ("too long" in message or "maximum context length" in message)
