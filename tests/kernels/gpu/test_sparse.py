"""The indexer, sparse attention and the ops on residual streams."""

import torch

from moonlet.kernels.gpu import sparse
from tests.kernels.gpu.common import backend
from tests.kernels.stream_checks import check_stream_ops
from tests.kernels.test_sparse import check_select_groups, check_sparse_attention, check_store_index_keys


def test_the_ops_on_streams():
    check_stream_ops(backend(), 3, 520)


def test_the_index_write():
    check_store_index_keys(backend(), dtype=torch.float16)


def test_the_selection_in_several_launches_and_tiles(monkeypatch):
    monkeypatch.setattr(sparse, "SCORES_AT_ONCE", 500)
    monkeypatch.setattr(sparse, "_RANKED_GROUPS", 32)
    monkeypatch.setattr(sparse, "_SEQUENCES_AT_ONCE", 2)
    spans = [range(298, 300), range(0), range(21, 26), range(1, 2), range(0)]
    check_select_groups(backend(), spans, dtype=torch.float16)


def test_sparse_attention_in_several_launches(monkeypatch):
    monkeypatch.setattr(sparse, "ROWS_AT_ONCE", 4)
    check_sparse_attention(backend())
