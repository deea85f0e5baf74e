"""Steps of paged attention that both Triton's kernels and the floor must get right."""

from itertools import accumulate

import torch

from moonlet.cache.spec import PagedSpec
from moonlet.kernels.interface import PAGE_SIZE, Paging
from moonlet.kernels.reference import Reference
from tests.kernels.gpu.common import close

GROUPED = PagedSpec(2, 16, 16), 6
LATENT = PagedSpec(1, 48, 32, latent=True), 4
# Each is a sequence's new tokens and its length. As in a padded step, one has no tokens and their order is free.
RAGGED = [(1, 300), (20, 1500), (1, 1), (0, 0), (37, 37), (1, 40), (0, 0)]


def check_step(ops, shape, heads, sizes, *, decoding=0, window=None, sinks=False, sees_ahead=False, bounds=None):
    """Every slot that no token may see holds NaN, and that includes those before a window."""
    most_pages = max(-(-length // PAGE_SIZE) for _, length in sizes) + 1
    table = torch.randperm(len(sizes) * most_pages).view(len(sizes), most_pages)
    reference = Reference(ops.precision)
    cache = reference.new_cache(shape, table.numel())
    for stored in [cache.keys] if shape.latent else [cache.keys, cache.values]:
        contents = torch.full(stored.shape, torch.nan)
        for pages, (new, length) in zip(table, sizes, strict=True):
            seen = torch.arange(max(0, length - new + 1 - window) if window else 0, length)
            contents[pages[seen // PAGE_SIZE] * PAGE_SIZE + seen % PAGE_SIZE] = torch.randn(
                len(seen), *stored.shape[1:]
            )
        stored.copy_(contents)

    lengths = [position + 1 for new, length in sizes for position in range(length - new, length)]
    ends = [length for new, length in sizes for _ in range(new)]
    starts = [0, *accumulate(new for new, _ in sizes)]
    q = torch.randn(len(lengths), heads, shape.key_width).to(ops.dtype)
    sink_scores = torch.randn(heads) + 3

    def attended(backend):
        def indices(values):
            return torch.as_tensor(values).int().to(backend.device)

        own = backend.new_cache(shape, table.numel())
        own.keys.copy_(cache.keys)
        own.values.copy_(cache.values)
        layout = indices(lengths), indices(lengths), indices(starts), indices(table), decoding
        paging = Paging(*layout, ends=indices(ends) if sees_ahead else None, bounds=bounds)
        own_sinks = sink_scores.to(backend.device) if sinks else None
        return backend.paged_attention(q.to(backend.device), own, paging, 0.4, window, own_sinks).cpu()

    close(attended(ops), attended(reference), ops.precision)
