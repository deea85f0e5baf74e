"""`moonlet bench`."""

import json
import os
import sys
import time
from pathlib import Path

from moonlet.common.errors import MoonletError
from moonlet.entrypoints.cli.bench_flags import BenchOptions
from moonlet.entrypoints.cli.load import Client, Json
from moonlet.entrypoints.cli.saving import write_atomically
from moonlet.entrypoints.cli.table import table
from moonlet.entrypoints.cli.workloads import workload

# Each latency has a title in the table, and a short name in vLLM's result files.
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
    "good_requests_per_second": "request_goodput",
    "output_tokens_per_second": "output_throughput",
    "total_tokens_per_second": "total_token_throughput",
}
_RESULT_VERSION = 1


def run(options: BenchOptions) -> int:
    result_path = _result_path(options)
    client = Client(
        options.url or f"{options.host}:{options.port}",
        options.served_model_name or options.model,
        options.api_key or os.environ.get("OPENAI_API_KEY"),
        options.ignore_eos,
        options.seed,
        options.extra_body,
    )
    prompts, reply_lengths = zip(*workload(client, options), strict=True)
    client.chat(client.prompt(8), 1)  # warms the server up, and shows a wrong address or key at once

    drafted_before, accepted_before = client.drafts()
    report = client.load(prompts, reply_lengths, options.concurrency, options.request_rate)
    if not report.timings:
        raise MoonletError(f"Every request failed. {report.failures[0]}")
    drafted_after, accepted_after = client.drafts()
    drafted = drafted_after - drafted_before

    figures = report.figures()
    figures["accepted_share"] = (accepted_after - accepted_before) / drafted if drafted else None
    figures["good_requests_per_second"] = report.goodput(options.goodput) if options.goodput else None
    print(json.dumps(figures, indent=2) if options.json else _summary(figures, options.concurrency, drafted))
    if result_path:
        _save(_result(figures, options), result_path, options.append_result)
    if report.failures:
        print(f"{len(report.failures)} requests failed. {report.failures[0]}", file=sys.stderr)
        return 1
    return 0


def _summary(figures: Json, concurrency: int, drafted: float) -> str:
    rows = [["Milliseconds", "mean", "p50", "p90", "p99"]]
    for key, (title, _) in _LATENCIES.items():
        if figures[key]:
            rows.append([title, *(f"{value:,.1f}" for value in figures[key].values())])
    lines = [
        f"{figures['requests']} requests, {concurrency} at a time, in {figures['seconds']:.1f} s: "
        f"{figures['prompt_tokens']:,} tokens in and {figures['output_tokens']:,} out",
        "",
        table(rows),
        "",
        f"A second: {figures['output_tokens_per_second']:,.1f} output tokens, "
        f"{figures['total_tokens_per_second']:,.1f} in all, {figures['requests_per_second']:.2f} requests",
    ]
    if figures["good_requests_per_second"] is not None:
        lines.append(f"Goodput: {figures['good_requests_per_second']:.2f} requests a second met every limit")
    if drafted:
        lines.append(f"Drafts: {figures['accepted_share']:.0%} of {drafted:,.0f} tokens were accepted")
    return "\n".join(lines)


def _result_path(options: BenchOptions) -> Path | None:
    """The path is checked before the run, so that a mistake costs no measurement."""
    if not (options.save_result or options.append_result or options.result_filename):
        return None
    name = options.result_filename or time.strftime("bench-%Y%m%d-%H%M%S.json")
    path = Path(options.result_dir, name).expanduser()
    try:
        if not path.is_file() or not path.stat().st_size:
            return path
        with path.open("rb") as file:
            results_held = file.read(2**20).count(b'"request_throughput"')
    except OSError as error:
        raise MoonletError(f"Cannot read {path}: {error.strerror}.") from None
    if not results_held:
        raise MoonletError(f"{path} holds something other than a result. Name another --result-filename.")
    if results_held > 1 and not options.append_result:
        raise MoonletError(f"{path} holds several results. Add --append-result, or name another --result-filename.")
    return path


def _result(figures: Json, options: BenchOptions) -> Json:
    result: Json = {"version": _RESULT_VERSION, "label": options.label, **dict(options.metadata)}
    for our_name, vllm_name in _VLLM_NAMES.items():
        result[vllm_name] = figures[our_name]
    for key, (_, short_name) in _LATENCIES.items():
        for statistic, value in (figures[key] or {}).items():
            result[f"{statistic.replace('p50', 'median')}_{short_name}_ms"] = value
    return result


def _save(result: Json, path: Path, append: bool) -> None:
    line = json.dumps(result).encode() + b"\n"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        earlier = path.read_bytes().rstrip() if append and path.is_file() else b""
        write_atomically(path, earlier + b"\n" + line if earlier else line)
    except OSError as error:
        raise MoonletError(f"Cannot write {path}: {error.strerror}.") from None
