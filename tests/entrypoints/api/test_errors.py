import pytest

from fixtures.samples import user
from fixtures.servers import serving_here
from moonlet.common.errors import RequestError, prompt_too_long
from moonlet.entrypoints.api.errors import ApiError

TOO_MANY_TOKENS = "word " * 200
TOO_MANY_CHARACTERS = "word " * 2000


@pytest.fixture(scope="module")
def server(llama):
    with serving_here(llama, max_model_len=64, max_prompt_chars=5000) as server:
        yield server


@pytest.mark.parametrize("text", [TOO_MANY_TOKENS, TOO_MANY_CHARACTERS], ids=["tokens", "characters"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_full_context_has_openais_code_and_the_routes_own_param(server, text, stream):
    routes = [
        ("/v1/chat/completions", "messages", user(text)),
        ("/v1/completions", "prompt", text),
        ("/v1/responses", "input", text),
    ]
    for path, param, prompt in routes:
        response = server.http.post(path, json={param: prompt, "stream": stream})
        error = response.json()["error"]
        assert (response.status_code, error["code"], error["param"]) == (400, "context_length_exceeded", param)
        assert error["message"].startswith(f"{param}: This model's maximum context length is 64 tokens")


def test_a_full_context_has_anthropics_wording_on_messages(server):
    messages = user(TOO_MANY_TOKENS)
    tokens = server.anthropic.messages.count_tokens(model="m", messages=messages).input_tokens
    response = server.http.post("/v1/messages", json={"messages": messages, "max_tokens": 1})
    assert response.status_code == 400
    message = f"prompt is too long: {tokens} tokens > 64 maximum"
    assert response.json()["error"] == {"type": "invalid_request_error", "message": message}


@pytest.mark.parametrize(
    ("size", "numbers"),
    [
        ({"tokens": 64}, "64 tokens > 63"),
        ({"characters": 4000}, "1000 tokens > 64"),
        ({"characters": 9}, "65 tokens > 64"),
    ],
)
def test_anthropics_first_number_is_always_the_larger(size, numbers):
    error = ApiError.of(prompt_too_long(64, "too much", "messages", **size))
    assert error.anthropic()["error"]["message"] == f"prompt is too long: {numbers} maximum"


def test_codex_learns_of_a_full_context_from_its_stream(server):
    headers = {"originator": "codex_cli_rs"}
    stream = server.client.responses.create(model="m", input=TOO_MANY_TOKENS, stream=True, extra_headers=headers)
    created, failed = stream
    assert (created.type, failed.type) == ("response.created", "response.failed")
    assert failed.response.error.code == "context_length_exceeded"


def test_a_code_is_a_string_or_null(server):
    assert server.chat(messages=user("Hi"), temperature=-1).json()["error"]["code"] is None
    assert server.chat(messages=user("Hi"), model="x").json()["error"]["code"] == "model_not_found"


def test_a_detail_reaches_the_client_but_not_the_log():
    error = ApiError.of(RequestError("cannot be rendered", detail="bad text: my secret").at("tools"))
    assert error.message == "tools: cannot be rendered: bad text: my secret"
    assert error.log_message == "tools: cannot be rendered"
