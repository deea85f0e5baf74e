"""`moonlet bench`."""

import json
import os
import sys

from moonlet.cli.commands import BenchOptions
from moonlet.cli.load import Client
from moonlet.cli.table import table
from moonlet.errors import MoonletError

_LATENCIES = {
    "time_to_first_token_ms": "Time to first token",
    "inter_token_latency_ms": "Between tokens",
    "request_latency_ms": "Whole request",
}


def run(options: BenchOptions) -> int:
    client = Client(options.url, options.model, options.api_key or os.environ.get("OPENAI_API_KEY"), options.ignore_eos)
    client.chat(client.prompt(8), 1)  # warms the server up, and shows a wrong address or key at once
    prompts = [
        client.prompt(options.input_tokens, options.image) for _ in range(options.requests or 4 * options.concurrency)
    ]
    before = client.drafts()
    report = client.load(prompts, options.output_tokens, options.concurrency)
    if not report.timings:
        raise MoonletError(f"Every request failed. {report.failures[0]}")

    drafted, accepted = (now - then for now, then in zip(client.drafts(), before, strict=True))
    figures = report.figures() | {"accepted_share": accepted / drafted if drafted else None}
    if options.json:
        print(json.dumps(figures, indent=2))
    else:
        rows = [
            [title, *(f"{value:,.1f}" for value in figures[key].values())]
            for key, title in _LATENCIES.items()
            if figures[key]
        ]
        print(
            f"{figures['requests']} requests, {options.concurrency} at a time, in {report.seconds:.1f} s: "
            f"{figures['prompt_tokens']:,} tokens in and {figures['output_tokens']:,} out\n",
            table([["Milliseconds", "mean", "p50", "p90", "p99"], *rows]),
            f"\nA second: {figures['output_tokens_per_second']:,.1f} output tokens, "
            f"{figures['total_tokens_per_second']:,.1f} in all, {figures['requests_per_second']:.2f} requests",
            sep="\n",
        )
        if drafted:
            print(f"Drafts: {accepted / drafted:.0%} of {drafted:,.0f} tokens were accepted")
    if report.failures:
        print(f"{len(report.failures)} requests failed. {report.failures[0]}", file=sys.stderr)
    return 1 if report.failures else 0
