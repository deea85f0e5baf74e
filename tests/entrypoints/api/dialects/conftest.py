import pytest

from fixtures.servers import serving_here


@pytest.fixture(scope="module")
def k2(kimi_k2):
    with serving_here(kimi_k2) as server:
        yield server


@pytest.fixture
def prompts(k2, monkeypatch):
    """The text of each prompt that the server has the model read."""
    seen = []
    make_replies = k2.engine.replies

    def replies(requests):
        seen.extend(k2.engine.tokenizer.decode(request.prompt.tokens) for request in requests)
        return make_replies(requests)

    monkeypatch.setattr(k2.engine, "replies", replies)
    return seen
