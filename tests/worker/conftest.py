import pytest
import torch
import transformers

from moonlet.config.engine import EngineConfig
from moonlet.distributed.process_rank import ProcessRank
from moonlet.loading.load import load
from moonlet.loading.model_spec import ModelSpec


@pytest.fixture
def load_workers():
    """It loads a model on the test's own thread, with no engine around it."""

    def start(folder, **flags):
        settings = EngineConfig.from_flags(model=str(folder), **{"dtype": "float32", "threads": 1} | flags)
        return load(ModelSpec.of(settings), lambda *done: None, ProcessRank()).workers

    threads = torch.get_num_threads()
    with torch.inference_mode():
        yield start
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def reference(llama):
    return transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
