import pytest
import torch
import triton
import triton.language as tl

from fixtures.gpu_offline import CARDS, META, Offline
from moonlet.cache.spec import PagedSpec
from moonlet.kernels.gpu.backend import Triton
from moonlet.kernels.gpu.paged import _share_out
from moonlet.kernels.interface import EXACT, PAGE_SIZE, Paging
from tests.kernels.cpu.test_attention import SHAPES
from tests.kernels.gpu.common import BFLOAT, HALF, backend, launched
from tests.kernels.gpu.paged_steps import GROUPED, LATENT, RAGGED, check_step
from tests.kernels.gpu.test_attention import check

SMALL = PagedSpec(1, 16, 16), 2


@pytest.mark.parametrize(("shape", "heads"), SHAPES)
def test_decoding(shape, heads):
    check(backend(EXACT, 1), shape, heads, [(1, 1), (1, 128), (1, 129), (1, 300)])


def splits_of(ops, sizes, shape=SMALL, **options):
    """Checks a step, and returns into how many splits the keys of each token were cut."""
    tasks = launched(ops)
    check_step(ops, *shape, sizes, **options)
    spans = tasks[-1].arguments[2]
    return spans[:, 1].tolist()


def test_a_long_sequence_among_short_ones_gets_most_of_the_card():
    """Four programs for each of 10 processors share 5,400 keys, 135 each. That is more than one round of the merge."""
    sizes = [(1, 3), (1, 5130), (1, 136), (1, 131)]
    assert splits_of(backend(EXACT, 10), sizes, decoding=4) == [1, 38, 2, 1]


def test_more_sequences_than_one_block(monkeypatch):
    monkeypatch.setattr("moonlet.kernels.gpu.paged._SEQUENCES_AT_ONCE", 4)
    sizes = [(1, length) for length in (5, 200, 1, 9, 300, 7, 2, 4, 129)]
    assert splits_of(backend(EXACT, 4), sizes, decoding=9) == [1, 2, 1, 1, 3, 1, 1, 1, 2]


@pytest.mark.parametrize("shape", [GROUPED, LATENT])
def test_a_padded_step_splits_the_keys_of_its_long_sequences_whatever_they_bring(shape):
    """A split has at least 128 keys for one token, and 1,024 for a turn."""
    assert splits_of(backend(HALF, 3), RAGGED, shape, sinks=True) == [3] + [2] * 20 + [1] * 39


@pytest.mark.parametrize(("window", "sees_ahead"), [(1, False), (200, False), (7, True)])
def test_nothing_before_a_window_is_read(window, sees_ahead, monkeypatch):
    monkeypatch.setattr("moonlet.kernels.gpu.paged._KEYS_FOR_EACH_ROW", 1)
    check_step(backend(HALF, 2), *GROUPED, RAGGED, window=window, sinks=window == 200, sees_ahead=sees_ahead)


@pytest.mark.parametrize("sequences", [1, 257])
@pytest.mark.parametrize(
    ("shape", "heads"), [(PagedSpec(4, 128, 128), 32), (PagedSpec(1, 576, 512, latent=True), 8)], ids=["GQA", "MLA"]
)
def test_20_tokens_on_100_000_keep_at_least_128_programs_of_an_h100_busy(shape, heads, sequences):
    """The launch is the one for Qwen3-Omni, or for a rank of Kimi-K2.5, alone or padded for a graph.

    Most programs of a padded step find nothing to do, so those that work are counted from the kernel's own plan.
    """
    ops = Triton(BFLOAT, META, Offline(CARDS["sm_90"]))
    tasks = launched(ops)
    table = ops.empty((sequences, 100_032 // PAGE_SIZE), torch.int32)
    paging = Paging(*(ops.empty((count,), torch.int32) for count in (20, 20, sequences + 1)), table)
    ops.paged_attention(ops.empty((20, heads, shape.key_width)), ops.new_cache(shape, 1), paging, 0.1)
    task = tasks[-2]
    *_, fewest_tokens, most_tokens, wanted, _ = task.arguments

    starts = torch.tensor([0] + [20] * sequences).int()
    lengths = torch.arange(100_001, 100_021).int()
    found = torch.tensor([-1]).int()
    last_part = -(-128 // shape.heads) - 1
    arguments = starts, lengths, found, sequences, fewest_tokens, most_tokens, last_part, wanted
    backend().stream.launch(task._replace(kernel=_sequence_of_part, programs=1, arguments=arguments))
    assert task.programs >= 128 and found.item() == 0


@triton.jit(do_not_specialize=["sequences"])
def _sequence_of_part(base, starts, lengths, found, sequences, fewest, most, part, wanted, C: tl.constexpr):
    sequence, _, _, _ = _share_out((starts, lengths, 0, sequences, fewest, most), sequences, part, wanted, C)
    tl.store(found, sequence)
