import pytest


@pytest.mark.parametrize(
    ("route", "status", "said"),
    [
        (
            "POST /chat/completions",
            404,
            "is POST /v1/chat/completions. The base URL of an OpenAI client must end in /v1",
        ),
        ("POST /completions", 404, "is POST /v1/completions"),
        ("POST /embeddings", 404, "is POST /v1/embeddings"),
        ("GET /models", 404, "is GET /v1/models"),
        ("POST /v1/chat/completion", 404, "is POST /v1/chat/completions"),
        ("POST /api/v1/chat/completions", 404, "is POST /v1/chat/completions"),
        ("POST /v1/v1/messages", 404, "is POST /v1/messages. This client adds its own prefix"),
        ("POST /v1/api/chat", 404, "is POST /api/chat"),
        ("GET /api/tag", 404, "is GET /api/tags"),
        ("GET /healthz", 404, "is GET /health"),
        ("GET /v1/chat/completions", 405, "takes POST, not GET"),
        ("GET /v1/realtime", 404, "is WebSocket /v1/realtime"),
    ],
)
def test_an_unknown_route_names_the_nearest(server, route, status, said):
    response = server.http.request(*route.split())
    assert response.status_code == status and said in response.text
