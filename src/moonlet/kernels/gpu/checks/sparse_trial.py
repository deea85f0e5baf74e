"""Makers, as in `trial`, for the arguments of sparse attention's ops."""

from torch import Tensor

from moonlet.kernels.gpu.card import blocks
from moonlet.kernels.gpu.checks.trial import Trial, cache_pages
from moonlet.kernels.index_cache import IndexCache, Selection
from moonlet.kernels.interface import PAGE_SIZE

_FIRST_SLOT = 1  # So the first group was begun in an earlier step.


def slots_in_order(trial: Trial, like: Tensor) -> Tensor:
    return trial.indices(range(_FIRST_SLOT, _FIRST_SLOT + trial.tokens))


def written_index(trial: Trial, like: IndexCache) -> IndexCache:
    cache = _random_index(trial, like, blocks(_FIRST_SLOT + trial.tokens, PAGE_SIZE))
    for tensor in cache.keys, cache.cos_sin, cache.raw_keys:
        trial.compared(tensor)
    return cache


def full_index(trial: Trial, like: IndexCache) -> IndexCache:
    return _random_index(trial, like, cache_pages(trial))


def selection(trial: Trial, like: Selection) -> Selection:
    """Every other token has the most keys that it can."""
    group_size = trial.arguments["group_size"]
    width = like.groups.shape[1]
    groups = trial.host_random.integers(0, cache_pages(trial) * PAGE_SIZE // group_size, (trial.tokens, width))
    lengths = trial.host_random.integers(1, width * group_size, trial.tokens)
    lengths[::2] = width * group_size - 1
    return Selection(trial.indices(groups), trial.indices(lengths))


def _random_index(trial: Trial, like: IndexCache, num_pages: int) -> IndexCache:
    pages = trial.random((num_pages, like.keys.stride(0)), like.keys.dtype)
    return IndexCache.within(pages, PAGE_SIZE, like.group_size, like.keys.shape[2], like.cos_sin.shape[2])
