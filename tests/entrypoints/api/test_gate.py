import httpx
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from fixtures.samples import user
from fixtures.servers import serving_here
from fixtures.waiting import eventually

CHAT = "/v1/chat/completions"
FOREIGN = {"Origin": "https://other.example"}
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
HELLO = {"messages": user("Hi"), "max_tokens": 1}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def keyless(llama):
    with serving_here(llama, root_path="/llm", disable_fastapi_docs=True) as server:
        yield server


@pytest.fixture(scope="module")
def keyed(llama, tmp_path_factory):
    pages = tmp_path_factory.mktemp("pages")
    with serving_here(llama, api_key=["none", "two"], max_open_requests=2, prefix_cache_dir=pages) as server:
        yield server


def handshake(server, origin):
    try:
        with connect(server.url.replace("http", "ws") + "/v1/realtime", origin=origin, proxy=None):
            return 101
    except InvalidStatus as refusal:
        return refusal.response.status_code


def test_a_foreign_page_is_refused_in_every_form_that_a_browser_sends(keyless):
    responses = [
        keyless.http.post(CHAT, json=HELLO, headers=FOREIGN),
        keyless.http.post(CHAT, json=HELLO, headers=FOREIGN | {"Content-Type": "text/plain"}),
        keyless.http.post("/v1/audio/transcriptions", files={"file": b"x"}, headers=FOREIGN),
        keyless.http.post("/llm/reset_prefix_cache", headers={"Origin": "null"}),
        keyless.http.options(CHAT, headers=FOREIGN | PREFLIGHT),
        keyless.http.delete("/v1/responses/x", headers=FOREIGN),
        keyless.http.get("/v1/models", headers={"Host": "other.example"}),
        keyless.http.post("/v1/messages", json=HELLO, headers=FOREIGN),
    ]
    for response in responses:
        assert response.status_code == 403
        assert "--allowed-origins" in response.json()["error"]["message"]
        assert "access-control-allow-origin" not in response.headers
    assert responses[-1].json()["error"]["type"] == "permission_error"
    assert handshake(keyless, FOREIGN["Origin"]) == 403


def test_its_own_pages_and_those_on_loopback_may_read_their_replies(keyless):
    for origin in keyless.url, "http://localhost:3000":
        preflight = keyless.http.options(CHAT, headers={"Origin": origin} | PREFLIGHT)
        reply = keyless.http.post(CHAT, json=HELLO, headers={"Origin": origin})
        for response in preflight, reply:
            assert response.status_code == 200
            assert response.headers["access-control-allow-origin"] == origin
        assert handshake(keyless, origin) == 101


def test_the_openapi_document_can_be_switched_off(keyless):
    assert keyless.http.get("/openapi.json").status_code == 404


def test_keys_guard_all_but_health_and_preflights(keyed):
    assert keyed.http.get("/version", headers={"X-Request-Id": "r1"}).headers["x-request-id"] == "r1"
    assert keyed.anthropic.messages.count_tokens(model="m", messages=user("Hi")).input_tokens > 0
    with httpx.Client(base_url=keyed.url, headers=bearer("three"), trust_env=False) as stranger:
        statuses = [stranger.get(path).status_code for path in ("/health", "/ping", "/metrics", "/v1/models")]
        assert statuses == [200, 200, 401, 401]
        assert stranger.post("/tokenize").status_code == 401
        assert stranger.options(CHAT, headers=FOREIGN | PREFLIGHT).status_code == 200


def test_a_page_that_knows_the_key_may_be_anywhere(keyed):
    response = keyed.http.post(CHAT, json=HELLO, headers=FOREIGN | {"Host": "llm.example"})
    assert response.status_code == 200
    assert response.headers["access-control-allow-origin"] == "*"


def test_one_key_cannot_fill_the_open_requests(keyed):
    def tokenize(key):
        return keyed.http.post("/tokenize", json={"prompt": "Hi"}, headers=bearer(key))

    def unfinished_body():
        yield b'{"prompt": '
        eventually(lambda: keyed.http.get("/load").json()["server_load"] == 1)
        refused = tokenize("none")
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert tokenize("two").status_code == 200
        yield b'"Hi", "max_tokens": 1}'

    assert keyed.http.post("/v1/completions", content=unfinished_body()).status_code == 200


def test_a_key_resets_only_its_own_prefixes(keyed):
    def cached_tokens(key):
        body = {"prompt": [*range(30, 70)], "max_tokens": 1}
        usage = keyed.http.post("/v1/completions", json=body, headers=bearer(key)).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    cached_tokens("none")
    cached_tokens("two")
    assert keyed.http.post("/reset_prefix_cache?reset_external=true").status_code == 403
    assert keyed.http.post("/reset_prefix_cache").json() == {"success": True}
    assert [cached_tokens("two"), cached_tokens("none"), cached_tokens("none")] == [32, 0, 32]
