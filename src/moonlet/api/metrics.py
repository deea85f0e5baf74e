"""Prometheus metrics, under the names that dashboards and routers know from vLLM."""

import time
from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from moonlet.budget import MemoryBudget
from moonlet.chat.events import Event, Finish, Start, Token
from moonlet.engine.engine import Engine

_SECONDS = [digit * 10.0**power for power in range(-3, 4) for digit in (1, 2.5, 5)]
_TOKENS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]

_COUNTERS = {
    "prompt_tokens": "Prompt tokens read.",
    "generation_tokens": "Tokens generated.",
    "prefix_cache_queries": "Prompt tokens looked up in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens found in the prefix cache.",
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token.",
    "inter_token_latency_seconds": "Between the tokens of a reply.",
    "e2e_request_latency_seconds": "From arrival to the end.",
    "request_queue_time_seconds": "From arrival to the first step.",
    "request_prefill_time_seconds": "From the first step to the first token.",
    "request_decode_time_seconds": "From the first token to the end.",
    "request_prompt_tokens": "Tokens in a prompt.",
    "request_generation_tokens": "Tokens in a reply.",
}


class Metrics(Collector):
    def __init__(self, engine: Engine, model: str, budget: MemoryBudget) -> None:
        self._engine, self._model, self._budget = engine, model, budget
        registry = self._registry = CollectorRegistry()
        registry.register(self)
        self._counters = {
            name: Counter(f"vllm:{name}", text, ["model_name"], registry=registry).labels(model)
            for name, text in _COUNTERS.items()
        }
        self._histograms = {
            name: Histogram(
                f"vllm:{name}",
                text,
                ["model_name"],
                registry=registry,
                buckets=_TOKENS if "tokens" in name else _SECONDS,
            ).labels(model)
            for name, text in _HISTOGRAMS.items()
        }
        self._finished = Counter(
            "vllm:request_success", "Replies finished.", ["model_name", "finished_reason"], registry=registry
        )
        for reason in "stop", "length":
            self._finished.labels(model, reason)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def watch(self, scheduled_at: Callable[[], float]) -> Callable[[Sequence[Event]], None]:
        """Call this as a reply is submitted, and the result with each of its steps."""
        arrived = first = last = time.monotonic()

        def observe(**values: float) -> None:
            for name, value in values.items():
                self._histograms[name].observe(value)

        def on_step(events: Sequence[Event]) -> None:
            nonlocal first, last
            now = time.monotonic()
            for event in events:
                if isinstance(event, Start):
                    first, started = now, scheduled_at()
                    self._counters["prompt_tokens"].inc(len(event.prompt_token_ids))
                    self._counters["prefix_cache_queries"].inc(len(event.prompt_token_ids))
                    self._counters["prefix_cache_hits"].inc(event.cached_tokens)
                    observe(time_to_first_token_seconds=now - arrived, request_queue_time_seconds=started - arrived)
                    observe(request_prefill_time_seconds=now - started)
                elif isinstance(event, Token):
                    self._counters["generation_tokens"].inc()
                    if now != first:
                        observe(inter_token_latency_seconds=now - last)
                    last = now
                elif isinstance(event, Finish):
                    self._finished.labels(self._model, "length" if event.reason == "length" else "stop").inc()
                    observe(e2e_request_latency_seconds=now - arrived, request_decode_time_seconds=now - first)
                    observe(request_prompt_tokens=event.usage.prompt_tokens)
                    observe(request_generation_tokens=event.usage.completion_tokens)

        return on_step

    def collect(self) -> Iterator[Metric]:
        """What the engine counts for itself, read when it is asked for."""
        stats, limits = self._engine.outputs.stats, self._engine.info.limits
        media = self._engine.prompter.expansions.cache
        waiting = stats.waiting + self._budget.waiting
        verified, accepted = stats.drafts
        readings = [
            (GaugeMetricFamily, "num_requests_running", "Requests that hold cache pages.", stats.running),
            (GaugeMetricFamily, "num_requests_waiting", "Requests that wait for the model or for memory.", waiting),
            (GaugeMetricFamily, "kv_cache_usage_perc", "Share of the cache in use, 0 to 1.", stats.cache_usage),
            (CounterMetricFamily, "num_preemptions", "Requests that gave up their pages.", stats.preemptions),
            (CounterMetricFamily, "mm_cache_queries", "Media looked up among the prepared.", media.queries),
            (CounterMetricFamily, "mm_cache_hits", "Media found among the prepared.", media.hits),
            (CounterMetricFamily, "spec_decode_num_drafts", "Drafts verified.", sum(verified[:1])),
            (CounterMetricFamily, "spec_decode_num_draft_tokens", "Tokens drafted.", sum(verified)),
            (CounterMetricFamily, "spec_decode_num_verified_tokens", "Drafted tokens verified.", sum(verified)),
            (CounterMetricFamily, "spec_decode_num_accepted_tokens", "Drafted tokens accepted.", sum(accepted)),
        ]
        for kind, name, text, value in readings:
            metric = kind(f"vllm:{name}", text, labels=["model_name"])
            metric.add_metric([self._model], value)
            yield metric

        for outcome, counts in stats.drafts._asdict().items():
            text, labels = f"Tokens {outcome} at each position of a draft.", ["model_name", "position"]
            by_position = CounterMetricFamily(f"vllm:spec_decode_num_{outcome}_tokens_per_pos", text, labels=labels)
            for position, count in enumerate(counts):
                by_position.add_metric([self._model, str(position)], count)
            yield by_position

        config = {
            "block_size": limits.page_size,
            "num_gpu_blocks": limits.pages,
            "enable_prefix_caching": limits.prefix_caching,
        }
        info = GaugeMetricFamily("vllm:cache_config_info", "The cache's settings.", labels=["model_name", *config])
        info.add_metric([self._model, *map(str, config.values())], 1)
        yield info
