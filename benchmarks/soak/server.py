"""Many clients at once on a miniature, with disconnects, bad media and a cache small enough to force preemption."""

import argparse
import operator
import random
import re
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from benchmarks.machine import launched, moonlet
from fixtures import miniatures
from fixtures.samples import data_url, image_part, picture, user

PATH = "/v1/chat/completions"
FLAGS = ["--max-model-len", "256", "--kv-cache-memory-bytes", "400k", "--max-open-requests", "240", "-sc", "ngram"]
REPORTED = "num_preemptions_total", "kv_cache_usage_perc", "num_requests_running", "generation_tokens_total"


def questions(count: int) -> list[dict]:
    rng = random.Random(0)
    return [
        {
            "messages": user(
                *[image_part(picture(40, 40, n), detail="low")] * (n % 3 == 0), "the name " * rng.randint(1, 20)
            ),
            "max_tokens": rng.randint(1, 40),
            "temperature": 0,
            "ignore_eos": True,
        }
        for n in range(count)
    ]


def outcome(http: httpx.Client, rng: random.Random, question: dict, answer: str) -> str:
    """Anything in capitals is a failure."""
    kind = rng.choices(["whole", "left stream", "left whole", "bad media"], [7, 1, 1, 1])[0]
    try:
        if kind == "left stream":
            with http.stream("POST", PATH, json=question | {"stream": True, "max_tokens": 200}) as response:
                next(response.iter_lines())
        elif kind == "bad media":
            response = http.post(
                PATH, json={"messages": user({"type": "image_url", "image_url": {"url": data_url(b"junk")}})}
            )
        else:
            response = http.post(PATH, json=question, timeout=0.02 if kind == "left whole" else 120)
    except httpx.TimeoutException:
        return kind if kind == "left whole" else "HUNG"
    if response.status_code == 503 and "retry-after" in response.headers:
        time.sleep(float(response.headers["retry-after"]))
        return "overloaded"
    if response.status_code == 500 and (replica := re.search(r"Replica (\d) has stopped, and will", response.text)):
        return f"died with replica {replica[1]}"
    if response.status_code != (400 if kind == "bad media" else 200):
        return f"STATUS {response.status_code}"
    return "OTHER ANSWER" if kind == "whole" and response.json()["choices"][0]["message"]["content"] != answer else kind


def by_engine(http: httpx.Client, name: str, label: str = "") -> list[float]:
    return [
        float(value) for value in re.findall(rf"^vllm:{name}\{{.*{label}.*\}} (.*)", http.get("/metrics").text, re.M)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--kill-replica", action="store_true", help="serve two replicas, and kill one after a fifth")
    args = parser.parse_args()
    flags = FLAGS + ["--data-parallel-size", "2"] * args.kill_replica

    with (
        tempfile.TemporaryDirectory() as folder,
        launched(moonlet(str(miniatures.smolvlm(Path(folder))), *flags)) as server,
    ):
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        http = httpx.Client(base_url=server.client.url, timeout=120, limits=limits, trust_env=False)
        asked = questions(60)
        answers = [http.post(PATH, json=question).json()["choices"][0]["message"]["content"] for question in asked]

        def send(number: int) -> str:
            return outcome(http, random.Random(number), asked[number % 60], answers[number % 60])

        outcomes, memory = Counter(), []
        with ThreadPoolExecutor(args.clients) as pool:
            for done, result in enumerate(pool.map(send, range(args.requests)), 1):
                outcomes[result] += 1
                if done % (args.requests // 5) == 0:
                    memory.append(psutil.Process(server.pid).memory_info().rss >> 20)
                if args.kill_replica and done == args.requests // 5:
                    psutil.Process(server.pid).children()[0].kill()
                if done == args.requests // 5 * 4:
                    late = by_engine(http, "generation_tokens_total")
        time.sleep(1)
        metrics = {name: by_engine(http, name) for name in REPORTED}
        errors = by_engine(http, "request_success_total", '"error"')

    print(dict(outcomes), f"\nRSS in MiB after each fifth: {memory}")
    print(metrics | {"errors": errors})
    # Only the killed replica may have errors, and by the last fifth all must be at work.
    failing = [f"died with replica {engine}" for engine, count in enumerate(errors) if count]
    contained = len(failing) == args.kill_replica and all(name in failing for name in outcomes if "died" in name)
    working = all(map(operator.gt, metrics["generation_tokens_total"], late))
    if any(name.isupper() for name in outcomes) or any(metrics["kv_cache_usage_perc"]) or not (contained and working):
        raise SystemExit("The soak failed.")


if __name__ == "__main__":
    main()
