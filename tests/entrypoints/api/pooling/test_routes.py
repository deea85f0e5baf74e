"""The pooling routes, against `transformers`."""

import base64
import json

import numpy as np
import openai
import pytest
import torch
import torch.nn.functional as F
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from fixtures.pooling import TEXTS, encoder, run_encoder, write_modules
from fixtures.servers import serving_here

TOO_LONG = "a " * 200


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    model, tokenizer = encoder(folder)
    write_modules(folder, ("Pooling", {"pooling_mode": "mean"}), ("Normalize", None), prompts={"query": "q: "})
    tokenizer.enable_truncation(128)
    with serving_here(folder, dtype="float32") as server:
        server.tokens = lambda text: tokenizer.encode(text).ids
        server.wanted = lambda text, size=None: F.normalize(
            run_encoder(model, tokenizer.encode(text)).mean(0)[:size], dim=0
        ).numpy()
        yield server


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    model, tokenizer = encoder(folder, "BertForSequenceClassification", id2label={0: "relevant"})
    with serving_here(folder, dtype="float32") as server:
        server.wanted = lambda *texts: run_encoder(model, tokenizer.encode(*texts)).sigmoid().item()
        yield server


def post(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def close(got, wanted, tolerance=2e-5):
    np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance)


def test_the_openai_client_with_texts_token_ids_and_dimensions(embedder):
    create = embedder.client.embeddings.create
    ids = [embedder.tokens(text) for text in TEXTS]
    for reply in create(model="m", input=TEXTS), create(model="m", input=ids, encoding_format="float"):
        close([item.embedding for item in reply.data], [embedder.wanted(text) for text in TEXTS])
        assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))
    close(create(model="m", input=ids[0], dimensions=7).data[0].embedding, embedder.wanted(TEXTS[0], 7))
    assert post(embedder, "/tokenize", prompt=TEXTS[0])["tokens"] == ids[0]


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [({"input_type": "search_query"}, "q: "), ({"prompt_name": "document"}, ""), ({"instruction": "z "}, "z ")],
)
def test_prompts(embedder, fields, prompt):
    close(post(embedder, "/pooling", input="x", **fields)["data"][0]["data"], embedder.wanted(f"{prompt}x"))


def test_ids_in_langchains_form_need_the_models_special_tokens(embedder):
    create = embedder.client.embeddings.create
    with pytest.raises(openai.BadRequestError, match=r"input\[1\].*check_embedding_ctx_length=False"):
        create(model="m", input=[embedder.tokens("a"), [9, 8, 7]])
    meant = create(model="m", input=[[9, 8, 7]], extra_body={"add_special_tokens": False})
    for reply in create(model="m", input=[9, 8, 7]), create(model="m", input=[[9, 8, 7]], encoding_format="float"):
        close(reply.data[0].embedding, meant.data[0].embedding)
    assert create(model="m", input=[embedder.tokens("a b c")[:3]]).usage.total_tokens == 3  # The client has cut them.


def test_the_bodies_that_litellm_sends(embedder, reranker):
    reply = post(embedder, "/v1/embeddings", model="m", input=["a"], dimensions=5, encoding_format=None, user="u")
    close(reply["data"][0]["embedding"], embedder.wanted("a", 5))
    cuts = {"max_tokens_per_doc": 1, "max_tokens_per_query": 2, "truncate_prompt_tokens": -1}
    fields = {"top_n": 1, "rank_fields": ["text"], "return_documents": True, "truncation_side": "right", **cuts}
    reply = post(reranker, "/v1/rerank", model="m", query="a", documents=[{"text": "b c"}], **fields)
    [result] = reply["results"]
    assert (result["index"], result["document"]["text"], reply["usage"]["total_tokens"]) == (0, "b c", 5)
    close(result["relevance_score"], reranker.wanted("a", "b"))


def test_a_realtime_session_is_refused_before_it_opens(embedder):
    with pytest.raises(InvalidStatus) as refusal:
        connect(str(embedder.http.base_url.copy_with(scheme="ws", path="/v1/realtime")))
    assert refusal.value.response.status_code == 400 and b"cannot generate text" in refusal.value.response.body


def test_a_cut_keeps_the_special_tokens_of_a_text_and_of_token_ids(embedder):
    ids = post(embedder, "/tokenize", prompt=TOO_LONG)["tokens"]
    for item in post(embedder, "/v1/embeddings", input=[TOO_LONG, ids], truncate_prompt_tokens=-1)["data"]:
        close(item["embedding"], embedder.wanted(TOO_LONG))
    reply = post(embedder, "/v1/embeddings", input="a b c", truncate_prompt_tokens=4, truncation_side="left")
    close(reply["data"][0]["embedding"], embedder.wanted("b c"))


def test_binary_forms(embedder):
    wanted = embedder.wanted("x")
    body = {"input": ["y", "x"], "encoding_format": "base64", "embed_dtype": "float16", "endianness": "big"}
    close(
        np.frombuffer(base64.b64decode(post(embedder, "/v1/embeddings", **body)["data"][1]["embedding"]), ">f2"),
        wanted,
        3e-4,
    )
    response = embedder.http.post(
        "/pooling", json={"input": ["y", "x"], "encoding_format": "bytes", "embed_dtype": "bfloat16"}
    )
    place = json.loads(response.headers["metadata"])["data"][1]
    values = torch.frombuffer(bytearray(response.content[place["start"] : place["end"]]), dtype=torch.bfloat16)
    close(values.float().view(place["shape"]), wanted, 2e-3)


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_reranking(reranker, path):
    documents = [*TEXTS[:3], {"text": TEXTS[3]}]
    wanted = sorted(((reranker.wanted("a name", text), text) for text in TEXTS), reverse=True)
    results = post(reranker, path, query="a name", documents=documents, top_n=3)["results"]
    assert [(TEXTS[each["index"]], each["document"]["text"]) for each in results] == [(t, t) for _, t in wanted[:3]]
    close([each["relevance_score"] for each in results], [score for score, _ in wanted[:3]])


def test_scores_and_classes(reranker, embedder):
    pairs = post(reranker, "/score", text_1=["a", "b c d"], text_2=["e f g", "h"], max_tokens_per_doc=2)["data"]
    close([item["score"] for item in pairs], [reranker.wanted("a", "e f"), reranker.wanted("b c d", "h")])
    cosines = post(embedder, "/v1/score", queries="a", documents=["b", "c"])["data"]
    close([item["score"] for item in cosines], [embedder.wanted("q: a") @ embedder.wanted(text) for text in "bc"])
    [item] = post(reranker, "/classify", input="a")["data"]
    assert (item["label"], item["num_classes"]) == ("relevant", 1)
    close(item["probs"], [reranker.wanted("a")])


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/embeddings", {"input": ["a", TOO_LONG]}, "input[1]: This model's maximum context length is 128"),
        ("/v1/embeddings", {"input": "a" * 1_000_001, "truncate_prompt_tokens": -1}, "--max-prompt-chars"),
        ("/v1/embeddings", {"input": [""] * 600_000}, "--request-memory-bytes"),
        ("/v1/embeddings", {"input": []}, "input: is empty"),
        ("/v1/embeddings", {"input": [[]]}, "input[0]: is empty"),
        ("/v1/embeddings", {"input": ["a", None]}, "input[1]: must be a string"),
        ("/v1/embeddings", {"input": [[5, 256]]}, "check_embedding_ctx_length"),
        ("/v1/embeddings", {"input": "a", "dimensions": 49}, "dimensions: must be at most 48"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "dimensions: must be a whole number"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "would leave nothing"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "sts"}, "no prompt 'sts'"),
        ("/v1/embeddings", {"messages": [{"role": "user", "content": "a"}]}, "no chat template"),
        ("/score", {"queries": ["a", "b"], "documents": ["a", "b", "c"]}, "queries: has 2 entries"),
        ("/score", {"queries": "a", "text_2": "b"}, "exactly one of these pairs"),
        ("/rerank", {"query": "a", "documents": ["a", 3]}, "documents[1]: must be a string"),
        ("/rerank", {"query": "a", "documents": [{"content": [{"type": "image", "url": "a"}]}]}, "not image"),
        ("/classify", {"input": "a"}, "cannot classify texts"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "cannot generate text"),
        ("/v1/completions", {"prompt": "a"}, "cannot generate text"),
        ("/v1/responses", {"input": "a"}, "cannot generate text"),
        ("/v1/messages", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}, "cannot generate text"),
    ],
)
def test_refusals(embedder, path, body, message):
    response = embedder.http.post(path, json={"model": "m"} | body)
    assert response.status_code == 400 and message in response.json()["error"]["message"], response.text


def test_a_model_that_generates_refuses_to_pool(server):
    for path in "/v1/embeddings", "/pooling", "/classify", "/rerank":
        response = server.http.post(path, json={"input": "a", "query": "a", "documents": ["b"]})
        assert response.status_code == 400 and "it can only generate text" in response.text


def test_metrics_count_each_input(reranker):
    def count(name):
        return sum(
            float(line.split()[-1]) for line in reranker.http.get("/metrics").text.splitlines() if line.startswith(name)
        )

    names = "vllm:prompt_tokens_total", "vllm:request_success_total"
    before = np.array([count(name) for name in names])
    post(reranker, "/score", queries="a", documents=["b", "c d"])
    assert list([count(name) for name in names] - before) == [5 + 6, 2]
