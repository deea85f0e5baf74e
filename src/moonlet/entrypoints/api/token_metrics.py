"""The two metrics that change with every token. prometheus_client's own take three locks a token, which is slow."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString


class TokenSeries:
    """One engine's tokens, and the times between those of a reply. Only the event loop writes to it."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.generated = 0
        self.latency_sum = 0.0
        self._bounds = bounds
        self._latency_counts = [0] * (len(bounds) + 1)

    def add(self, seconds_since_last: float | None) -> None:
        """Counts a token. The first of a reply has no time."""
        self.generated += 1
        if seconds_since_last is not None:
            self._latency_counts[bisect_left(self._bounds, seconds_since_last)] += 1
            self.latency_sum += seconds_since_last

    @property
    def latency_buckets(self) -> list[tuple[str, int]]:
        """Each bucket counts the values up to its bound."""
        names = [*map(floatToGoString, self._bounds), "+Inf"]
        return list(zip(names, accumulate(self._latency_counts), strict=True))


def token_families(label_names: Sequence[str], model: str, engines: Sequence[TokenSeries]) -> Iterator[Metric]:
    tokens = CounterMetricFamily("vllm:generation_tokens", "Tokens generated.", labels=label_names)
    latencies = HistogramMetricFamily(
        "vllm:inter_token_latency_seconds", "Between the tokens of a reply.", labels=label_names
    )
    for number, series in enumerate(engines):
        labels = [model, str(number)]
        tokens.add_metric(labels, series.generated)
        latencies.add_metric(labels, series.latency_buckets, series.latency_sum)
    yield tokens
    yield latencies
