"""Prometheus metrics, under the names that dashboards and routers know from vLLM."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from http import HTTPMethod

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from moonlet.engine.engine import Engine
from moonlet.engine.messages import CoreInfo, Stats
from moonlet.engine.replies import Replies
from moonlet.entrypoints.api.record import Record
from moonlet.inputs.budget import MemoryBudget
from moonlet.inputs.chat.events import Event, Finish, Start, Token

_SECONDS = [digit * 10.0**power for power in range(-3, 4) for digit in (1, 2.5, 5)]
_TOKENS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]

_COUNTERS = {
    "prompt_tokens": "Prompt tokens read.",
    "prompt_tokens_cached": "Prompt tokens that were not computed again.",
    "generation_tokens": "Tokens generated.",
    "prefix_cache_queries": "Prompt tokens looked up in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens found in the prefix cache.",
    "external_prefix_cache_queries": "Prompt tokens looked up in its slower tiers.",
    "external_prefix_cache_hits": "Prompt tokens found in its slower tiers.",
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token.",
    "inter_token_latency_seconds": "Between the tokens of a reply.",
    "e2e_request_latency_seconds": "From arrival to the end.",
    "request_queue_time_seconds": "From arrival to the first step.",
    "request_prefill_time_seconds": "From the first step to the first token.",
    "request_decode_time_seconds": "From the first token to the end.",
    "request_inference_time_seconds": "From the first step to the end.",
    "request_time_per_output_token_seconds": "A reply's mean time for each token after the first.",
    "request_prompt_tokens": "Tokens in a prompt.",
    "request_generation_tokens": "Tokens in a reply.",
    "request_max_num_generation_tokens": "Tokens in the longest reply to a request.",
    "request_params_max_tokens": "Tokens that a reply may have.",
    "request_params_n": "Replies asked for.",
}
_PROBES = ("/health", "/ping", "/metrics", "/load", "/version")
_PARAMETERS = ("n", "max_tokens", "temperature", "top_p", "top_k", "seed", "priority")
_LABELS = ("model_name", "engine")

# A family's kind, name and text, a value, and the labels that it has beyond the usual.
_Reading = tuple[type[GaugeMetricFamily | CounterMetricFamily], str, str, float, Mapping[str, object]]


@dataclass
class _Series:
    """Of one engine."""

    counters: dict[str, Counter]
    histograms: dict[str, Histogram]
    finished: dict[str, Counter]  # by reason
    cached: dict[str, Counter]  # by source

    def observe(self, **values: float) -> None:
        for name, value in values.items():
            self.histograms[name].observe(value)


class Metrics(Collector):
    def __init__(self, engine: Engine, model: str, budget: MemoryBudget) -> None:
        self._engine, self._model, self._budget = engine, model, budget
        registry = self._registry = CollectorRegistry()
        registry.register(self)
        counters = {name: Counter(f"vllm:{name}", text, _LABELS, registry=registry) for name, text in _COUNTERS.items()}
        histograms = {
            name: Histogram(
                f"vllm:{name}", text, _LABELS, registry=registry, buckets=_SECONDS if "seconds" in name else _TOKENS
            )
            for name, text in _HISTOGRAMS.items()
        }
        finished = Counter("vllm:request_success", "Replies ended.", [*_LABELS, "finished_reason"], registry=registry)
        cached = Counter(
            "vllm:prompt_tokens_cached_by_source", "Cached tokens by tier.", [*_LABELS, "source"], registry=registry
        )
        self.series = [
            _Series(
                {name: counter.labels(model, number) for name, counter in counters.items()},
                {name: histogram.labels(model, number) for name, histogram in histograms.items()},
                {reason: finished.labels(model, number, reason) for reason in ("stop", "length", "abort", "error")},
                {source: cached.labels(model, number, source) for source in ("device", "host", "disk")},
            )
            for number in range(engine.settings.parallel.data_parallel_size)
        ]
        labels = ["model_name", "method", "handler"]
        self._http_count = Counter("http_requests", "HTTP requests.", [*labels, "status"], registry=registry)
        self._http_seconds = Histogram(
            "http_request_duration_seconds", "From arrival to the end.", labels, registry=registry, buckets=_SECONDS
        )

    @property
    def offloads(self) -> bool:
        return any(stats.offloaded for _, stats in self._engine.cores)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def count_http(self, record: Record, route: str) -> None:
        """No label is the client's to choose, or it could make series without end."""
        if route not in _PROBES:
            method = record.method if record.method in HTTPMethod.__members__ else "other"
            self._http_count.labels(self._model, method, route, f"{record.status // 100}xx").inc()
            self._http_seconds.labels(self._model, method, route).observe(record.ended - record.arrived)

    def collect(self) -> Iterator[Metric]:
        """What the engines count for themselves, read when it is asked for."""
        families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}
        for number, (info, stats) in enumerate(self._engine.cores):
            for kind, name, text, value, labels in self._readings(info, stats, first=number == 0):
                family = families.setdefault(name, kind(f"vllm:{name}", text, labels=[*_LABELS, *labels]))
                family.add_metric([self._model, str(number), *map(str, labels.values())], value)
        return iter(families.values())

    def _readings(self, info: CoreInfo, stats: Stats, first: bool) -> Iterator[_Reading]:
        """What happens before a request has an engine counts for the first."""
        media, limits = self._engine.prompter.expansions.cache, info.limits
        waiting = stats.waiting + self._budget.waiting * first
        verified, accepted = stats.drafts
        readings = [
            (GaugeMetricFamily, "num_requests_running", "Requests that hold cache pages.", stats.running),
            (GaugeMetricFamily, "num_requests_waiting", "Requests that wait for the model or for memory.", waiting),
            (GaugeMetricFamily, "kv_cache_usage_perc", "Share of the cache in use, 0 to 1.", stats.cache_usage),
            (CounterMetricFamily, "num_preemptions", "Requests that gave up their pages.", stats.preemptions),
            (CounterMetricFamily, "mm_cache_queries", "Media looked up among the prepared.", media.queries * first),
            (CounterMetricFamily, "mm_cache_hits", "Media found among the prepared.", media.hits * first),
            (CounterMetricFamily, "spec_decode_num_drafts", "Drafts verified.", sum(verified[:1])),
            (CounterMetricFamily, "spec_decode_num_draft_tokens", "Tokens drafted.", sum(verified)),
            (CounterMetricFamily, "spec_decode_num_verified_tokens", "Drafted tokens verified.", sum(verified)),
            (CounterMetricFamily, "spec_decode_num_accepted_tokens", "Drafted tokens accepted.", sum(accepted)),
        ]
        yield from ((*reading, {}) for reading in readings)

        for outcome, counts in stats.drafts._asdict().items():
            name, text = f"spec_decode_num_{outcome}_tokens_per_pos", f"Tokens {outcome} at each position of a draft."
            for position, count in enumerate(counts):
                yield CounterMetricFamily, name, text, count, {"position": position}

        for source, (hits, size) in stats.experts.items():
            yield CounterMetricFamily, "expert_hits", "Experts that steps took from each tier.", hits, {"tier": source}
            yield CounterMetricFamily, "expert_bytes", "Bytes of those experts.", size, {"tier": source}

        for tier, (loaded, stored) in stats.offloaded.items():
            yield CounterMetricFamily, "kv_offload_load_bytes", "Bytes of pages read.", loaded, {"tier": tier}
            yield CounterMetricFamily, "kv_offload_store_bytes", "Bytes of pages written.", stored, {"tier": tier}

        config = {
            "block_size": limits.page_size,
            "num_gpu_blocks": limits.pages,
            "enable_prefix_caching": limits.prefix_caching,
        }
        yield GaugeMetricFamily, "cache_config_info", "The cache's settings.", 1, config


@dataclass
class _Times:
    scheduled: float
    first: float
    last: float


class Watch:
    """Follows a request's replies from when they are submitted, for the metrics and for its record."""

    def __init__(self, metrics: Metrics, replies: Replies, record: Record) -> None:
        self._metrics, self._replies, self._record, self._arrived = metrics, replies, record, time.monotonic()
        self._times: dict[int, _Times] = {}
        self._open, self._longest = {*range(len(replies))}, 0
        for request in replies.requests:
            record.parameters = {name: getattr(request.params, name) for name in _PARAMETERS} | {"n": request.n}

    def step(self, index: int, events: Sequence[Event]) -> None:
        now, series = time.monotonic(), self._series(index)
        for event in events:
            if isinstance(event, Token):
                series.counters["generation_tokens"].inc()
                self._record.completion_tokens += 1
                if now != (times := self._times[index]).first:
                    series.observe(inter_token_latency_seconds=now - times.last)
                times.last = now
            elif isinstance(event, Start):
                self._times[index] = _Times(self._replies.scheduled_at(index), now, now)
                self._started(series, event, self._times[index])
                self._count_hits(series, event, self._replies.fetched(index))
            elif isinstance(event, Finish):
                self._open.remove(index)
                self._finished(series, event, self._times.pop(index), now)

    def end(self, outcome: str) -> None:
        """`outcome` is that of the replies that have not finished."""
        index = 0
        for request in self._replies.requests:
            series, index = self._series(index), index + request.n
            series.observe(request_params_n=request.n, request_params_max_tokens=request.params.max_tokens or 0)
        for index in self._open:
            self._series(index).finished[outcome].inc()
            self._record.finish_reasons.add(outcome)
        if self._replies and not self._open:
            self._series(0).observe(request_max_num_generation_tokens=self._longest)

    def _series(self, index: int) -> _Series:
        return self._metrics.series[self._replies.engine_of(index)]

    def _started(self, series: _Series, start: Start, times: _Times) -> None:
        record, prompt, cached = self._record, len(start.prompt_token_ids), start.cached_tokens
        record.scheduled, record.first_token = record.scheduled or times.scheduled, record.first_token or times.first
        record.prompt_tokens, record.cached_tokens = record.prompt_tokens + prompt, record.cached_tokens + cached
        series.observe(
            time_to_first_token_seconds=times.first - self._arrived,
            request_queue_time_seconds=times.scheduled - self._arrived,
            request_prefill_time_seconds=times.first - times.scheduled,
        )

    def _count_hits(self, series: _Series, start: Start, fetched: Mapping[str, int]) -> None:
        prompt, cached = len(start.prompt_token_ids), start.cached_tokens
        local = cached - sum(fetched.values())
        counts = {
            "prompt_tokens": prompt,
            "prompt_tokens_cached": cached,
            "prefix_cache_queries": prompt,
            "prefix_cache_hits": local,
            "external_prefix_cache_queries": (prompt - local) * self._metrics.offloads,
            "external_prefix_cache_hits": cached - local,
        }
        for name, count in counts.items():
            series.counters[name].inc(count)
        for source, count in {"device": local, **fetched}.items():
            series.cached[source].inc(count)

    def _finished(self, series: _Series, finish: Finish, times: _Times, now: float) -> None:
        tokens = finish.usage.completion_tokens
        self._longest = max(self._longest, tokens)
        self._record.finish_reasons.add(finish.reason)
        series.finished["length" if finish.reason == "length" else "stop"].inc()
        series.observe(
            e2e_request_latency_seconds=now - self._arrived,
            request_inference_time_seconds=now - times.scheduled,
            request_decode_time_seconds=now - times.first,
            request_time_per_output_token_seconds=(times.last - times.first) / max(1, tokens - 1),
            request_prompt_tokens=finish.usage.prompt_tokens,
            request_generation_tokens=tokens,
        )
