import pytest

from fixtures import kimi_hybrids
from moonlet import LLM


@pytest.fixture(scope="module")
def k2(kimi_k2):
    with LLM(kimi_k2, dtype="float32") as llm:
        yield llm


@pytest.fixture(scope="session")
def kimi_linear(tmp_path_factory):
    return kimi_hybrids.linear(tmp_path_factory.mktemp("kimi_linear"))


@pytest.fixture(scope="session")
def kimi_k3(tmp_path_factory):
    return kimi_hybrids.k3(tmp_path_factory.mktemp("kimi_k3"))
