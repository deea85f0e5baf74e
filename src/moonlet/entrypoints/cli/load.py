"""The load generator: streamed chat requests that time any OpenAI-compatible server."""

import base64
import io
import json
import math
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import httpx
import numpy as np
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from moonlet.common.errors import MoonletError

Json = dict[str, Any]

# Common words, which are one token each in the usual vocabularies.
_WORDS = """about after again air also animal answer around back before book both call change city come could country
day down earth end even every eye family find first food form found give good great hand head help here high home house
just keep kind know land large last learn letter life light line little live long look make mean most move much name
near need never next night number often only open other over own page paper part people picture place plant play point
read right river run same school sea second set show side small sound start state story study take tell thing think
time tree turn under want water well word work world write year"""


@dataclass(frozen=True)
class RequestTiming:
    text: str
    arrivals: Sequence[float]  # when each chunk with tokens came, in seconds after the request
    ended: float
    prompt_tokens: int
    output_tokens: int

    @property
    def time_per_token(self) -> float:
        """The mean for the tokens after the first, or 0 if there are none."""
        return (self.ended - self.arrivals[0]) / (self.output_tokens - 1) if self.output_tokens > 1 else 0

    def meets(self, latency: str, milliseconds: float) -> bool:
        seconds = {"ttft": self.arrivals[0], "tpot": self.time_per_token, "e2el": self.ended}
        return 1000 * seconds[latency] <= milliseconds


@dataclass(frozen=True)
class Report:
    timings: Sequence[RequestTiming]
    failures: Sequence[str]
    seconds: float

    def goodput(self, limits: Sequence[tuple[str, float]]) -> float:
        """Returns how many requests a second kept within the limits, each a latency's name and milliseconds."""
        return sum(all(timing.meets(*limit) for limit in limits) for timing in self.timings) / self.seconds

    def figures(self) -> Json:
        first_token_times = [timing.arrivals[0] for timing in self.timings]
        request_times = [timing.ended for timing in self.timings]
        gaps = [later - earlier for timing in self.timings for earlier, later in pairwise(timing.arrivals)]
        token_times = [timing.time_per_token for timing in self.timings if timing.output_tokens > 1]
        prompt = sum(timing.prompt_tokens for timing in self.timings)
        output = sum(timing.output_tokens for timing in self.timings)
        return {
            "requests": len(self.timings),
            "failed": len(self.failures),
            "seconds": self.seconds,
            "prompt_tokens": prompt,
            "output_tokens": output,
            "requests_per_second": len(self.timings) / self.seconds,
            "output_tokens_per_second": output / self.seconds,
            "total_tokens_per_second": (prompt + output) / self.seconds,
            "time_to_first_token_ms": _statistics(first_token_times),
            "time_per_output_token_ms": _statistics(token_times),
            "inter_token_latency_ms": _statistics(gaps),
            "request_latency_ms": _statistics(request_times),
        }


class Client:
    """A client of the chat route. The prompts that it makes are random, so that they miss the prefix cache."""

    def __init__(
        self,
        url: str,
        model: str | None = None,
        key: str | None = None,
        ignore_eos: bool = True,
        seed: int | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> None:
        url = (url if "://" in url else f"http://{url}").rstrip("/")
        self.url = url.removesuffix("/chat/completions").removesuffix("/v1")
        self._model = model
        self._random = random.Random(seed)
        self._extras = {**({"ignore_eos": True} if ignore_eos else {}), **(extras or {})}
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        # llama.cpp closes a connection after a stream without saying so, and the next request on it would be lost.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        timeout = httpx.Timeout(3600, connect=10)
        # The environment's proxy is not used, because it would be measured too.
        self._http = httpx.Client(
            headers=headers, timeout=timeout, limits=limits, trust_env=False, verify=httpx.create_ssl_context()
        )

    def words(self, role: str, count: int) -> Json:
        return {"role": role, "content": " ".join(self._random.choices(_WORDS.split(), k=count))}

    def prompt(self, words: int, picture: tuple[int, int] | None = None) -> list[Json]:
        """A text prompt has its own system message, because the template's default would be a shared prefix."""
        if picture is None:
            return [self.words("system", max(1, words - 8)), self.words("user", min(8, words))]
        noise = Image.frombytes("RGB", (64, 48), self._random.randbytes(64 * 48 * 3))
        file = io.BytesIO()
        noise.resize(picture).save(file, "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        text = self.words("user", words)["content"]
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
        return [{"role": "user", "content": content}]

    def chunks(self, body: Json) -> Iterator[Json]:
        """Sends one chat request, and yields the chunks of its stream."""
        try:
            if not self._model:
                self._model = self._default_model()
            body = {"model": self._model, "stream": True} | body
            finished = False
            with self._http.stream("POST", f"{self.url}/v1/chat/completions", json=body) as response:
                for line in _checked(response).iter_lines():
                    data = line.removeprefix("data:").strip()
                    if not line.startswith("data:") or data == "[DONE]":
                        continue
                    chunk = json.loads(data)
                    if chunk.get("error"):
                        raise MoonletError(f"The server failed in the middle of a reply: {chunk['error']}")
                    if any(choice.get("finish_reason") for choice in chunk.get("choices") or ()):
                        finished = True
                    yield chunk
            if not finished:
                raise ValueError("its stream ended without a finish_reason")
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
            raise MoonletError(f"{self.url} did not answer as an OpenAI-compatible server does ({error}).") from None

    def _default_model(self) -> str:
        """A server with several models may list an embedder first. Other servers than moonlet give no `task`."""
        cards = _checked(self._http.get(f"{self.url}/v1/models")).json()["data"]
        generating = [card for card in cards if "task" not in card or card["task"] == "generate"]
        return str((generating or cards)[0]["id"])

    def chat(self, messages: Sequence[Json], tokens: int) -> RequestTiming:
        body = {"messages": messages, "max_tokens": tokens, "temperature": 0, "stream_options": {"include_usage": True}}
        text = ""
        arrivals: list[float] = []
        usage: dict[str, int] = {}
        start = time.perf_counter()
        for chunk in self.chunks(body | self._extras):
            usage = chunk.get("usage") or usage
            for choice in chunk.get("choices") or ():
                delta = choice.get("delta") or {}
                text += delta.get("content") or ""
                has_token = any(delta.get(key) for key in ("content", "reasoning", "reasoning_content", "tool_calls"))
                if has_token or (choice.get("finish_reason") and not arrivals):
                    arrivals.append(time.perf_counter() - start)
        ended = time.perf_counter() - start
        return RequestTiming(
            text, arrivals, ended, usage.get("prompt_tokens", 0), usage.get("completion_tokens", len(arrivals))
        )

    def drafts(self) -> tuple[float, float]:
        """Returns how many tokens the server has drafted and accepted so far, if it has vLLM's metrics."""
        totals = {}
        try:
            for family in text_string_to_metric_families(self._http.get(f"{self.url}/metrics").text):
                totals[family.name] = sum(sample.value for sample in family.samples if sample.name.endswith("_total"))
        except (httpx.HTTPError, ValueError):
            return 0, 0
        return totals.get("vllm:spec_decode_num_draft_tokens", 0), totals.get("vllm:spec_decode_num_accepted_tokens", 0)

    def load(
        self, prompts: Sequence[Sequence[Json]], tokens: int | Sequence[int], concurrency: int, rate: float = math.inf
    ) -> Report:
        """`tokens` is the length of every reply, or of each. `rate` is how many requests arrive in a second."""

        def arriving() -> Iterator[Sequence[Json]]:
            for messages in prompts:
                time.sleep(self._random.expovariate(rate))
                yield messages

        def attempt(messages: Sequence[Json], length: int) -> RequestTiming | str:
            try:
                return self.chat(messages, length)
            except MoonletError as error:
                return str(error)

        lengths = [tokens] * len(prompts) if isinstance(tokens, int) else tokens
        start = time.perf_counter()
        pool = ThreadPoolExecutor(concurrency)
        try:
            results = list(pool.map(attempt, arriving(), lengths))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        timings = [each for each in results if isinstance(each, RequestTiming)]
        failures = [each for each in results if isinstance(each, str)]
        return Report(timings, failures, time.perf_counter() - start)


def _checked(response: httpx.Response) -> httpx.Response:
    if not response.is_success:
        raise MoonletError(
            f"The server answered {response.status_code}: {response.read()[:300].decode(errors='replace')}"
        )
    return response


def _statistics(seconds: Sequence[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    values = np.array(seconds) * 1000
    return {"mean": float(values.mean())} | {f"p{share}": float(np.percentile(values, share)) for share in (50, 90, 99)}
