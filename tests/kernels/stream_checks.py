"""The check of the ops on residual streams that every fast backend passes.

`tests/models/qwen/test_flash_network.py` holds the reference's against `transformers`.
"""

import torch

from moonlet.kernels.interface import EXACT
from moonlet.kernels.reference import Reference


def check_stream_ops(ops, count, width):
    def results(backend):
        torch.manual_seed(0)
        x, other = (rows.unflatten(1, (count, width)) for rows in torch.randn(3, 2 * count * width).chunk(2, 1))
        other[1] = 0  # Its match has no sign.
        branch = torch.randn(3, width)
        found = [backend.stream_norm(x, torch.randn(count, width), 1e-5), backend.mix_streams(x, other)]
        found.append(backend.gate_by_match(x, other, branch))
        backend.add_to_streams(x, branch, torch.randn(3, count))
        return [*found, x, other, branch]

    torch.testing.assert_close(results(ops), results(Reference(EXACT)), rtol=1e-5, atol=1e-5)
