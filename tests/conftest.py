import os

# Several tests and servers run at once, and OpenMP's idle threads would spin on the cores that the others need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch

# This is read when triton is imported, which transformers may do.
os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"

import random
import signal
from types import SimpleNamespace

import pytest
from huggingface_hub.constants import HF_HOME
from hypothesis import settings

from fixtures import kimi, miniatures, qwen
from fixtures.hub import hub  # noqa: F401
from moonlet import LLM
from moonlet.worker.logits import process_logits
from moonlet.worker.sampler import Sampler

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell that runs the tests in the background has them ignore Ctrl-C, and their servers would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Whole files that are slow: they interpret or compile kernels, sweep sizes and formats, or load model after model.
SLOW = [
    "entrypoints/api/realtime/test_input_audio.py",
    "entrypoints/api/test_limits.py",
    "entrypoints/cli/test_plan.py",
    "kernels/cpu/test_attention.py",
    "kernels/cpu/test_panels.py",
    "kernels/gpu/*",
    "layers/experts/test_on_disk.py",
    "layers/test_exchange.py",
    "models/qwen/test_omni_network.py",
    "models/qwen/test_talker.py",
    "worker/tiers/test_offload.py",
    "weights/gguf/test_types.py",
]


def pytest_collection_modifyitems(items):
    for item in items:
        if any(map(item.path.match, SLOW)):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def own_weight_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", HF_HOME)  # downloads stay where they are
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def only_the_tests_of_gpus_take_the_card():
    """Other tests start many models at once, and some are of what only a CPU does."""
    with pytest.MonkeyPatch.context() as patch:
        if torch.cuda.is_available():
            torch.cuda.init()  # The variable is read only until now, so it hides the card from child processes alone.
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            patch.setattr("moonlet.loading.hardware._looks_for_gpu", lambda settings: False)
        yield


@pytest.fixture(scope="session", autouse=True)
def engines_draw_seeds_from_the_global_generator():
    with pytest.MonkeyPatch.context() as patch:
        source = SimpleNamespace(Random=lambda seed: random if seed is None else random.Random(seed))
        patch.setattr("moonlet.engine.intake.random", source)
        yield


@pytest.fixture(autouse=True)
def seeded():
    """A test gets the same random numbers on every run, whichever tests ran before it."""
    random.seed(0)
    torch.manual_seed(0)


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


@pytest.fixture(scope="session")
def kimi_vl(tmp_path_factory):
    return kimi.vl(tmp_path_factory.mktemp("kimi_vl"))


@pytest.fixture(scope="session")
def kimi_k2(tmp_path_factory):
    return kimi.k2(tmp_path_factory.mktemp("kimi_k2"))


@pytest.fixture(scope="session")
def omni(tmp_path_factory):
    return qwen.omni(tmp_path_factory.mktemp("omni"))


@pytest.fixture
def script(monkeypatch):
    """`script(engine, text)` makes this process's models want to write that. Grammars can still overrule them."""

    def write(engine, text):
        tokens = engine.tokenizer.encode(text)

        # The place in the text is kept on the sampler, so that the copies that verify a draft have it too.
        def scripted(logits, samplers):
            for row, sampler in zip(logits, samplers, strict=True):
                row[tokens[getattr(sampler, "script_place", 0)]] = 1000
            process_logits(logits, samplers)

        def followed(sampler, token):
            place = getattr(sampler, "script_place", 0)
            if place + 1 < len(tokens) and token == tokens[place]:
                sampler.script_place = place + 1
            accept(sampler, token)

        monkeypatch.setattr("moonlet.worker.batch_sampler.process_logits", scripted)
        monkeypatch.setattr(Sampler, "accept", followed)

    accept = Sampler.accept
    return write
