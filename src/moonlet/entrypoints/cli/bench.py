"""`moonlet bench`."""

import json
import os
import sys
import time
from pathlib import Path

from moonlet.common.errors import MoonletError
from moonlet.entrypoints.cli.commands import BenchOptions
from moonlet.entrypoints.cli.load import Client, Json
from moonlet.entrypoints.cli.table import table

# Each with its title, and its name in vLLM's result files.
_LATENCIES = {
    "time_to_first_token_ms": ("Time to first token", "ttft"),
    "time_per_output_token_ms": ("Each later token", "tpot"),
    "inter_token_latency_ms": ("Between tokens", "itl"),
    "request_latency_ms": ("Whole request", "e2el"),
}
_VLLM_NAMES = {
    "requests": "completed",
    "failed": "failed",
    "seconds": "duration",
    "prompt_tokens": "total_input_tokens",
    "output_tokens": "total_output_tokens",
    "requests_per_second": "request_throughput",
    "output_tokens_per_second": "output_throughput",
    "total_tokens_per_second": "total_token_throughput",
}


def run(options: BenchOptions) -> int:
    url, key = options.url or f"{options.host}:{options.port}", options.api_key or os.environ.get("OPENAI_API_KEY")
    model = options.served_model_name or options.model
    client = Client(url, model, key, options.ignore_eos, options.seed, options.extra_body)
    client.chat(client.prompt(8), 1)  # warms the server up, and shows a wrong address or key at once
    prompts = [
        client.prompt(options.input_tokens, options.image) for _ in range(options.requests or 4 * options.concurrency)
    ]
    before = client.drafts()
    report = client.load(prompts, options.output_tokens, options.concurrency, options.request_rate)
    if not report.timings:
        raise MoonletError(f"Every request failed. {report.failures[0]}")

    drafted, accepted = (now - then for now, then in zip(client.drafts(), before, strict=True))
    figures = report.figures()
    figures |= {"accepted_share": accepted / drafted if drafted else None}
    if options.json:
        print(json.dumps(figures, indent=2))
    else:
        rows = [
            [title, *(f"{value:,.1f}" for value in figures[key].values())]
            for key, (title, _) in _LATENCIES.items()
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
    if options.save_result or options.result_filename:
        _save(figures, Path(options.result_dir, options.result_filename or time.strftime("bench-%Y%m%d-%H%M%S.json")))
    if report.failures:
        print(f"{len(report.failures)} requests failed. {report.failures[0]}", file=sys.stderr)
    return 1 if report.failures else 0


def _save(figures: Json, path: Path) -> None:
    result = {theirs: figures[ours] for ours, theirs in _VLLM_NAMES.items()}
    for key, (_, name) in _LATENCIES.items():
        result |= {f"{kind.replace('p50', 'median')}_{name}_ms": value for kind, value in (figures[key] or {}).items()}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result, indent=2))
    except OSError as error:
        raise MoonletError(f"Cannot write {path}: {error.strerror}.") from None
