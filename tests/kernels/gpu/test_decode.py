import pytest
import torch

from moonlet.kernels.interface import EXACT, PAGE_SIZE, CacheShape, Paging
from moonlet.kernels.reference import Reference
from tests.kernels.cpu.test_attention import SHAPES
from tests.kernels.gpu.common import backend, close
from tests.kernels.gpu.test_attention import check


@pytest.mark.parametrize(("shape", "heads"), SHAPES)
def test_decoding(shape, heads):
    check(backend(EXACT, 1), shape, heads, [(1, 1), (1, 128), (1, 129), (1, 300)])


def parts_of(ops, lengths, heads=2):
    """Checks sequences whose tokens see so many keys, and tells into how many parts each was split."""
    lengths, tasks, run = torch.tensor(lengths).int(), [], ops.stream.run
    ops.stream.run = lambda task: (tasks.append(task), run(task))
    (count, width), pages = lengths.shape, -(-int(lengths.max()) // PAGE_SIZE)
    cache, q = ops.new_cache(CacheShape(1, 16, 16), pages), torch.randn(count * width, heads, 16)
    cache.keys.normal_(), cache.values.normal_()
    table = torch.stack([torch.randperm(pages) for _ in range(count)]).int()
    paging = Paging(lengths, lengths.flatten(), torch.arange(count + 1).int() * width, table, count, width)
    close(*(each.paged_attention(q, cache, paging, 0.5) for each in (ops, Reference(EXACT))), EXACT)
    return tasks[-1].arguments[2][1::2].tolist()


def test_a_long_sequence_among_short_ones_gets_most_of_the_card():
    """Four programs for each of 10 processors share 5,400 keys, 135 each. That is more than one round of the merge."""
    assert parts_of(backend(EXACT, 10), [[3], [5130], [136], [131]]) == [1, 38, 2, 1]


def test_more_sequences_than_one_block(monkeypatch):
    monkeypatch.setattr("moonlet.kernels.gpu.decode._SEQUENCES_AT_ONCE", 4)
    assert parts_of(backend(EXACT, 4), [[5], [200], [1], [9], [300], [7], [2], [4], [129]]) == [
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


@pytest.mark.parametrize("heads", [2, 48])
def test_a_few_tokens_for_each_sequence(heads):
    """The first token of the second sequence sees nothing of its last part."""
    parts = parts_of(backend(EXACT, 4), [[1, 2, 3], [128, 129, 130], [1299, 1300, 1301]], heads)
    assert parts[2] > 1
