import pytest
import torch

from moonlet.cache.spec import PagedSpec
from moonlet.kernels.interface import EXACT, PAGE_SIZE, Paging
from moonlet.kernels.reference import Reference
from tests.kernels.cpu.test_attention import SHAPES
from tests.kernels.gpu.common import backend, close
from tests.kernels.gpu.test_attention import check


@pytest.mark.parametrize(("shape", "heads"), SHAPES)
def test_decoding(shape, heads):
    check(backend(EXACT, 1), shape, heads, [(1, 1), (1, 128), (1, 129), (1, 300)])


def parts_of(ops, lengths):
    """Checks sequences of these lengths, and tells into how many parts each was split."""
    lengths, tasks, run = torch.tensor(lengths).int(), [], ops.stream.run
    ops.stream.run = lambda task: (tasks.append(task), run(task))
    count, pages = len(lengths), -(-int(lengths.max()) // PAGE_SIZE)
    cache, q = ops.new_cache(PagedSpec(1, 16, 16), pages), torch.randn(count, 2, 16)
    cache.keys.normal_(), cache.values.normal_()
    table = torch.stack([torch.randperm(pages) for _ in range(count)]).int()
    paging = Paging(lengths, lengths, torch.arange(count + 1).int(), table, count)
    close(*(each.paged_attention(q, cache, paging, 0.5) for each in (ops, Reference(EXACT))), EXACT)
    return tasks[-1].arguments[2][1::2].tolist()


def test_a_long_sequence_among_short_ones_gets_most_of_the_card():
    """Four programs for each of 10 processors share 5,400 keys, 135 each. That is more than one round of the merge."""
    assert parts_of(backend(EXACT, 10), [3, 5130, 136, 131]) == [1, 38, 2, 1]


def test_more_sequences_than_one_block(monkeypatch):
    monkeypatch.setattr("moonlet.kernels.gpu.decode._SEQUENCES_AT_ONCE", 4)
    assert parts_of(backend(EXACT, 4), [5, 200, 1, 9, 300, 7, 2, 4, 129]) == [
        1,
        2,
        1,
        1,
        3,
        1,
        1,
        1,
        2,
    ]
