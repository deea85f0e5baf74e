"""Granite in int4 with n-gram drafts, against the same server without, by medians of rounds taken in turn."""

import argparse
import inspect
import statistics
import textwrap
from functools import partial

from benchmarks.cpu.perplexity import GRANITE
from benchmarks.cpu.workloads import batch
from benchmarks.machine import launched, moonlet
from moonlet.entrypoints.cli.load import Client

FUNCTION = "\n".join(textwrap.dedent(inspect.getsource(textwrap.TextWrapper._handle_long_word)).splitlines()[:40])
REPEAT = f"Repeat this function exactly, but rename space_left to room.\n\n```python\n{FUNCTION}\n```"
STORY = "Write a long story about a lighthouse keeper."


def answer(question: str, tokens: int, client: Client) -> tuple[float, str]:
    """Tokens a second after the first, and the text."""
    timing = client.chat([{"role": "user", "content": question}], tokens)
    return (timing.output_tokens - 1) / (timing.ended - timing.arrivals[0]), timing.text


def many(client: Client) -> tuple[float, str]:
    return batch(client), ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, flags = parser.parse_args().rounds, ("--quantization", "int4", "--max-model-len", "4096")
    with (
        launched(moonlet(GRANITE, *flags)) as plain,
        launched(moonlet(GRANITE, *flags, "--speculative-config", "ngram")) as drafting,
    ):
        workloads = {"repeat": partial(answer, REPEAT, 400), "story": partial(answer, STORY, 256), "batch": many}
        for name, work in workloads.items():
            found, before = {plain.pid: [], drafting.pid: []}, drafting.client.drafts()
            for round in range(rounds):
                for server in (plain, drafting)[:: -1 if round % 2 else 1]:
                    found[server.pid].append(work(server.client))
            (slow, texts), (quick, drafted_texts) = (zip(*results, strict=True) for results in found.values())
            drafted, accepted = (now - then for now, then in zip(drafting.client.drafts(), before, strict=True))
            ratios = sorted(a / b for a, b in zip(quick, slow, strict=True))
            print(
                f"{name}: {statistics.median(slow):.1f} to {statistics.median(quick):.1f} tokens a second, "
                f"{statistics.median(ratios):.2f} times ({ratios[0]:.2f} to {ratios[-1]:.2f}); "
                f"{accepted:.0f} of {drafted:.0f} accepted",
                flush=True,
            )
            if texts != drafted_texts:
                raise SystemExit("The drafts changed an answer.")


if __name__ == "__main__":
    main()
