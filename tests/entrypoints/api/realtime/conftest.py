import pytest

from fixtures.servers import serving_here
from fixtures.voice import use_detector


@pytest.fixture(scope="package")
def server(omni):
    with serving_here(omni) as server:
        yield server


@pytest.fixture(autouse=True)
def detector(request, monkeypatch):
    """The one that a plain install has, unless a test asks for another."""
    use_detector(monkeypatch, getattr(request, "param", "built-in"))


@pytest.fixture
def prompts(server, monkeypatch):
    """The text of each prompt that asks the model for a reply."""
    seen, replies = [], server.engine.replies

    def watched(requests):
        seen.extend(server.engine.tokenizer.decode(each.prompt.tokens) for each in requests if each.params.max_tokens)
        return replies(requests)

    monkeypatch.setattr(server.engine, "replies", watched)
    return seen
