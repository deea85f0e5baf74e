import base64
import itertools
import socket
import time

import pytest

from fixtures.servers import hosting
from moonlet import RequestError
from moonlet.inputs.media.fetch import Fetcher

DATA = bytes(range(250, 256)) * 20 + b"!"


def drip():
    for _ in range(100):
        yield b"x"
        time.sleep(0.02)


@pytest.fixture
def site():
    routes = {
        "/file": (200, {}, DATA),
        "/moved": (302, {"Location": "/file"}, b""),
        "/loop": (302, {"Location": "/loop"}, b""),
        "/slow": (200, {}, drip),
        "/slow-headers": (None, {}, lambda: itertools.chain([b"HTTP/1.1 200 OK\r\nA: "], drip())),
        "/to-file": (302, {"Location": "file:///nowhere"}, b""),
    }
    with hosting(routes) as (port, seen):
        routes["/elsewhere"] = 302, {"Location": f"http://localhost:{port}/file"}, b""
        yield port, seen


@pytest.mark.parametrize(
    "text",
    [
        base64.b64encode(DATA).decode(),
        base64.encodebytes(DATA).decode().replace("\n", "\r\n"),
        base64.urlsafe_b64encode(DATA).decode().rstrip("="),
        base64.b64encode(DATA).decode().replace("+", "%2B"),
    ],
)
@pytest.mark.parametrize("piece", [3, 4, 5, 2**20])
def test_base64_as_clients_send_it(text, piece, monkeypatch):
    monkeypatch.setattr("moonlet.inputs.media.fetch._PIECE", piece)
    assert Fetcher()(f"data:image/png;base64,{text}") == DATA


@pytest.mark.parametrize(
    "url", ["data:image/png;base64,@@@@", "data:;base64,AAAAA", "data:image/png", "ftp://127.0.0.1/a", "photo.png", 5]
)
def test_bad_urls(url):
    with pytest.raises(RequestError):
        Fetcher()(url)


def test_a_named_host_is_fetched_through_redirects_under_its_own_name(site):
    port, seen = site
    assert Fetcher(["localhost"])(f"http://localhost:{port}/moved") == DATA
    assert seen == [(f"localhost:{port}", "/moved"), (f"localhost:{port}", "/file")]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"])
def test_loopback_is_closed_unless_named(site, host):
    port, seen = site
    with pytest.raises(RequestError, match="private address"):
        Fetcher()(f"http://{host}:{port}/file")
    assert not seen


@pytest.mark.parametrize(
    "address", ["10.0.0.1", "192.168.0.1", "169.254.0.1", "100.64.0.1", "fe80::1", "64:ff9b::a00:1"]
)
def test_a_name_is_judged_by_the_address_that_it_resolves_to(address, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: [(0, 0, 0, "", (address, 0))])
    monkeypatch.setattr(socket, "create_connection", lambda *args, **kwargs: pytest.fail("it tried to connect"))
    with pytest.raises(RequestError, match="private address"):
        Fetcher()("http://pictures.test/a.png")


@pytest.mark.parametrize(
    ("path", "limits", "cause"),
    [
        ("/elsewhere", {}, "not among --allowed-media-domains"),
        ("/to-file", {}, "other than http"),
        ("/loop", {}, "redirects more than"),
        ("/missing", {}, "HTTP 404"),
        ("/file", {"max_bytes": 100}, "larger than the limit"),
        ("/slow-headers", {"seconds": 0.2}, "more than 0.2 seconds"),
        ("/slow", {"seconds": 0.2}, "more than 0.2 seconds"),
    ],
)
def test_refusals(site, path, limits, cause):
    with pytest.raises(RequestError, match=cause):
        Fetcher(["127.0.0.1"], **limits)(f"http://127.0.0.1:{site[0]}{path}")


def test_files_must_lie_inside_the_allowed_folder(tmp_path):
    (folder := tmp_path / "open").mkdir()
    (folder / "a b.png").write_bytes(DATA)
    (tmp_path / "outside").write_bytes(b"outside")
    (folder / "link").symlink_to(tmp_path / "outside")

    fetch = Fetcher(allowed_folder=str(folder))
    assert fetch((folder / "a b.png").as_uri()) == DATA
    for name in "link", "../outside":
        with pytest.raises(RequestError, match="outside --allowed-local-media-path"):
            fetch(f"{folder.as_uri()}/{name}")
    with pytest.raises(RequestError, match="--allowed-local-media-path"):
        Fetcher()((folder / "a b.png").as_uri())
