"""`moonlet run-batch` against the server on the same requests, and its memory while it is killed twice.

    python benchmarks/soak/run_batch.py [--lines 20000] [--no-server] MODEL [the engine's flags]

Rates leave out the start: they count from the first tenth of a run's results to its last.
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

IN_FLIGHT = 512  # as many as run-batch keeps, by default


def body(number: int) -> dict:
    chance = random.Random(number)
    text = " ".join(str(chance.randrange(1000)) for _ in range(chance.randint(1, 6)))
    return {"messages": [{"role": "user", "content": text}], "max_tokens": chance.randint(1, 8), "ignore_eos": True}


def batch_rate(model: list[str], lines: int, folder: Path) -> float:
    requests, results = folder / "in.jsonl", folder / "out.jsonl"
    asked = (
        {"custom_id": str(n), "method": "POST", "url": "/v1/chat/completions", "body": body(n)} for n in range(lines)
    )
    requests.write_text("".join(json.dumps(each) + "\n" for each in asked))
    results.touch()
    counted = seconds = 0.0
    for goal in lines // 4, lines // 2, lines:
        with (
            subprocess.Popen(["moonlet", "run-batch", *model, "-i", requests, "-o", results]) as process,
            results.open("rb") as file,
        ):
            before = done = file.read().count(b"\n")
            samples = []
            while done < goal and process.poll() is None:
                memory = psutil.Process(process.pid).memory_info().rss
                time.sleep(0.05)
                if (done := done + file.read().count(b"\n")) > before + (goal - before) / 10:
                    samples.append((done, time.monotonic(), memory))
            if goal < lines:
                process.kill()
        counted, seconds = counted + samples[-1][0] - samples[0][0], seconds + samples[-1][1] - samples[0][1]
        print(
            ", ".join(f"{memory / 1e6:.0f} MB at line {done}" for done, _, memory in samples[:: len(samples) // 4 + 1])
        )
    written = [*map(json.loads, results.read_bytes().splitlines())]
    assert [(each["custom_id"], each["error"]) for each in written] == [(str(n), None) for n in range(lines)]
    return counted / seconds


async def served_rate(port: int, lines: int) -> float:
    """The client is bare, so that it takes next to nothing of the server's cores."""
    bodies, ends = iter([json.dumps(body(n)).encode() for n in range(lines)]), []

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for data in bodies:
            writer.write(
                b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b"
                % (len(data), data)
            )
            head = await reader.readuntil(b"\r\n\r\n")
            assert head.startswith(b"HTTP/1.1 200")
            await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
            ends.append(time.monotonic())
        writer.close()

    await asyncio.gather(*(client() for _ in range(IN_FLIGHT)))
    return (lines - lines // 10) / (ends[-1] - ends[lines // 10])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lines", type=int, default=20000)
    parser.add_argument("--no-server", action="store_true")
    parser.add_argument("model", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(f"run-batch  {batch_rate(args.model, args.lines, Path(folder)):.0f} requests/s, each id once", flush=True)
    if args.no_server:
        return
    with subprocess.Popen(
        ["moonlet", "serve", *args.model, "--port", "0"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            port = next(int(found[1]) for line in server.stdout if (found := re.search(r"127\.0\.0\.1:(\d+)", line)))
            print(f"server     {asyncio.run(served_rate(port, args.lines)):.0f} requests/s")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
