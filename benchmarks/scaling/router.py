"""Tries vLLM's router in front of two servers on loopback. Install it apart: pip install vllm-router"""

import argparse
import contextlib
import json
import socket
import subprocess
import time
from collections.abc import Iterator

import httpx

from fixtures.samples import image_part, media_part, picture, sound_file, tone, user
from fixtures.servers import Server, connected, serving
from fixtures.voice import calling
from moonlet.entrypoints.cli.load import Client

KEY = "secret"
HELLO = {"model": "m", "messages": user("Hello"), "max_tokens": 4, "temperature": 0}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}
REQUESTS = {
    "chat": ("/v1/chat/completions", HELLO),
    "an image": ("/v1/chat/completions", HELLO | {"messages": user(image_part(picture(64, 64)), "What?")}),
    "a sound": ("/v1/chat/completions", HELLO | {"messages": user(media_part("audio", sound_file(tone(1))))}),
    "a spoken reply": ("/v1/chat/completions", HELLO | {"modalities": ["text", "audio"], "audio": {"format": "wav"}}),
    "tools": ("/v1/chat/completions", HELLO | {"tools": [TOOL], "tool_choice": "required", "max_tokens": 40}),
    "vLLM's fields": ("/v1/chat/completions", HELLO | {"structured_outputs": {"choice": ["a"]}, "cache_salt": "x"}),
    "a mistake": ("/v1/chat/completions", HELLO | {"temperature": -1}),
    "completions": ("/v1/completions", {"model": "m", "prompt": "Hello", "max_tokens": 4, "temperature": 0}),
    "responses": ("/v1/responses", {"model": "m", "input": "Hello", "max_output_tokens": 16, "temperature": 0}),
    "messages": ("/v1/messages", HELLO),
    "tokenize": ("/tokenize", {"model": "m", "prompt": "Hello"}),
    "speech": ("/v1/audio/speech", {"model": "m", "input": "Hello", "voice": "ethan"}),
}


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


@contextlib.contextmanager
def routed(program: str, servers: list[Server], *flags: str) -> Iterator[Server]:
    command = [program, "--port", port := free_port(), "--prometheus-port", free_port(), "--log-level", "error", *flags]
    command += ["--worker-startup-check-interval", "1", "--worker-urls", *(server.url for server in servers)]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL) as process,
        connected(f"http://127.0.0.1:{port}", KEY) as router,
    ):
        try:
            for _ in range(300):
                with contextlib.suppress(httpx.TransportError):
                    router.http.get("/health")
                    break
                time.sleep(0.1)
            yield router
        finally:
            process.kill()


def gist(response: httpx.Response) -> object:
    """What two servers must agree on."""
    if "json" not in response.headers.get("content-type", ""):
        return response.status_code, response.headers.get("content-type")
    body = response.json()
    texts = [each.get("text") or each["message"]["content"] for each in body.get("choices", ())]
    counts = {key: count for key, count in body.get("usage", {}).items() if key.startswith(("compl", "output"))}
    return response.status_code, sorted(body), texts, counts


def routes(router: Server, server: Server) -> None:
    asks = {name: {"method": "POST", "url": path, "json": body} for name, (path, body) in REQUESTS.items()}
    form = {"files": {"file": ("a.wav", sound_file(tone(1)))}, "data": {"model": "m", "max_completion_tokens": 4}}
    asks["transcriptions"] = {"method": "POST", "url": "/v1/audio/transcriptions", **form}
    asks["models"] = {"method": "GET", "url": "/v1/models"}
    for name in "chat", "messages":
        asks[f"{name} with a wrong key"] = asks[name] | {"headers": {"Authorization": "Bearer wrong"}}
    for name, ask in asks.items():
        got, wanted = (each.http.request(**ask) for each in (router, server))
        same = gist(got) == gist(wanted)
        print(f"{name}: {f'the same ({got.status_code})' if same else f'{got.status_code} {got.text[:200]}'}")
    try:
        with calling(router):
            print("realtime: connected")
    except Exception as error:
        print(f"realtime: {error}")


def streams(router: Server, servers: list[Server]) -> None:
    body = HELLO | {"stream": True, "max_tokens": 1500, "ignore_eos": True}
    with router.http.stream("POST", "/v1/chat/completions", json=body) as response:
        lines = response.iter_lines()
        json.loads(next(lines).removeprefix("data:"))
        running = sum(server.http.get("/load").json()["server_load"] for server in servers)
    time.sleep(2)
    aborted = sum('finished_reason="abort",model_name="m"} 1' in s.http.get("/metrics").text for s in servers)
    print(f"a stream arrives while it is made: {bool(running)}; leaving it ends the request: {bool(aborted)}")


def conversations(router: Server, servers: list[Server], sessions: bool) -> None:
    """Eight take turns. A turn can find all of the last one's prompt, but for its last page."""
    words, found, findable = Client(""), 0, 0
    histories, lengths = [words.prompt(60) for _ in range(8)], [0] * 8
    before = [server.http.get("/metrics").text for server in servers]
    for turn in range(4):
        for number in [*range(turn, 8), *range(turn)]:
            headers, body = {"X-Session-ID": f"talk {number}"} if sessions else {}, {"messages": histories[number]}
            usage = router.http.post("/v1/chat/completions", json=HELLO | body, headers=headers).json()["usage"]
            findable += (most := lengths[number] // 16 * 16)
            found += min(most, usage["prompt_tokens_details"]["cached_tokens"])
            histories[number] += [words.words("assistant", 5), words.words("user", 10)]
            lengths[number] = usage["prompt_tokens"]
    used = sum(server.http.get("/metrics").text != text for server, text in zip(servers, before, strict=True))
    print(f"  {found / findable:.0%} of the histories' tokens were cached, on {used} servers")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="one that sees, hears and speaks. A miniature will do")
    parser.add_argument("--router", default="vllm-router")
    args = parser.parse_args()

    flags = "--api-key", KEY, "--threads", "1", "--log-level", "warning"
    with serving(args.model, *flags, api_key=KEY) as first, serving(args.model, *flags, api_key=KEY) as second:
        servers = [first, second]
        for policy, sessions in ("round_robin", False), ("cache_aware", False), ("consistent_hash", True):
            print(policy + ", with X-Session-ID" * sessions)
            with routed(args.router, servers, "--policy", policy) as router:
                conversations(router, servers, sessions)
        with routed(args.router, servers, "--api-key", KEY, "--cb-failure-threshold", "2") as router:
            routes(router, first)
            streams(router, servers)
            second.process.terminate()
            second.process.wait()
            words = Client("")
            statuses = [router.chat(**HELLO | {"messages": words.prompt(9)}).status_code for _ in range(20)]
            print(f"with one server gone, {statuses.count(200)} of {len(statuses)} requests were answered")


if __name__ == "__main__":
    main()
