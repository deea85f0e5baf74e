import asyncio
import json

import pytest
from starlette.requests import ClientDisconnect

from fixtures.budgets import MIB
from moonlet.entrypoints.api.memory import MemoryBudget, take
from moonlet.entrypoints.api.transport import EventStream, json_response, send_paced


@pytest.mark.parametrize("length", [0, 1, 256, 257, 512])
def test_a_large_response_is_written_in_parts_to_the_same_text(length):
    value = {"a": [{"é": [None, {n: [n, {}]}]} for n in range(length)], "b": {}, "c": (1.5, "\n")}
    with MemoryBudget(30 * MIB).request():
        take(2 * MIB)
        assert json_response(value).body.decode() == json.dumps(value, separators=(",", ":"))


@pytest.mark.parametrize(("size", "pieces"), [(0, [0]), (MIB, [MIB]), (2 * MIB + 1, [MIB, MIB, 1])])
@pytest.mark.parametrize("more", [False, True])
def test_a_body_goes_out_a_mebibyte_at_a_time(size, pieces, more):
    sent = []

    async def send(message):
        sent.append((len(message["body"]), message["more_body"]))

    asyncio.run(send_paced(send, {"body": bytes(size), "more_body": more}, 1))
    assert sent == [*((piece, True) for piece in pieces[:-1]), (pieces[-1], more)]


def test_a_client_that_takes_nothing_has_left():
    with pytest.raises(ClientDisconnect):
        asyncio.run(send_paced(lambda message: asyncio.sleep(30), {"body": b"x"}, 0.01))


def test_a_silent_stream_is_kept_alive_but_not_in_the_middle_of_an_event():
    sent = []

    async def run():
        kept_alive = asyncio.Event()

        async def events():
            await kept_alive.wait()
            yield "event"

        async def send(message):
            if message.get("body") == b"event":
                sent.append(b"first half")
                await asyncio.sleep(0.02)
                sent.append(b"second half")
            elif message.get("body"):
                sent.append(message["body"])
                kept_alive.set()

        stream = EventStream(events(), 0.001, keep_alive_event=lambda: "ping")
        await stream({}, asyncio.Event().wait, send)

    asyncio.run(run())
    assert sent[0] == b"ping"
    assert sent[sent.index(b"first half") + 1] == b"second half"
