import httpx

from tests.support.servers import serving

HI = [{"role": "user", "content": "Hi"}]


def test_keys_guard_all_but_health_and_preflights(llama):
    with serving(llama, "--api-key", "one", "two", "--allowed-origins", '["http://app.test"]', api_key="two") as server:
        assert server.http.get("/version", headers={"X-Request-Id": "r1"}).headers["x-request-id"] == "r1"
        assert server.anthropic.messages.count_tokens(model="m", messages=HI).input_tokens > 0
        with httpx.Client(base_url=server.url, headers={"Authorization": "Bearer three"}, trust_env=False) as stranger:
            statuses = [stranger.get(path).status_code for path in ("/health", "/ping", "/metrics", "/v1/models")]
            assert [*statuses, stranger.post("/tokenize").status_code] == [200, 200, 401, 401, 401]
            for origin, status in ("http://app.test", 200), ("http://other.test", 400):
                headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
                assert stranger.options("/v1/chat/completions", headers=headers).status_code == status
