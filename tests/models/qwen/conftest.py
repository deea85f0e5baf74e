import pytest

from fixtures import qwen
from moonlet import LLM


@pytest.fixture(scope="module")
def oracle(omni):
    return qwen.oracle(omni)


@pytest.fixture(scope="module", params=[1024, 7], ids=["whole", "chunked"])
def model(omni, request):
    with LLM(omni, dtype="float32", max_num_batched_tokens=request.param) as llm:
        yield llm
