import pytest
import torch

from moonlet import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.kernels.platform import Platform
from moonlet.loading.hardware import Hardware
from moonlet.loading.memory_plan import plan_memory
from moonlet.loading.needs import MemoryNeeds
from moonlet.weights.loader import WeightInfo
from moonlet.weights.policy import Placement

GIB = 2**30


def plan(available, gpu=False, encoder=0, **settings):
    """4 GiB of weights, and 8 GiB of cache for the full context."""
    platform = Platform.of(torch.device("cuda" if gpu else "cpu"))
    home = Placement.on(platform)
    needs = MemoryNeeds(platform, [WeightInfo(4 * GIB, 4 * GIB, 0, home)], 2**16, 2**17, encoder_bytes=encoder)
    return plan_memory(EngineConfig.from_flags(model="m", **settings), needs, available)


def test_the_whole_context_is_offered_when_it_fits():
    assert plan(64 * GIB).context_length == 2**17


def test_the_context_shrinks_to_half_the_spare_memory():
    assert plan(9 * GIB).context_length == 2**15


def test_a_context_that_was_asked_for_may_take_all_spare_memory_and_never_shrinks():
    assert plan(9 * GIB, max_model_len=2**16).context_length == 2**16
    with pytest.raises(LoadError, match="lower --max-model-len"):
        plan(9 * GIB, max_model_len=2**16 + 1)


def test_weights_that_do_not_fit_give_both_numbers():
    with pytest.raises(LoadError, match=r"needs 5\.4 GB .* 3\.2 GB is available"):
        plan(3 * GIB)


def test_a_gpus_cache_takes_its_share_less_the_weights_and_the_largest_encoder_input():
    card, settings = Hardware(1, 80 * GIB, 79 * GIB), EngineConfig.from_flags(model="m", gpu_memory_utilization=0.5)
    assert card.budget(settings) == 40 * GIB and Hardware(1, 80 * GIB, 30 * GIB).budget(settings) == 30 * GIB
    assert [plan(40 * GIB, True, encoder).cache_bytes for encoder in (0, 2 * GIB)] == [33 * GIB, 31 * GIB]
