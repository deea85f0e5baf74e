"""Streamed chat requests that time any OpenAI-compatible server. Prompts are random, so only `agent` meets a cache."""

import base64
import io
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import httpx
import numpy as np
from PIL import Image

# Common words, which are one token each in the usual vocabularies.
WORDS = [
    "about",
    "after",
    "again",
    "air",
    "also",
    "animal",
    "answer",
    "around",
    "back",
    "before",
    "book",
    "both",
    "call",
    "change",
    "city",
    "come",
    "could",
    "country",
    "day",
    "down",
    "earth",
    "end",
    "even",
    "every",
    "eye",
    "family",
    "find",
    "first",
    "food",
    "form",
    "found",
    "give",
    "good",
    "great",
    "hand",
    "head",
    "help",
    "here",
    "high",
    "home",
    "house",
    "just",
    "keep",
    "kind",
    "know",
    "land",
    "large",
    "last",
    "learn",
    "letter",
    "life",
    "light",
    "line",
    "little",
    "live",
    "long",
    "look",
    "make",
    "mean",
    "most",
    "move",
    "much",
    "name",
    "near",
    "need",
    "never",
    "next",
    "night",
    "number",
    "often",
    "only",
    "open",
    "other",
    "over",
    "own",
    "page",
    "paper",
    "part",
    "people",
    "picture",
    "place",
    "plant",
    "play",
    "point",
    "read",
    "right",
    "river",
    "run",
    "same",
    "school",
    "sea",
    "second",
    "set",
    "show",
    "side",
    "small",
    "sound",
    "start",
    "state",
    "story",
    "study",
    "take",
    "tell",
    "thing",
    "think",
    "time",
    "tree",
    "turn",
    "under",
    "want",
    "water",
    "well",
    "word",
    "work",
    "world",
    "write",
    "year",
]


@dataclass(frozen=True)
class Timing:
    text: str
    first: float  # seconds to the first token
    last: float
    prompt_tokens: int


@dataclass
class Client:
    url: str
    rng: random.Random

    def words(self, role: str, count: int) -> dict:
        return {"role": role, "content": " ".join(self.rng.choices(WORDS, k=count))}

    def prompt(self, words: int) -> list[dict]:
        """It has a system message of its own, or the template's would be a shared prefix."""
        return [self.words("system", words - 8), self.words("user", 8)]

    def chat(self, messages: list[dict], tokens: int) -> Timing:
        body = {"model": "m", "messages": messages, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        text, stamps, usage = "", [], {}
        with httpx.Client(timeout=1800, trust_env=False, verify=False) as http:  # no TLS set-up inside the timing
            start = time.perf_counter()
            with http.stream("POST", f"{self.url}/v1/chat/completions", json=body) as response:
                for line in response.raise_for_status().iter_lines():
                    chunk = json.loads(line[5:]) if line.startswith("data: {") else {}
                    usage = chunk.get("usage") or usage
                    for choice in chunk.get("choices", []):
                        if (piece := choice["delta"].get("content") or "") or choice.get("finish_reason"):
                            text += piece
                            stamps.append(time.perf_counter() - start)
        if usage.get("completion_tokens") != tokens:
            raise RuntimeError(f"asked for {tokens} tokens, got {usage}")
        return Timing(text, stamps[0], stamps[-1], usage["prompt_tokens"])


def decode(client: Client) -> float:
    """One stream: tokens a second after the first of 128."""
    timing = client.chat(client.prompt(16), 128)
    return 127 / (timing.last - timing.first)


def prefill(client: Client, words: int = 1008) -> float:
    """Prompt tokens a second, on about 1,024."""
    timing = client.chat(client.prompt(words), 1)
    return timing.prompt_tokens / timing.first


def batch(client: Client, streams: int = 16) -> float:
    """16 streams of about 128 tokens in and 64 out: output tokens a second over the whole run."""
    prompts, start = [client.prompt(112) for _ in range(streams)], time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        list(pool.map(lambda messages: client.chat(messages, 64), prompts))
    return streams * 64 / (time.perf_counter() - start)


def agent(client: Client) -> float:
    """Seconds to the first token of a second turn, after about 2,000 tokens. The best of three."""
    history = client.prompt(1984)
    history.append({"role": "assistant", "content": client.chat(history, 8).text})
    return min(client.chat([*history, client.words("user", 32)], 1).first for _ in range(3))


def photo(client: Client, size: tuple[int, int]) -> dict:
    noise = np.random.default_rng(client.rng.getrandbits(32)).integers(0, 256, (48, 64, 3), dtype=np.uint8)
    Image.fromarray(noise).resize(size).save(file := io.BytesIO(), "PNG")
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }


def image(client: Client, size: tuple[int, int] = (1024, 768)) -> float:
    """Seconds to the first token about one picture."""
    return client.chat(
        [{"role": "user", "content": [photo(client, size), {"type": "text", "text": "Describe it."}]}], 1
    ).first


WORKLOADS = {workload.__name__: workload for workload in (decode, prefill, batch, agent, image)}
IN_SECONDS = {"agent", "image"}
