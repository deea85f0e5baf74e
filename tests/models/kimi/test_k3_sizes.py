"""Kimi-K3 at its real sizes, without its weights."""

import pytest
import torch

from fixtures.dimensions import KIMI_K3, written
from moonlet.config.engine import EngineConfig
from moonlet.loading.model_spec import ModelSpec
from moonlet.weights.policy import Policy


def needs_of(folder, rank=0, **flags):
    spec = ModelSpec.of(EngineConfig.from_flags(model=written(KIMI_K3, folder), **flags))
    return spec.estimate(Policy.of(spec.settings, gpu=True), rank)


def test_the_weights_and_caches_have_the_published_sizes(tmp_path):
    needs = needs_of(tmp_path)
    assert sum(weight.essential_bytes for weight in needs.weights) == pytest.approx(1561e9, rel=5e-4)
    assert needs.token_bytes == 24 * 576 * torch.bfloat16.itemsize
    matrices_and_convolution = 96 * 128 * 128 + 3 * 3 * 96 * 128
    assert needs.cache.state_bytes == 69 * matrices_and_convolution * torch.float32.itemsize


def test_eight_ranks_hold_little_twice(tmp_path):
    """Each has the latent's first projection and the routers whole, which are under 4% of its share."""
    assert 1561e9 / 8 < needs_of(tmp_path, tensor_parallel_size=8).resident_bytes < 1.04 * 1561e9 / 8
