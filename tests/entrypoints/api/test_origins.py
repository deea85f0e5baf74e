import pytest

from moonlet.common.errors import LoadError
from moonlet.entrypoints.api.options import ServerOptions
from moonlet.entrypoints.api.origins import OriginPolicy


def passes(headers, listed=None, listen="127.0.0.1", address="127.0.0.1", keys=False):
    return OriginPolicy(listed, listen, keys).refusal({"host": "127.0.0.1:8000"} | headers, address) is None


@pytest.mark.parametrize(
    "origin",
    ["http://localhost:3000", "https://app.localhost", "http://127.0.0.2", "http://[::1]:5173", "tauri://localhost"],
)
def test_pages_on_loopback_pass_whatever_is_listed(origin):
    assert passes({"origin": origin})
    assert passes({"origin": origin}, listed=["https://a.example"])


@pytest.mark.parametrize(
    "origin",
    [
        *("https://a.example", "http://192.168.1.9:8000", "http://0.0.0.0:8000", "chrome-extension://abc"),
        *("http://localhost.a.example", "http://127.0.0.1.a.example", "http://notlocalhost"),
        *("http://a.example@localhost", "http://a.example/localhost", "http://[::1", "http://localhost:x"),
        *("null", "", "localhost", "file://"),
    ],
)
def test_other_pages_need_a_key_or_a_star(origin):
    assert not passes({"origin": origin})
    assert passes({"origin": origin}, keys=True)
    assert passes({"origin": origin}, listed=["*"])
    assert not passes({"origin": origin}, keys=True, listed=[])


def test_a_listed_origin_is_matched_as_a_browser_writes_it():
    listed = ["https://A.example:443/", "null"]
    assert passes({"origin": "https://a.example"}, listed)
    assert passes({"origin": "null"}, listed)
    for origin in "http://a.example", "https://a.example:8443", "https://a.example.org", "https://b.a.example":
        assert not passes({"origin": origin}, listed)


@pytest.mark.parametrize("address", ["127.0.0.1", "::1", "::ffff:127.0.0.1"])
def test_a_rebound_name_is_refused_on_loopback(address):
    for host in "a.example:8000", "localhost.a.example", "127.0.0.1.a.example", "a.example@localhost", "[":
        assert not passes({"host": host}, address=address)
        assert not passes({"host": host, "origin": f"http://{host}", "sec-fetch-site": "same-origin"}, address=address)
        assert passes({"host": host}, address=address, keys=True, listed=[])
    for host in "localhost", "LocalHost.:8000", "[::1]:8000", "0.0.0.0:8000", "host.docker.internal:8000":
        assert passes({"host": host}, address=address)


def test_a_server_answers_to_its_own_host_flag_and_to_listed_sites():
    assert passes({"host": "box:8000"}, listen="box", address="127.0.1.1")
    assert passes({"host": "llm.example", "origin": "https://llm.example"}, listed=["https://llm.example"])


@pytest.mark.parametrize(("listen", "address"), [("0.0.0.0", "127.0.0.1"), ("::", "::1"), ("10.0.0.5", "10.0.0.5")])
def test_a_server_on_the_network_has_any_name_but_only_its_own_pages(listen, address):
    host = "moonlet.default.svc:8000"
    assert passes({"host": host}, listen=listen, address=address)
    assert passes({"host": host, "origin": f"http://{host}"}, listen=listen, address=address)
    for origin in "https://a.example", "http://moonlet.default.svc:9000":
        assert not passes({"host": host, "origin": origin}, listen=listen, address=address)
    assert passes({"host": "box:8000", "origin": "http://box:8000"}, listen=listen, address=address)
    assert passes({"host": "a.example"}, listen=listen, address=address)
    rebound = {"host": "a.example", "origin": "http://a.example"}
    assert not passes(rebound, listen=listen, address=address)
    assert passes(rebound, listed=["http://a.example"], listen=listen, address=address)


def test_all_extensions_of_a_browser_can_be_listed_together():
    listed = ServerOptions(allowed_origins=["moz-extension://*"]).allowed_origins
    assert passes({"origin": "moz-extension://0f3a"}, listed)
    assert not passes({"origin": "chrome-extension://abc"}, listed)


def test_the_playground_works_behind_a_proxy_that_replaces_the_host():
    assert passes({"origin": "https://llm.example", "sec-fetch-site": "same-origin"})
    assert not passes({"origin": "https://a.example", "sec-fetch-site": "same-site", "x-forwarded-host": "a.example"})


@pytest.mark.parametrize("text", ["a.example", "https://*.example", "https://*", "https://a.example/page"])
def test_a_listed_origin_that_no_browser_could_send_stops_the_start(text):
    with pytest.raises(LoadError, match="--allowed-origins"):
        ServerOptions(allowed_origins=[text])
