"""Ollama's embedding routes. The miniature reads 128 tokens: one for each letter here, and two special ones."""

import pytest

from fixtures.pooling import encoder
from fixtures.servers import serving_here

TOO_LONG = "a " * 200


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    encoder(folder)
    with serving_here(folder, dtype="float32") as server:
        yield server


def test_a_text_is_cut_to_num_ctx_on_request(server):
    def embed(text, **fields):
        return server.http.post("/api/embed", json={"input": text, **fields}).json()

    assert embed("a b c d", truncate=True, options={"num_ctx": 4})["embeddings"] == embed("a b")["embeddings"]
    assert embed("a b", options={"num_ctx": 4, "temperature": 0.8})["prompt_eval_count"] == 4
    assert embed(TOO_LONG, truncate=True, options={"num_ctx": 8192})["prompt_eval_count"] == 128


@pytest.mark.parametrize(
    ("path", "body", "field", "cause"),
    [
        ("/api/embed", {"input": ["a", TOO_LONG]}, "input[1]", '202 tokens. Shorten it, or send "truncate": true'),
        ("/api/embeddings", {"prompt": TOO_LONG}, "prompt", '"truncate": true to /api/embed'),
        ("/api/embed", {"input": ["a", "a b c"], "options": {"num_ctx": 4}}, "input[1]", "options.num_ctx"),
        ("/api/embed", {"input": "a", "truncate": True, "options": {"num_ctx": 2}}, "options.num_ctx", "nothing"),
    ],
)
def test_a_refusal_names_ollamas_fields(server, path, body, field, cause):
    response = server.http.post(path, json=body)
    message = response.json()["error"]
    assert response.status_code == 400 and message.startswith(f"{field}: ") and cause in message
    assert "truncate_prompt_tokens" not in message
