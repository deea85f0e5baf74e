import pytest

HI = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, "Hi<|end|><|turn|>assistant\n"),
        ({"add_generation_prompt": False}, "Hi<|end|>"),
        ({"continue_final_message": True}, "\nHi"),
    ],
)
def test_tokenize_and_detokenize(server, fields, ending):
    reply = server.http.post("/tokenize", json={"messages": HI, "return_token_strs": True} | fields).json()
    text = server.http.post("/detokenize", json={"tokens": reply["tokens"]}).json()["prompt"]
    assert text.endswith(ending) and text == "".join(reply["token_strs"])
    assert server.http.post("/tokenize", json={"prompt": text}).json() == reply | {"token_strs": None}


@pytest.mark.parametrize("path", ["/v1/messages/count_tokens", "/v1/responses/input_tokens"])
def test_a_count_leaves_room_for_the_reply_as_the_request_does(k2, path):
    context = k2.engine.memory.context_length
    text = "word " * context
    body = {"messages": [{"role": "user", "content": text}]} if "messages" in path else {"input": text}
    counted = k2.http.post(path, json=body | {"truncate_prompt_tokens": -1, "max_tokens": 48})
    assert counted.json()["input_tokens"] == context - 48


@pytest.mark.parametrize("cut", [{"truncate_prompt_tokens": keep} for keep in (0, 5, 10**6, -1)])
def test_a_count_is_what_the_same_request_reads(k2, cut):
    body = {"input": "word " * 20, "max_output_tokens": 1, "truncation_side": "right", "store": False} | cut
    counted = k2.http.post("/v1/responses/input_tokens", json=body).json()
    answered = k2.http.post("/v1/responses", json=body).json()
    if cut["truncate_prompt_tokens"] == 0:
        assert counted["error"] == answered["error"]
    else:
        assert counted["input_tokens"] == answered["usage"]["input_tokens"]
