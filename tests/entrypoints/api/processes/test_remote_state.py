"""Two API processes' views of one coordinator's state. Only the sockets between them are real."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest

from fixtures.waiting import eventually
from moonlet.common.errors import RequestError
from moonlet.entrypoints.api.audio.spoken_turns import Transcript
from moonlet.entrypoints.api.options import ServerOptions
from moonlet.entrypoints.api.processes.remote_state import RemoteState
from moonlet.entrypoints.api.processes.sockets import CoordinatorCalls, receive_socket
from moonlet.entrypoints.api.processes.state_server import StateServer
from moonlet.entrypoints.api.shared_state import SharedState
from moonlet.inputs.account import Abandoned
from moonlet.ipc.channel import SocketChannel
from moonlet.ipc.rpc import Connection

MIB = 2**20
OPTIONS = ServerOptions(request_memory_bytes=30 * MIB + 3, max_realtime_sessions=1)


def serve_calls(carrier, server):
    with suppress(OSError), carrier:
        while True:
            connection = Connection(SocketChannel(receive_socket(carrier)[0]), server)
            threading.Thread(target=serve_and_close, args=(connection,), daemon=True).start()


def serve_and_close(connection):
    with closing(connection.channel):
        connection.serve()


@pytest.fixture
def states():
    shared = SharedState(OPTIONS)
    all_processes = SimpleNamespace(caches={})
    remotes = []
    for _ in range(2):
        ours, theirs = socket.socketpair()
        remote = RemoteState(OPTIONS, CoordinatorCalls(ours))
        remote.server = StateServer(shared, all_processes)
        remote.carrier = ours
        threading.Thread(target=serve_calls, args=(theirs, remote.server), daemon=True).start()
        remotes.append(remote)
    yield shared, *remotes
    for remote in remotes:
        remote.carrier.close()
        for channel in remote._coordinator._idle:
            channel.close()


def test_a_request_waits_for_the_memory_that_another_process_holds(states):
    shared, first, second = states
    largest = shared.budget.largest
    with ThreadPoolExecutor(1) as thread, second.budget.request() as waiting:
        with first.budget.request() as running:
            running.take(largest)
            with pytest.raises(RequestError, match="--request-memory-bytes"):
                running.take(1)
            assert waiting.try_take(MIB) and not waiting.try_take(10 * MIB)
            taking = thread.submit(waiting.take, 10 * MIB)
            eventually(lambda: shared.budget.waiting == 1)
        taking.result()
        assert waiting.held == 11 * MIB


def test_a_request_that_is_abandoned_as_it_waits_leaves_nothing_behind(states):
    shared, first, second = states
    with ThreadPoolExecutor(1) as thread, first.budget.request() as running:
        running.take(shared.budget.largest)
        with second.budget.request() as waiting:
            taking = thread.submit(waiting.take, 10 * MIB)
            eventually(lambda: shared.budget.waiting == 1)
        assert isinstance(taking.exception(), Abandoned)
    with shared.budget.request() as later:
        assert later.try_take(shared.budget.largest)


def test_a_thread_keeps_its_scratch_after_its_request_has_ended(states):
    shared, first, _ = states
    with first.budget.request() as abandoned:
        scratch = abandoned.scratch(10 * MIB)
        scratch.__enter__()
    with shared.budget.request() as later:
        assert not later.try_take(10 * MIB)
        with pytest.raises(Abandoned):
            scratch.__exit__(None, None, None)
        assert later.try_take(10 * MIB)


def test_all_that_a_dead_process_held_is_free_again(states):
    shared, first, second = states
    with first.budget.request() as held, second.budget.request() as wanted:
        held.take(shared.budget.largest)
        assert first.realtime_sessions.try_take("") and not second.realtime_sessions.try_take("")
        first.server.close()
        assert not first.realtime_sessions.try_take("")  # a call that was still under way
        assert wanted.try_take(shared.budget.largest) and second.realtime_sessions.try_take("")


def test_stored_values_keep_what_the_codec_cannot_hold(states):
    _, first, second = states
    first.transcripts[""].put("id\ud800", Transcript("half a pair \udc00", 2**70))
    assert second.transcripts[""].find("id\ud800") == ("half a pair \udc00", 2**70)
    second.transcripts[""].discard("id\ud800")
    assert first.transcripts[""].find("id\ud800") is None
