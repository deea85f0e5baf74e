"""Three real models under a memory limit that holds two: mixed requests from many clients, and the time to reload.

    python -m benchmarks.soak.several_models

Resident memory is the sum of RSS over the server and all its children, so pages that they share count in each.
"""

import argparse
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil

from fixtures.servers import serving

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["The ferry leaves from pier four.", "On Saturdays the library closes at noon.", "Rye bread keeps well."]
HELLO = [{"role": "user", "content": "Hello"}]
REQUESTS = [
    ("/v1/chat/completions", {"model": CHAT, "messages": HELLO, "max_tokens": 4}),
    ("/api/chat", {"model": CHAT, "messages": HELLO, "options": {"num_predict": 4}}),
    ("/v1/embeddings", {"model": EMBEDDER, "input": TEXTS}),
    ("/api/embed", {"model": EMBEDDER, "input": TEXTS}),
    ("/v1/rerank", {"model": RERANKER, "query": "When does it close?", "documents": TEXTS}),
    ("/v2/rerank", {"model": RERANKER, "query": "Where is the boat?", "documents": TEXTS}),
]


def resident_bytes(server: psutil.Process) -> int:
    total = 0
    for process in server, *server.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def loaded(http: httpx.Client) -> list[str]:
    return [model["name"] for model in http.get("/api/ps").json()["models"]]


def outcome(http: httpx.Client, path: str, body: dict) -> str:
    response = http.post(path, json=body, timeout=600)
    return "answered" if response.is_success and '"error"' not in response.text else response.text[:200]


def mixed_requests(http: httpx.Client, server: psutil.Process, count: int, clients: int, limit: float) -> bool:
    peak_bytes = 0
    most_loaded = 0
    finished = threading.Event()

    def watch() -> None:
        nonlocal peak_bytes, most_loaded
        while not finished.wait(0.1):
            peak_bytes = max(peak_bytes, resident_bytes(server))
            most_loaded = max(most_loaded, len(loaded(http)))

    watcher = threading.Thread(target=watch)
    watcher.start()
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        requests = random.Random(0).choices(REQUESTS, k=count)
        outcomes = Counter(pool.map(lambda request: outcome(http, *request), requests))
    seconds = time.perf_counter() - started
    finished.set()
    watcher.join()

    metrics = http.get("/metrics").text.splitlines()
    loads = sum(float(line.split()[-1]) for line in metrics if line.startswith("moonlet:model_loads_total"))
    print(f"{count} requests from {clients} clients in {seconds:.0f} s, with {loads:.0f} loads: {dict(outcomes)}")
    print(f"At most {most_loaded} models were loaded, in {peak_bytes / 1e9:.2f} GB of the limit of {limit:g} GB.")
    return outcomes["answered"] == count and most_loaded == 2 and peak_bytes <= limit * 1e9


def reload_seconds(http: httpx.Client, path: str, body: dict) -> float:
    """From sending a request for a model that is not loaded to the end of its reply."""
    http.post("/api/generate", json={"model": body["model"], "keep_alive": 0}).raise_for_status()
    time.sleep(1)  # so that unloading is not measured
    assert body["model"] not in loaded(http)
    started = time.perf_counter()
    http.post(path, json=body).raise_for_status()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--reloads", type=int, default=3, help="for each model")
    parser.add_argument("--limit", type=float, default=3.5, help="in GB")
    arguments = parser.parse_args()

    flags = ["--memory-limit", f"{arguments.limit}GB", "--log-level", "warning"]
    with (
        tempfile.TemporaryDirectory() as cache,
        serving([CHAT, EMBEDDER, RERANKER], *flags, "--weight-cache-dir", cache) as server,
    ):
        print(server.summary)
        passed = True
        if arguments.requests:
            process = psutil.Process(server.process.pid)
            passed = mixed_requests(server.http, process, arguments.requests, arguments.clients, arguments.limit)
        for path, body in REQUESTS[::2] if arguments.reloads else ():
            times = [reload_seconds(server.http, path, body) for _ in range(arguments.reloads)]
            print(f"{body['model']} answers again in {statistics.median(times):.2f} s, at most {max(times):.2f} s.")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
