import pytest

from moonlet import LLM


@pytest.fixture(scope="module")
def k2(kimi_k2):
    with LLM(kimi_k2, dtype="float32") as llm:
        yield llm
