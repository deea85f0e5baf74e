"""Runs examples/retrieval.py against one `moonlet serve` with three real models."""

import runpy
import signal
from pathlib import Path

import psutil
import pytest

from fixtures.servers import serving
from fixtures.waiting import eventually

pytestmark = pytest.mark.slow

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "retrieval.py"))


@pytest.fixture(scope="module")
def server():
    with serving([EXAMPLE["CHAT"], EXAMPLE["EMBEDDER"], EXAMPLE["RERANKER"]], "--no-weight-cache") as server:
        yield server
        children = psutil.Process(server.process.pid).children(recursive=True)
        server.process.terminate()
        assert server.process.wait() == -signal.SIGTERM
        eventually(lambda: not any(map(is_alive, children)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("client", ["with_langchain", "with_ollama"])
def test_the_app_finds_the_note_and_answers_from_it(server, client):
    note, answer = EXAMPLE[client](server.url, "none", EXAMPLE["NOTES"], "When does the library close on Saturdays?")
    assert note == "On Saturdays the library closes at noon."
    assert "noon" in answer


def test_the_listing_counts_the_parameters_that_the_model_cards_give(server):
    sizes = [model["details"]["parameter_size"] for model in server.http.get("/api/tags").json()["models"]]
    assert [float(size.removesuffix("M")) for size in sizes] == pytest.approx([135, 22.7, 22.7], rel=0.02)


def test_ollamas_embeddings_are_openais_and_are_cut_only_on_request(server):
    def embed(text, **fields):
        return server.http.post("/api/embed", json={"model": EXAMPLE["EMBEDDER"], "input": text, **fields})

    expected = server.client.embeddings.create(model=EXAMPLE["EMBEDDER"], input="A cat.").data[0].embedding
    assert embed("A cat.").json()["embeddings"] == [pytest.approx(expected, abs=1e-6)]
    older = server.http.post("/api/embeddings", json={"model": EXAMPLE["EMBEDDER"], "prompt": "A cat."})
    assert older.json()["embedding"] == pytest.approx(expected, abs=1e-6)
    assert embed("word " * 600).status_code == 400
    assert embed("word " * 600, truncate=True).json()["prompt_eval_count"] == 256  # the model card's limit
