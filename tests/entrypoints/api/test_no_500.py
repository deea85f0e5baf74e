"""Whatever a request holds, the answer is a reply or a 4xx."""

import copy

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from fixtures.samples import image_part, picture, user
from fixtures.servers import serving_here
from tests.entrypoints.api.dialects.test_dialects import ANTHROPIC_TOOLS, CHAT_TOOLS, RESPONSES_TOOLS, SCHEMA

pytestmark = pytest.mark.slow

QUICK = settings(suppress_health_check=list(HealthCheck), phases=[Phase.generate])

CALL = {"id": "a", "type": "function", "function": {"name": "run", "arguments": "{}"}}
VALID = {
    "/v1/chat/completions": {
        "messages": [
            *user("Hi", image_part(picture(9, 9), detail="low")),
            {"role": "assistant", "content": None, "reasoning": "Hm", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "a", "content": "ok"},
            {"role": "assistant", "refusal": "No", "function_call": CALL["function"]},
            {"role": "function", "name": "run", "content": "ok"},
        ],
        "tools": CHAT_TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "run"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "thinking": {"type": "disabled", "keep": "all"},
        "mm_processor_kwargs": {"max_pixels": 5000, "fps": 1},
        "media_io_kwargs": {"video": {"num_frames": 2}},
        "chat_template_kwargs": {"thinking": True},
    },
    "/tokenize": {"messages": user("Hi"), "functions": [CHAT_TOOLS[0]["function"]], "function_call": {"name": "run"}},
    "/v1/responses": {
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "summary": [{"text": "Hm"}]},
            {"type": "function_call", "call_id": "a", "name": "run", "namespace": "n", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "ok"},
            {"type": "shell_call", "call_id": "b", "action": {"commands": ["ls"]}},
            {"type": "shell_call_output", "call_id": "b", "output": [{"outcome": {"type": "timeout"}}]},
        ],
        "tools": [
            *RESPONSES_TOOLS,
            {"type": "custom", "name": "c", "format": {"type": "grammar", "syntax": "regex", "definition": "x"}},
            {"type": "shell"},
        ],
        "truncation": "auto",
        "tool_choice": {"type": "function", "name": "run"},
        "reasoning": {"effort": "low"},
        "text": {"format": {"type": "json_object"}},
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm"},
                    {"type": "tool_use", "id": "a", "name": "run", "input": {}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {
                        "type": "tool_result",
                        "tool_use_id": "a",
                        "content": [{"type": "document", "source": {"type": "text", "data": "ok"}}],
                    }
                ],
            },
        ],
        "tools": ANTHROPIC_TOOLS,
        "tool_choice": {"type": "tool", "name": "run"},
        "thinking": {"type": "enabled", "budget_tokens": 2},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    },
}
ODD_VALUES = [None, True, -1, 1e308, 10**30, "", "x", [], [[]], {}, {"type": []}]


@pytest.fixture(scope="module")
def server(kimi_k2):
    """It may fetch from no real host, whatever URL is made up."""
    with serving_here(kimi_k2, max_model_len=800, max_n=2, allowed_media_domains=("nowhere.invalid",)) as server:
        yield server


def places(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [place for key, child in children for place in [(*path, key), *places(child, (*path, key))]]


@pytest.mark.parametrize("path", VALID)
def test_an_odd_value_in_each_place_of_a_valid_request(server, path):
    short = {"max_tokens": 1, "max_output_tokens": 1}
    assert server.http.post(path, json=VALID[path] | short).status_code == 200
    failures = []
    for *route, last in places(VALID[path]):
        for odd in ODD_VALUES:
            owner = request = copy.deepcopy(VALID[path]) | short
            for key in route:
                owner = owner[key]
            owner[last] = odd
            if server.http.post(path, json=request).status_code >= 500:
                failures.append((*route, last, odd))
    assert not failures


def test_requests_drawn_from_the_openapi_document(server):
    schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) >= 14

    @settings(QUICK, max_examples=150)
    @given(
        st.one_of(
            [
                operation.as_strategy(generation_mode=mode)
                for operation in operations
                for mode in schemathesis.GenerationMode
            ]
        )
    )
    def send(case):
        assert case.call(base_url=server.url).status_code < 500

    send()
