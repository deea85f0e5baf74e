from prometheus_client import Histogram

from moonlet.entrypoints.api.token_metrics import TokenSeries, token_families


def test_the_histogram_is_that_of_prometheus_client():
    bounds = [0.001, 0.25, 1, 5000]
    reference = Histogram("vllm:inter_token_latency_seconds", "", ["model", "engine"], registry=None, buckets=bounds)
    series = TokenSeries(bounds)
    for seconds in 0, 0.001, 0.002, 0.25, 1, 7, 9999:
        reference.labels("m", 0).observe(seconds)
        series.add(seconds)
    [wanted] = reference.collect()
    _, got = token_families(["model", "engine"], "m", [series])
    assert got.samples == [sample for sample in wanted.samples if not sample.name.endswith("_created")]
