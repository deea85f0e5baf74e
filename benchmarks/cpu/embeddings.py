"""Embeds 2,000 sentences of mixed length with all-MiniLM-L6-v2, in moonlet and in its peers, taking turns.

moonlet and llama.cpp are measured through HTTP. sentence-transformers and ONNX Runtime compute in float32 in this
process, and are not among moonlet's dependencies: install them, or put them on PYTHONPATH. GGUF is llama.cpp's
conversion of the model.
"""

import argparse
import base64
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from statistics import median
from typing import Any

import httpx
import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from sentence_transformers import SentenceTransformer

from benchmarks.cpu.sentences import sentences
from benchmarks.machine import THREADS, moonlet, processor, with_spread

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
TEXTS_IN_A_REQUEST = 250
TEXTS_IN_A_BATCH = 32  # the default of sentence-transformers

Embedder = Callable[[Sequence[str]], NDArray[Any]]


@contextmanager
def served(command: list[str]) -> Iterator[Embedder]:
    """Two requests are open at a time. They ask for base64, as OpenAI's client does."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client,
        ThreadPoolExecutor(2) as threads,
    ):

        def request(texts: Sequence[str]) -> list[NDArray[Any]]:
            reply = client.post("/v1/embeddings", json={"model": "m", "input": texts, "encoding_format": "base64"})
            items = reply.raise_for_status().json()["data"]
            return [np.frombuffer(base64.b64decode(item["embedding"]), np.float32) for item in items]

        def embed(texts: Sequence[str]) -> NDArray[Any]:
            parts = [texts[start : start + TEXTS_IN_A_REQUEST] for start in range(0, len(texts), TEXTS_IN_A_REQUEST)]
            return np.concatenate(list(threads.map(request, parts)))

        try:
            while process.poll() is None:
                with suppress(httpx.HTTPError):
                    request(["Ready?"])
                    break
                time.sleep(0.1)
            yield embed
        finally:
            if process.poll() is not None:
                log.seek(0)
                print(f"{command[0]} has ended: {log.read()[-2000:].decode(errors='replace')}", file=sys.stderr)
            process.terminate()


def onnx_embedder(tokenizer: Any) -> Embedder:
    """Texts are sorted by their tokens, so that a batch has as little padding as it can."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, "onnx/model.onnx"), options)

    def embed(texts: Sequence[str]) -> NDArray[Any]:
        rows = tokenizer(list(texts)).input_ids
        order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
        sums = []
        for start in range(0, len(order), TEXTS_IN_A_BATCH):
            batch = [rows[index] for index in order[start : start + TEXTS_IN_A_BATCH]]
            ids = np.array([row + [0] * (len(batch[-1]) - len(row)) for row in batch])
            mask = (ids != 0).astype(np.int64)
            states = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[0]
            sums.append(np.einsum("bth,bt->bh", states, mask.astype(np.float32)))
        return normalized(np.concatenate(sums)[np.argsort(order)])

    return embed


def normalized(vectors: NDArray[Any]) -> NDArray[Any]:
    vectors = vectors.astype(np.float64)
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-cpp", nargs=2, metavar=("LLAMA_SERVER", "GGUF"))
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    args, flags = parser.parse_known_args()

    torch.set_num_threads(THREADS)
    library = SentenceTransformer(MODEL, device="cpu")
    # llama.cpp cannot cut a text at the model's limit, so all texts are within it.
    candidates = sentences(2 * args.count)
    lengths = dict(zip(candidates, map(len, library.tokenizer(candidates).input_ids), strict=True))
    texts = [text for text in candidates if lengths[text] <= library.max_seq_length][: args.count]
    tokens = [lengths[text] for text in texts]

    with ExitStack() as servers:
        embedders = {
            "moonlet": servers.enter_context(served(moonlet(MODEL, *flags))),
            "sentence-transformers": library.encode,
            "ONNX Runtime": onnx_embedder(library.tokenizer),
        }
        if args.llama_cpp:
            program, gguf = args.llama_cpp
            sizes = ["-np", "16", "-c", "8192", "-b", "512", "-ub", "512"]
            command = [program, "-m", gguf, "-a", "m", "--embeddings", "-t", str(THREADS), *sizes]
            embedders["llama.cpp"] = servers.enter_context(served(command))
        seconds: dict[str, list[float]] = {name: [] for name in embedders}
        vectors = {}
        for embed in embedders.values():
            embed(texts[:TEXTS_IN_A_BATCH])
        for _ in range(args.rounds):
            for name, embed in embedders.items():
                start = time.perf_counter()
                vectors[name] = embed(texts)
                seconds[name].append(time.perf_counter() - start)

    print(f"{processor()}\n{len(texts):,} texts of {min(tokens)} to {max(tokens)} tokens, {sum(tokens):,} in all\n")
    print("| | Seconds | moonlet is this many times as fast | Least cosine |\n|---|---|---|---|")
    exact = normalized(vectors["sentence-transformers"])
    for name, times in seconds.items():
        ratios = [theirs / ours for theirs, ours in zip(times, seconds["moonlet"], strict=True)]
        cosine = (normalized(vectors[name]) * exact).sum(1).min()
        print(f"| {name} | {median(times):.2f} | {with_spread(ratios, '.2f')} | {cosine:.7f} |")


if __name__ == "__main__":
    main()
