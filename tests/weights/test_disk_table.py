"""This covers `file_rows.py` too."""

import errno
import os

import numpy as np
import pytest
import torch

from fixtures import copies
from moonlet.common.errors import EngineError, LoadError
from moonlet.weights.disk_table import find_table

WIDTH = 160
SHARD_ROWS = [5, 5, 5, 5, 5, 5, 5, 5, 5, 5, 5, 2]  # In the order of their names, shard 10 would come before shard 2.
ROWS = np.array([0, 4, 5, 12, 49, 50, 56])


def stored_table(folder, quantize, shared=()):
    """Returns the table and its exact values. The tensors named in `shared` are stored once, and not for each shard."""
    torch.manual_seed(0)
    whole, exact = quantize(torch.randn(sum(SHARD_ROWS), WIDTH))
    tensors = {}
    for name, tensor in whole.items():
        if name in shared:
            tensors[f"table.{name}"] = tensor
        else:
            pieces = tensor.split(SHARD_ROWS) if tensor.ndim == 2 else [tensor] * len(SHARD_ROWS)
            tensors |= {f"table.shard_{index}.{name}": piece.clone() for index, piece in enumerate(pieces)}
    source = copies.source_of(folder, tensors)
    table = find_table(source, "table", WIDTH, usual_rows=0)
    source.check_all_used()
    return table, exact


def bfloat16(weights):
    return {"weight": weights.bfloat16()}, weights.bfloat16().float()


@pytest.mark.parametrize(
    ("quantize", "shared", "row_bytes"),
    [
        (bfloat16, (), 320),
        (copies.FORMATS["bytes modelopt"].quantize, ("weight_scale",), 160),
        (copies.FORMATS["fp4 modelopt"].quantize, ("weight_scale_2",), 90),
        (copies.FORMATS["fp4 modelopt"].quantize, (), 90),
    ],
    ids=["bfloat16", "FP8", "NVFP4", "NVFP4 with a scale for each shard"],
)
def test_rows_come_from_their_shards(tmp_path, quantize, shared, row_bytes):
    stored, exact = stored_table(tmp_path, quantize, shared)
    assert (stored.num_rows, stored.nbytes) == (57, 57 * row_bytes)
    table = stored.open()
    table.prefetch(ROWS)
    torch.testing.assert_close(table.read(ROWS), exact[ROWS], rtol=1e-6, atol=0)


def test_scales_by_row_are_refused(tmp_path):
    with pytest.raises(LoadError, match=r"table\.weight_scale is missing or is not a single number"):
        stored_table(tmp_path, copies.FORMATS["bytes fp8"].quantize)


def _fail(*arguments):
    raise OSError(errno.EIO, "Input/output error")


@pytest.mark.parametrize(("pread", "cause"), [(_fail, "Input/output error"), (lambda *_: b"ab", "ends too soon")])
def test_a_read_that_fails_says_why_and_a_prefetch_says_nothing(tmp_path, monkeypatch, pread, cause):
    table = stored_table(tmp_path, bfloat16)[0].open()
    monkeypatch.setattr(os, "posix_fadvise", _fail, raising=False)
    monkeypatch.setattr(os, "pread", pread)
    table.prefetch(ROWS)
    with pytest.raises(EngineError, match=cause):
        table.read(ROWS)


def test_the_file_may_be_deleted_but_not_written_to(tmp_path):
    stored, exact = stored_table(tmp_path, bfloat16)
    table = stored.open()
    [path] = tmp_path.glob("*.safetensors")
    with path.open("r+b") as file:
        path.unlink()
        assert torch.equal(table.read(ROWS), exact[ROWS])
        os.truncate(file.fileno(), 100)
    with pytest.raises(EngineError, match="was changed"):
        table.read(ROWS)
