import threading
from contextlib import nullcontext
from functools import partial

import pytest
import torch

from moonlet.kernels.gpu import staging
from moonlet.kernels.matrix import Matrix


def test_jobs_run_together_and_come_back_in_order():
    together = threading.Barrier(3, timeout=30)

    def job(number):
        together.wait()
        return number

    assert list(staging.ahead((partial(job, n) for n in range(9)), 3)) == list(range(9))


def test_reading_stays_a_bounded_way_ahead():
    jobs = (partial(int, n) for n in range(100))
    assert next(staging.ahead(jobs, 2)) == 0 and next(jobs)() == 4


def test_a_failed_read_raises_in_its_turn():
    results = staging.ahead([int, lambda: 1 / 0], 2)
    assert next(results) == 0
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_other_threads_fill_pinned_memory_and_the_caller_queues_the_copies(monkeypatch):
    calls, empty, card = [], torch.empty, torch.device("cuda", 1)

    def note(*call):
        calls.append((threading.current_thread() is threading.main_thread(), *call))

    monkeypatch.setattr(torch.cuda, "device", lambda device: note(device) or nullcontext())
    monkeypatch.setattr(torch, "empty", lambda shape, dtype, pin_memory: note(pin_memory) or empty(shape, dtype=dtype))
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device, non_blocking: note(device, non_blocking) or tensor)
    weights = torch.randn(4, 64)[:, :32]
    [matrix] = staging.staged([lambda: Matrix.of(weights)], card)
    assert torch.equal(matrix.values, weights) and matrix.values.is_contiguous()
    assert calls == [(False, card), (False, True), (True, card, True)]
