import pytest
from hypothesis import settings

from moonlet import LLM
from tests.support import miniatures

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return miniatures.llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def granite(tmp_path_factory):
    return miniatures.granite(tmp_path_factory.mktemp("granite"))


@pytest.fixture(scope="session")
def smolvlm(tmp_path_factory):
    return miniatures.smolvlm(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="session")
def llm(smolvlm):
    with LLM(smolvlm, dtype="float32") as llm:
        yield llm
