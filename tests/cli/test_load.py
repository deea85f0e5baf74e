import pytest

from moonlet.cli.load import Report, Timing


def test_figures_from_known_times():
    figures = Report([Timing("", [1, 1.1, 1.2], 1.2, 10, 3), Timing("", [3, 3.4], 3.5, 20, 2)], ["lost"], 5).figures()
    assert (figures["requests"], figures["failed"]) == (2, 1)
    assert (figures["output_tokens_per_second"], figures["total_tokens_per_second"]) == (1, 7)
    assert figures["time_to_first_token_ms"] == pytest.approx({"mean": 2000, "p50": 2000, "p90": 2800, "p99": 2980})
    assert figures["inter_token_latency_ms"]["p50"] == pytest.approx(100)
