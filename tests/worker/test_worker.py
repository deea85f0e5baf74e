"""The worker alone, against `transformers`."""

import numpy as np
import pytest
import torch

from moonlet.ipc.codec import decode, encode
from moonlet.worker.model_input import DeviceInputs, ModelInput

TOKENS = list(range(30, 70))
PAGES = [5, 2, 7]


def step_of(start, stop, num_logits, pages=(), row=0, tokens=TOKENS, **fields):
    positions = np.arange(start, stop, dtype=np.float32)[:, None]
    new_pages = [(row, column, page) for column, page in enumerate(pages)]
    return ModelInput([row], [start], [stop], [num_logits], new_pages, positions, tokens[start:stop], **fields)


def run(worker, step, **device_inputs):
    worker.device_inputs = DeviceInputs(**device_inputs)
    worker.execute(decode(encode(step), ModelInput))  # as another rank gets it
    return worker.finish()


def assert_close(got, wanted):
    torch.testing.assert_close(got, wanted, atol=2e-4, rtol=0)


@pytest.fixture(scope="module")
def wanted(reference):
    with torch.no_grad():
        return reference(torch.tensor([TOKENS]), output_hidden_states=True)


@pytest.fixture(params=[False, True], ids=["replayed", "eager"])
def worker(request, llama, load_workers):
    return load_workers(llama, enforce_eager=request.param).worker


def test_chunks_decode_steps_and_draft_rows_give_the_reference_logits(worker, wanted):
    assert len(run(worker, step_of(0, 20, 0, PAGES)).logits) == 0
    for start, stop, num_logits in (20, 30, 1), (30, 31, 1), (31, 35, 4), (35, 36, 1):
        assert_close(run(worker, step_of(start, stop, num_logits)).logits, wanted.logits[0, stop - num_logits : stop])


def test_rows_move_back_on_the_device_past_rejected_draft_tokens(worker, wanted):
    run(worker, step_of(0, 30, 1, PAGES))
    run(worker, step_of(30, 34, 4, tokens=[*TOKENS[:31], 99, 99, 99]))
    # The step was planned as if all three had been accepted, which puts it on the next page.
    step = step_of(34, 36, 2, tokens=[-1] * 40, has_device_tokens=True, has_rewind=True)
    output = run(worker, step, tokens=torch.tensor(TOKENS[31:33]).int(), rewind=torch.tensor([3, 3]).int())
    assert_close(output.logits, wanted.logits[0, 31:33])
    assert_close(run(worker, step_of(33, 34, 1)).logits, wanted.logits[0, 33:34])


def test_scored_rows_and_captured_layers_have_the_reference_values(worker, wanted):
    output = run(worker, step_of(0, 40, 1, PAGES, scored_rows=[3, 17], captured_layers=[1, 0]))
    assert_close(worker.exact_logits([1, 2, 0]), wanted.logits[0, [3, 17, 39]])
    assert_close(output.aux_hidden_states, torch.stack([wanted.hidden_states[1][0], wanted.hidden_states[0][0]], 1))


def test_the_bytes_of_pages_carry_a_prefix_to_other_pages(worker, wanted):
    run(worker, step_of(0, 32, 0, PAGES))
    data = worker.cache.read_pages(PAGES[:2]).tensors()[0].numpy()
    assert data.shape == (2, worker.cache.page_bytes)
    worker.cache.write_pages(PAGES[:2], np.zeros_like(data))
    worker.cache.write_pages([1, 0], data)
    assert_close(run(worker, step_of(32, 40, 1, [1, 0, 3], row=1)).logits, wanted.logits[0, 39:])
