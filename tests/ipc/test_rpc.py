import socket
from contextlib import closing

import numpy as np
import pytest

from fixtures.remote import Calculator, Recorder
from moonlet import EngineError, MoonletError, RequestError
from moonlet.ipc.channel import SocketChannel
from moonlet.ipc.process import ChildProcess
from moonlet.ipc.rpc import Connection


def test_a_child_answers_fails_one_call_at_a_time_and_dies():
    """The child finds `fixtures` only through this process's `sys.path`."""
    recorder = Recorder()
    with closing(ChildProcess("fixtures.remote:Calculator", recorder)) as child:
        connection = child.connection

        def ask(method, *arguments):
            return connection.wait(connection.call(method, *arguments))

        assert ask(Calculator.scale, np.ones(10**6, np.float32), 3).sum() == 3 * 10**6
        assert recorder.notes == ["scaling"]
        with pytest.raises(RequestError, match=r"^numerator: must not be negative"):
            ask(Calculator.divide, -1, 2)
        with pytest.raises(EngineError, match="ZeroDivisionError"):
            ask(Calculator.divide, 1, 0)
        with pytest.raises(MoonletError, match="cannot be read"):
            ask(Calculator.divide, "one", 2)
        with pytest.raises(MoonletError, match="cannot be sent"):
            ask(Calculator.divide, 10**30, 2)
        with pytest.raises(MoonletError, match="no remote method 'secret'"):
            ask(Calculator.secret)
        assert ask(Calculator.divide, 1, 4) == 0.25

        crash = connection.call(Calculator.crash)
        assert connection.serve() is crash.exception()
        assert isinstance(connection.call(Calculator.divide, 1, 4).exception(), OSError)
        assert child.describe_exit().startswith("Killed")


@pytest.mark.parametrize("data", [b"GET / HTTP/1.1\r\n\r\n", (3).to_bytes(8, "little") + b"abc", b"\x40" + bytes(9)])
def test_what_is_not_a_message_ends_the_connection(data):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(data)
        theirs.shutdown(socket.SHUT_WR)
        assert isinstance(Connection(SocketChannel(ours)).serve(), ConnectionError)
