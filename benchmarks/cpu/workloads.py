"""The workloads by which servers are compared, on the load generator of `moonlet bench`."""

import statistics
import subprocess
import sys

from moonlet.entrypoints.cli.load import Client, RequestTiming


def _complete(timing: RequestTiming, tokens: int) -> RequestTiming:
    if timing.output_tokens != tokens:
        raise RuntimeError(f"asked for {tokens} tokens, got {timing.output_tokens}")
    return timing


def decode(client: Client) -> float:
    """One stream: tokens a second after the first of 128."""
    timing = _complete(client.chat(client.prompt(16), 128), 128)
    return 127 / (timing.ended - timing.arrivals[0])


def busy(client: Client) -> float:
    """The same as `decode`, beside a process that keeps one core busy."""
    with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as neighbour:
        try:
            return decode(client)
        finally:
            neighbour.kill()


def prefill(client: Client, words: int = 1008) -> float:
    """Prompt tokens a second, on about 1,024."""
    timing = client.chat(client.prompt(words), 1)
    return timing.prompt_tokens / timing.arrivals[0]


def batch(client: Client, streams: int = 16) -> float:
    """16 streams of about 128 tokens in and 64 out: output tokens a second over the whole run."""
    report = client.load([client.prompt(112) for _ in range(streams)], 64, streams)
    if report.failures:
        raise RuntimeError(report.failures[0])
    return sum(_complete(timing, 64).output_tokens for timing in report.timings) / report.seconds


def steps(client: Client, streams: int = 16) -> float:
    """The decode steps of 16 streams: tokens a second, by the stream that waited for no other's prompt."""
    report = client.load([client.prompt(9) for _ in range(streams)], 48, streams)
    if report.failures:
        raise RuntimeError(report.failures[0])
    last = max(report.timings, key=lambda timing: _complete(timing, 48).arrivals[0])
    return streams * 47 / (last.ended - last.arrivals[0])


def agent(client: Client) -> float:
    """Seconds to the first token of a second turn, after about 2,000 tokens. The median of three."""
    history = client.prompt(1984)
    history.append({"role": "assistant", "content": client.chat(history, 8).text})
    return statistics.median(client.chat([*history, client.words("user", 32)], 1).arrivals[0] for _ in range(3))


def image(client: Client) -> float:
    """Seconds to the first token about one picture."""
    return client.chat(client.prompt(3, (1024, 768)), 1).arrivals[0]


WORKLOADS = {workload.__name__: workload for workload in (decode, busy, prefill, batch, steps, agent, image)}
IN_SECONDS = {"agent", "image"}
