"""Prometheus metrics, under the names that dashboards and routers know from vLLM."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from http import HTTPMethod
from typing import NamedTuple, Protocol

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from moonlet.engine.engine import Engine
from moonlet.engine.messages import CoreInfo, Stats
from moonlet.entrypoints.api.record import RequestRecord
from moonlet.entrypoints.api.token_metrics import TokenSeries, token_families

_SECOND_BUCKETS = [digit * 10.0**power for power in range(-3, 4) for digit in (1, 2.5, 5)]
_TOKEN_BUCKETS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]

_COUNTERS = {
    "prompt_tokens": "Prompt tokens read.",
    "prompt_tokens_cached": "Prompt tokens that were not computed again.",
    "prefix_cache_queries": "Prompt tokens looked up in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens found in the prefix cache.",
    "external_prefix_cache_queries": "Prompt tokens looked up in its slower tiers.",
    "external_prefix_cache_hits": "Prompt tokens found in its slower tiers.",
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token.",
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
_FINISH_REASONS = ("stop", "length", "abort", "error")
_CACHE_SOURCES = ("device", "host", "disk")
_PROBES = ("/health", "/ping", "/metrics", "/load", "/version")
_LABELS = ("model_name", "engine")


@dataclass
class EngineSeries:
    """The series of one data-parallel engine that `RequestTracker` writes."""

    counters: dict[str, Counter]
    histograms: dict[str, Histogram]
    finished: dict[str, Counter]  # by finish reason
    cached: dict[str, Counter]  # by the tier that the tokens came from
    tokens: TokenSeries

    def count(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            self.counters[name].inc(amount)

    def observe(self, **values: float) -> None:
        for name, value in values.items():
            self.histograms[name].observe(value)


class _ScrapedValue(NamedTuple):
    """One value that an engine keeps for itself, as it is when the metrics are scraped."""

    family: type[GaugeMetricFamily | CounterMetricFamily]
    name: str
    description: str
    value: float
    labels: Mapping[str, object]  # beyond `_LABELS`


def _gauge(name: str, description: str, value: float, **labels: object) -> _ScrapedValue:
    return _ScrapedValue(GaugeMetricFamily, name, description, value, labels)


def _counter(name: str, description: str, value: float, **labels: object) -> _ScrapedValue:
    return _ScrapedValue(CounterMetricFamily, name, description, value, labels)


class RequestQueue(Protocol):
    """Where requests wait before they reach an engine."""

    @property
    def waiting(self) -> int: ...


class Metrics(Collector):
    """One model's metrics. Its counts go on when the model is unloaded and loaded again."""

    def __init__(self, engine: Engine, model: str, queue: RequestQueue) -> None:
        self.engine: Engine | None = engine  # None while the model is not loaded
        self.queue = queue
        self._model = model
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self.series = self._make_series(engine.settings.parallel.data_parallel_size)

    def _make_series(self, engines: int) -> list[EngineSeries]:
        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"vllm:{name}", description, [*_LABELS, *labels], registry=self.registry)

        def histogram(name: str, description: str) -> Histogram:
            buckets = _SECOND_BUCKETS if name.endswith("_seconds") else _TOKEN_BUCKETS
            return Histogram(f"vllm:{name}", description, _LABELS, registry=self.registry, buckets=buckets)

        counters = {name: counter(name, description) for name, description in _COUNTERS.items()}
        histograms = {name: histogram(name, description) for name, description in _HISTOGRAMS.items()}
        finished = counter("request_success", "Replies ended.", "finished_reason")
        cached = counter("prompt_tokens_cached_by_source", "Cached tokens by tier.", "source")
        return [
            EngineSeries(
                counters={name: metric.labels(self._model, number) for name, metric in counters.items()},
                histograms={name: metric.labels(self._model, number) for name, metric in histograms.items()},
                finished={reason: finished.labels(self._model, number, reason) for reason in _FINISH_REASONS},
                cached={source: cached.labels(self._model, number, source) for source in _CACHE_SOURCES},
                tokens=TokenSeries(_SECOND_BUCKETS),
            )
            for number in range(engines)
        ]

    @property
    def offloads(self) -> bool:
        """Whether the prefix cache has a tier beyond the device's memory."""
        return self.engine is not None and self.engine.info.offloads

    def text(self) -> bytes:
        return generate_latest(self.registry)

    def collect(self) -> Iterator[Metric]:
        """prometheus_client calls this on each scrape."""
        families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}
        for number, readings in enumerate(self._readings_by_engine()):
            for reading in readings:
                if reading.name not in families:
                    label_names = [*_LABELS, *reading.labels]
                    family = reading.family(f"vllm:{reading.name}", reading.description, labels=label_names)
                    families[reading.name] = family
                label_values = [self._model, number, *reading.labels.values()]
                families[reading.name].add_metric([str(value) for value in label_values], reading.value)
        yield from families.values()
        yield from token_families(_LABELS, self._model, [series.tokens for series in self.series])

    def _readings_by_engine(self) -> Iterator[list[_ScrapedValue]]:
        if self.engine is None:
            yield [_waiting_gauge(self.queue.waiting)]
            return
        cores = self.engine.cores
        if not cores:  # another process reports on them
            yield list(self._input_readings(self.engine, Stats(), engine_number=0))
        for number, (info, stats) in enumerate(cores):
            yield [*self._input_readings(self.engine, stats, number), *_engine_readings(info, stats)]

    def _input_readings(self, engine: Engine, stats: Stats, engine_number: int) -> Iterator[_ScrapedValue]:
        """What happens before a request has an engine is counted for engine 0."""
        waiting = stats.waiting
        media_queries = 0
        media_hits = 0
        if engine_number == 0:
            waiting += self.queue.waiting
            media_cache = engine.prompter.expansions.cache
            media_queries = media_cache.queries
            media_hits = media_cache.hits
        yield _waiting_gauge(waiting)
        yield _counter("mm_cache_queries", "Media looked up in the processor cache.", media_queries)
        yield _counter("mm_cache_hits", "Media found in the processor cache.", media_hits)


class ServerMetrics(Collector):
    """The metrics of HTTP, and those of every model that has been loaded."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self._models: dict[str, Metrics] = {}
        labels = ["model_name", "method", "handler"]
        self._http_count = Counter("http_requests", "HTTP requests.", [*labels, "status"], registry=self.registry)
        self._http_seconds = Histogram(
            "http_request_duration_seconds",
            "From arrival to the end.",
            labels,
            registry=self.registry,
            buckets=_SECOND_BUCKETS,
        )

    def attach(self, engine: Engine, model: str, queue: RequestQueue) -> Metrics:
        """Return the metrics of this name, which from now on report on this engine."""
        metrics = self._models.get(model)
        if metrics is None or len(metrics.series) != engine.settings.parallel.data_parallel_size:
            metrics = Metrics(engine, model, queue)
            self._models[model] = metrics
        metrics.engine = engine
        return metrics

    def text(self) -> bytes:
        return generate_latest(self.registry)

    def count_http(self, record: RequestRecord, route: str, model: str) -> None:
        """The client chooses no label, or it could make series without end. So `route` is a pattern and not a path."""
        if route in _PROBES:
            return
        method = record.method if record.method in HTTPMethod.__members__ else "other"
        self._http_count.labels(model, method, route, f"{record.status // 100}xx").inc()
        self._http_seconds.labels(model, method, route).observe(record.ended - record.arrived)

    def collect(self) -> Iterator[Metric]:
        """Prometheus wants each family once, so the models' samples are merged."""
        merged: dict[str, Metric] = {}
        for metrics in self._models.values():
            for family in metrics.registry.collect():
                if family.name in merged:
                    merged[family.name].samples += family.samples
                else:
                    merged[family.name] = family
        return iter(merged.values())


def _waiting_gauge(waiting: int) -> _ScrapedValue:
    return _gauge("num_requests_waiting", "Requests that wait for the model or for memory.", waiting)


def _engine_readings(info: CoreInfo, stats: Stats) -> Iterator[_ScrapedValue]:
    yield _gauge("num_requests_running", "Requests that hold cache pages.", stats.running)
    yield _gauge("kv_cache_usage_perc", "Share of the cache in use, 0 to 1.", stats.cache_usage)
    yield _counter("num_preemptions", "Requests that gave up their pages.", stats.preemptions)
    about = "Prompt tokens that matched the prefix cache, but were computed again for want of a state or a window."
    yield _counter("prefix_cache_recomputed_tokens", about, stats.recomputed_tokens)
    yield _gauge(
        "cache_config_info",
        "The cache's settings.",
        1,
        block_size=info.limits.page_size,
        num_gpu_blocks=info.limits.pages,
        kv_cache_size_tokens=info.memory.cache_tokens,
        enable_prefix_caching=info.limits.prefix_caching,
    )

    # Both are counts by the position in a draft. Every draft has a first position.
    verified = stats.drafts.verified
    accepted = stats.drafts.accepted
    yield _counter("spec_decode_num_drafts", "Drafts verified.", verified[0] if verified else 0)
    yield _counter("spec_decode_num_draft_tokens", "Tokens drafted.", sum(verified))
    yield _counter("spec_decode_num_accepted_tokens", "Drafted tokens accepted.", sum(accepted))
    for outcome, counts in ("verified", verified), ("accepted", accepted):
        description = f"Tokens {outcome} at each position of a draft."
        for position, count in enumerate(counts):
            yield _counter(f"spec_decode_num_{outcome}_tokens_per_pos", description, count, position=position)

    for source, (hits, size) in stats.experts.items():
        yield _counter("expert_hits", "Experts that steps took from each tier.", hits, tier=source)
        yield _counter("expert_bytes", "Bytes of those experts.", size, tier=source)

    for tier, (loaded, stored) in stats.offloaded.items():
        yield _counter("kv_offload_load_bytes", "Bytes of pages read.", loaded, tier=tier)
        yield _counter("kv_offload_store_bytes", "Bytes of pages written.", stored, tier=tier)
