import pytest

from moonlet import LLM
from tests.support import qwen


@pytest.fixture(scope="module")
def oracle(omni):
    return qwen.oracle(omni)


@pytest.fixture(scope="module", params=[1024, 7], ids=["whole", "chunked"])
def model(omni, request):
    with LLM(omni, dtype="float32", max_num_batched_tokens=request.param) as llm:
        yield llm
