"""From the end of an utterance to the first sound of the reply: posted as a file, and spoken live at its own pace.

Qwen3-Omni at full size in int4, with random weights.
"""

import argparse
import base64
import sys
import time
import uuid

import numpy as np
import openai

from benchmarks.machine import launched, moonlet, processor, with_spread
from fixtures.samples import media_part, sound_file, user
from fixtures.servers import connected
from fixtures.voice import MANUAL, calling, spoken

RATE, PIECE = 24000, 480  # a microphone's 20 ms
FLAGS = ["--load-format", "dummy", "--quantization", "int4", "--max-model-len", "1024", "--max-num-seqs", "4"]


def utterance(seconds: float, rng: np.random.Generator) -> np.ndarray:
    """One phrase over and over, so its peak comes early. A new volume each time keeps it out of the caches."""
    phrase = spoken()[: len(spoken()) // PIECE * PIECE]
    return (np.resize(phrase, round(seconds * RATE)) * rng.uniform(0.5, 1)).astype("<i2")


def posted(client: openai.OpenAI, samples: np.ndarray) -> float:
    request = {"messages": user(media_part("audio", sound_file(samples, RATE))), "audio": {"format": "pcm16"}}
    start = time.perf_counter()
    with client.chat.completions.create(model="m", stream=True, seed=0, **request) as stream:
        for chunk in stream:
            if (chunk.choices[0].delta.model_dump().get("audio") or {}).get("data"):
                return time.perf_counter() - start
    raise SystemExit("The reply was not spoken.")


def live(server, samples: np.ndarray) -> tuple[float, int, int]:
    """Also the prompt's tokens, and how many of them had been read ahead."""
    with calling(server, audio=MANUAL, seed=0, cache_salt=uuid.uuid4().hex) as call:
        start = time.perf_counter()
        for first in range(0, len(samples), PIECE):
            time.sleep(max(0, start + (first + PIECE) / RATE - time.perf_counter()))
            call.send("input_audio_buffer.append", audio=base64.b64encode(samples[first : first + PIECE]).decode())
        call.send("input_audio_buffer.commit")
        call.ask("response.create", "response.output_audio.delta")
        delay = time.perf_counter() - start - len(samples) / RATE
        usage = call.ask("response.cancel", "response.done")["response"]["usage"]
    return delay, usage["input_tokens"], usage["input_token_details"]["cached_tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="only its config and tokenizer files are read")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--shared", action="store_true", help="let the layers share weights, to need under 7 GiB")
    parser.add_argument("--window", type=float, default=8, help="of the audio encoder, in seconds")
    args, rng = parser.parse_args(), np.random.default_rng(0)

    (program, *flags), seconds, rounds = moonlet(args.model, *FLAGS), args.seconds, []
    command = [sys.executable, "-m", "benchmarks.cpu.shared_weights"] if args.shared else [program]
    with launched(command + flags) as started, connected(started.client.url, "none") as server:
        posted(server.client, utterance(2, rng))
        for _ in range(args.rounds):
            time.sleep(1)  # for the step that was under way when the last client left
            file = posted(server.client, utterance(seconds, rng))
            delay, tokens, early = live(server, utterance(seconds, rng))
            time.sleep(1)
            rest = posted(server.client, utterance(seconds % args.window or args.window, rng))
            rounds.append((file, delay, 100 * delay / file, rest))
            print(f"file {file:.2f} s, live {delay:.2f} s; {early} of {tokens} tokens were read ahead", flush=True)
    print(processor())
    names = "as a file, s", "live, s", "share, %", "its last window alone, s"
    for name, values in zip(names, zip(*rounds, strict=True), strict=True):
        print(f"{name:25} {with_spread(values)}")


if __name__ == "__main__":
    main()
