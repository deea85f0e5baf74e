"""Realtime lines that come and go, and hang up at every stage of a turn. Memory must stay flat, and pages come back."""

import argparse
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from fixtures.servers import serving_here
from fixtures.voice import calling, spoken, turn

PHRASES = ["Good morning.", "What is the weather like in Paris today?", "Please book a table for four people. " * 4]
ENDINGS = ["silent", "mid-speech", "before the reply", "mid-reply", "interrupted", "bad event"]


def visit(server, rng: random.Random, pause: float) -> str:
    ending, phrase = rng.choice(ENDINGS), rng.choice(PHRASES)
    with calling(server, audio={"input": {"transcription": {} if rng.random() < 0.2 else None}}) as call:
        time.sleep(rng.uniform(0, 2 * pause))
        if ending == "bad event":
            call.refusal("input_audio_buffer.append", audio="?")
        elif ending == "mid-speech":
            call.play(spoken(phrase))
            call.until("input_audio_buffer.speech_started")
        elif ending != "silent":
            call.play(turn(phrase))
            call.until("response.created")
        if ending in ("mid-reply", "interrupted"):
            while call.receive()["type"] not in ("response.output_audio.delta", "response.done"):
                pass  # random weights may have nothing to say
        if ending == "interrupted":
            call.play(spoken(PHRASES[0]))
            call.until("input_audio_buffer.speech_started")
    return ending


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a miniature of Qwen3-Omni")
    parser.add_argument("--lines", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--pause", type=float, default=30, help="mean seconds for which a line is idle")
    args = parser.parse_args()

    settings = {"max_model_len": 1024, "kv_cache_memory_bytes": 2**23, "mm_processor_cache_gb": 0.004}
    with serving_here(args.model, **settings) as server, ThreadPoolExecutor(args.lines) as pool:
        deadline, outcomes, memory = time.monotonic() + args.seconds, Counter(), []

        def come_and_go(number: int) -> None:
            rng = random.Random(number)
            while (left := deadline - time.monotonic()) > 0:
                try:
                    outcome = visit(server, rng, min(args.pause, max(left / 2, 5)))
                except Exception as error:
                    outcome = f"FAILED {error!r:.200}"
                outcomes[outcome] += 1

        lines = pool.map(come_and_go, range(args.lines))
        for _ in range(10):
            time.sleep(args.seconds / 10)
            memory.append(psutil.Process().memory_info().rss >> 20)
        list(lines)
        time.sleep(5)
        core = server.engine.client.core
        pools = [stage.scheduler.cache.pool for stage in (core.text, core.speech.talker)]
        taken = [pool.count - pool.available for pool in pools]

    print(dict(outcomes), f"\nRSS in MiB after each tenth: {memory}\npages still taken, of text and talker: {taken}")
    if any(taken) or outcomes.keys() - ENDINGS:
        raise SystemExit("The soak failed.")


if __name__ == "__main__":
    main()
