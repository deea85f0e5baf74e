import base64
import json
import time

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from fixtures.servers import serving_here
from fixtures.voice import MANUAL, calling, said, silence, spoken
from fixtures.waiting import eventually

KEY = {"additional_headers": {"Authorization": "Bearer none"}}


@pytest.fixture(scope="module")
def guarded(llama):
    limits = {"max_realtime_sessions": 2, "realtime_idle_timeout": 1}
    with serving_here(llama, api_key=["none"], allowed_origins=["https://a.example"], **limits) as server:
        yield server


def dial(server, query="", **options):
    return connect(server.url.replace("http", "ws") + "/v1/realtime" + query, proxy=None, **options)


def status(server, query="", **options):
    try:
        with dial(server, query, **options) as socket:
            assert json.loads(socket.recv(10))["type"] == "session.created"
            return 101
    except InvalidStatus as error:
        assert json.loads(error.response.body)["error"]["message"]
        return error.response.status_code


def test_a_line_needs_the_key_in_a_header_or_a_subprotocol(guarded):
    assert status(guarded) == status(guarded, additional_headers={"Authorization": "Bearer x"}) == 401
    assert status(guarded, subprotocols=["realtime", "openai-insecure-api-key.x"]) == 401
    assert status(guarded, **KEY) == 101
    with dial(guarded, subprotocols=["openai-insecure-api-key.none", "realtime"]) as socket:
        assert socket.subprotocol == "realtime"


def test_a_page_needs_an_allowed_origin_or_the_servers_own(guarded):
    origins = "https://a.example", guarded.url, "https://b.example", "https://a.example.org", "null"
    assert [status(guarded, origin=origin, **KEY) for origin in origins] == [101, 101, 403, 403, 403]


def test_the_model_is_the_servers_or_one_of_openais(guarded):
    assert [status(guarded, f"?model={name}", **KEY) for name in ("m", "gpt-realtime", "x")] == [101, 101, 404]


@pytest.mark.slow
def test_lines_are_limited_and_an_idle_one_is_closed(guarded):
    with dial(guarded, **KEY) as idle, calling(guarded) as busy:
        assert status(guarded, **KEY) == 503
        for _ in range(8):
            time.sleep(0.2)
            busy.update()
        with pytest.raises(ConnectionClosed, match="realtime-idle-timeout"):
            while idle.recv(10):
                pass
        assert status(guarded, **KEY) == 101


@pytest.mark.parametrize("frame", ["", "{", "[]", "null", b"\xff\x00", "[" * 9999, '{"event_id": 1}'], ids=len)
def test_a_frame_that_is_no_event_gets_an_error(server, frame):
    with calling(server) as call:
        call.connection._connection.send(frame)
        assert call.receive()["error"]["type"] == "invalid_request_error"
        assert call.update() == call.session


def test_leaving_ends_the_work(server, script):
    script(server.engine, "On and on")
    with calling(server) as call:
        call.ask("response.create", "response.output_audio.delta")
        [reply] = server.engine.outputs._completions.values()
    eventually(lambda: server.engine.outputs.stats.cache_usage == 0)
    assert not reply.writer.finished


@pytest.mark.slow
def test_a_client_that_stops_reading_is_dropped_and_holds_up_nobody(omni):
    part = {"type": "input_audio", "audio": base64.b64encode(silence(20)).decode()}
    with (
        serving_here(omni, client_timeout=1, max_realtime_sessions=2) as server,
        dial(server, max_queue=1, max_size=None, compression=None, close_timeout=0) as deaf,
    ):
        item = {"id": "a", "role": "user", "content": [part]}
        deaf.send(json.dumps({"type": "conversation.item.create", "item": item}))
        for _ in range(40):
            deaf.send(json.dumps({"type": "conversation.item.retrieve", "item_id": "a"}))
        with calling(server, max_output_tokens=2) as call:
            call.add(said("Hello"))
            assert call.respond()[-1]["response"]["usage"]["output_tokens"] > 0
            eventually(lambda: status(server) == 101)


def test_what_lines_hold_comes_out_of_the_memory_budget(omni):
    audio = base64.b64encode(silence(10)).decode()
    with serving_here(omni, request_memory_bytes=12 * 2**20, enable_prefix_caching=False) as server:

        def accepted():
            with calling(server, audio=MANUAL) as call:
                for count in range(20):
                    call.send("input_audio_buffer.append", audio=audio)
                    call.send("session.update", session={})
                    if (event := call.receive())["type"] == "error":
                        assert "--request-memory-bytes" in event["error"]["message"]
                        call.ask("input_audio_buffer.clear", "input_audio_buffer.cleared")
                        return count
            return None

        assert accepted() == 6  # of 480 kB, in the MiB that is not counted and half of the shared third
        eventually(lambda: accepted() == 6)


def test_all_of_a_sessions_work_is_its_keys(omni, monkeypatch):
    """The engine keeps tenants' caches apart, so no prompt may reach it without one."""
    with serving_here(omni, api_key=["none", "other"]) as server:
        tenants, prompt = [], server.engine.prompter.prompt
        monkeypatch.setattr(
            server.engine.prompter, "prompt", lambda asked: tenants.append(asked.tenant) or prompt(asked)
        )
        part = {"type": "input_audio", "audio": base64.b64encode(spoken()[:9600]).decode()}
        with calling(server, audio={"input": {"transcription": {}}}, max_output_tokens=1) as call:
            call.add({"type": "message", "role": "user", "content": [part]})
            call.until("conversation.item.input_audio_transcription.completed")
            call.respond()
    assert len(tenants) == 3 and len(set(tenants)) == 1 and tenants[0]
