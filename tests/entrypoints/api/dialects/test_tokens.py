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
