"""Collectives and messages over Gloo, with a thread for each rank."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from moonlet.distributed.group import COMPRESSED_FROM, Group


def summed(parts, bits):
    store = dist.HashStore()

    def run(rank):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device("127.0.0.1")]
        group = Group(dist.ProcessGroupGloo(store, rank, len(parts), options), bits)
        group.sum(result := parts[rank].clone(), compressible=True)
        return result, group

    with ThreadPoolExecutor(len(parts)) as pool:
        return [result for result, _ in list(pool.map(run, range(len(parts))))]


@pytest.mark.parametrize("bits", [8, 4])
def test_a_compressed_sum_errs_by_two_roundings_and_is_the_same_on_all_ranks(bits):
    parts = torch.randn(3, COMPRESSED_FROM // 100 + 1, 100, generator=torch.Generator().manual_seed(0))
    first, *others = summed(parts, bits)
    assert all(torch.equal(first, other) for other in others)
    # The largest of 32 normal values is about 2.4 deviations. A rounding errs by a step over the root of 12.
    expected = 2.4 / (2 ** (bits - 1) - 1) / 12**0.5 * 2**0.5
    assert (first - parts.sum(0)).norm() / parts.sum(0).norm() == pytest.approx(expected, rel=0.1)


def test_a_large_channel_does_not_wipe_out_its_neighbours():
    parts = torch.randn(2, COMPRESSED_FROM // 32, 32)
    parts[..., 3] = 16  # by itself it would set a step of 16 / 7, and two parts and their sum would err by 1.6
    assert (summed(parts, 4)[0] - parts.sum(0)).std() < 0.8


def test_a_small_sum_is_never_compressed():
    parts = torch.randn(2, COMPRESSED_FROM - 1)
    assert torch.equal(summed(parts, 4)[0], parts.sum(0))
