"""Padded steps that hold prompts, against `transformers` and against eager steps.

The reference kernels stand in for a card's here. `tests/kernels/gpu/test_backend.py` replays such steps as graphs.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from fixtures.miniatures import edited
from fixtures.oracle import greedy
from fixtures.replies import chat_reply
from fixtures.samples import image_part, media_part, picture, sound_file, tone, user
from moonlet import LLM
from moonlet.kernels.reference import Reference
from moonlet.layers.exchange import Exchange
from moonlet.worker import prompt_graphs
from moonlet.worker.model_input import ModelInput
from moonlet.worker.model_runner import StepMode
from tests.worker.test_worker import assert_close, run

TEXTS = [list(range(30, 130)), list(range(200, 100, -1)), [77, 78] * 50]


@pytest.fixture
def replayed_rows(monkeypatch):
    """The reference backend pads as a GPU does. The list gets the real rows of each step that a graph takes."""
    rows = []
    run_graph = prompt_graphs.PromptGraphs.run

    def noted(graphs, step, *arguments):
        rows.append(step.num_rows)
        return run_graph(graphs, step, *arguments)

    monkeypatch.setattr(prompt_graphs.PromptGraphs, "run", noted)
    monkeypatch.setattr(Reference, "batch_sizes", lambda ops, most: [most])
    for module in "loading.load", "speech.talker":
        monkeypatch.setattr(f"moonlet.{module}.max_prompt_rows", lambda platform, step_tokens: min(step_tokens, 70))
    return rows


@pytest.fixture
def worker(llama, load_workers, replayed_rows):
    return load_workers(llama, kernels="reference", max_num_seqs=3).worker


def step_of(spans, **fields):
    """Sequence `row` computes `spans[row]` of `TEXTS[row]`."""
    return ModelInput(
        table_rows=list(spans),
        starts=[span.start for span in spans.values()],
        stops=[span.stop for span in spans.values()],
        num_logits=[1] * len(spans),
        new_pages=[(row, column, 3 * column + row) for row in spans for column in range(7)],
        positions=np.array([[place] for span in spans.values() for place in span], np.float32),
        tokens=[TEXTS[row][place] for row, span in spans.items() for place in span],
        **fields,
    )


def test_mixed_steps_on_both_sides_of_each_size_give_the_reference_logits(worker, reference, replayed_rows):
    wanted = reference(torch.tensor(TEXTS)).logits
    steps = [
        {0: range(16)},
        {0: range(16, 17), 1: range(16)},
        {1: range(16, 17), 0: range(17, 18), 2: range(3)},  # Every sequence runs, and the padding is one more.
        {2: range(3, 73)},
        {2: range(73, 74), 1: range(17, 87)},
        {0: range(18, 80), 2: range(74, 75)},
        {0: range(80, 81), 1: range(87, 88)},
        {1: range(88, 90)},
    ]
    for spans in steps:
        last_logits = torch.stack([wanted[row, span[-1]] for row, span in spans.items()])
        assert_close(run(worker, step_of(spans)).logits, last_logits)
    assert replayed_rows == [16, 17, 5, 70, 63, 2]


def test_scored_rows_and_rows_that_the_device_moves_back(worker, reference, replayed_rows):
    wanted = reference(torch.tensor(TEXTS)).logits
    run(worker, step_of({0: range(15)}))
    # The decoding row was planned as if two draft tokens had been accepted, which puts it on the next page.
    step = step_of({0: range(17, 18), 1: range(9)}, scored_rows=[2, 5], has_device_tokens=True, has_rewind=True)
    tokens = torch.tensor([TEXTS[0][15], *TEXTS[1][:9]]).int()
    output = run(worker, step, tokens=tokens, rewind=torch.tensor([2] + [0] * 9).int())
    assert_close(output.logits, wanted[[0, 1], [15, 8]])
    assert_close(worker.exact_logits([2, 3]), wanted[1, [1, 4]])
    assert replayed_rows == [15, 10]


def test_a_step_runs_eagerly_if_it_wants_other_states_or_is_bound_by_attention(worker, monkeypatch):
    monkeypatch.setattr(prompt_graphs, "_ALWAYS_REPLAYED_ROWS", 10)
    monkeypatch.setattr(prompt_graphs, "_MAX_PAIRS", 11 * 50)
    mode_of = worker.runner.mode_of
    assert mode_of(step_of({0: range(9)}, captured_layers=[1])) is StepMode.EAGER
    assert mode_of(step_of({0: range(90, 100)})) is StepMode.PROMPT
    assert mode_of(step_of({0: range(39, 50)})) is StepMode.PROMPT
    assert mode_of(step_of({0: range(40, 51)})) is StepMode.EAGER


def test_an_engine_follows_the_step_of_one_that_shares_its_experts(worker, reference, replayed_rows):
    assert worker.runner.align(70, StepMode.PROMPT)
    assert_close(run(worker, step_of({0: range(1)})).logits, reference(torch.tensor([TEXTS[0][:1]])).logits[0])
    assert not worker.runner.align(71, StepMode.PROMPT)
    run(worker, step_of({0: range(1, 5)}))
    assert replayed_rows == [1]


def test_graphs_that_are_captured_after_a_sleep_exchange_their_own_rows(worker, monkeypatch):
    exchanges = []

    class Alone:
        def all_to_all(self, tensor, sent, received):
            exchanges.append((list(sent), list(received)))
            return tensor

    engines = Exchange(worker.ops, Alone(), engines=1, max_rows=100)
    worker.rank = replace(worker.rank, engines=engines)
    block = worker.network.decoder.blocks[0]
    block.mlp = partial(engines, block.mlp)
    monkeypatch.setattr(Reference, "capture", lambda ops, step: step())  # A GPU runs each step that it captures.

    worker.align([99], StepMode.EAGER)
    worker.release_cache()
    assert worker.restore_cache() is None
    assert ([70], [70]) in exchanges
    assert all(sent == received for sent, received in exchanges)


def test_media_deepstack_and_speech_are_as_in_eager_steps(omni, replayed_rows, tmp_path):
    model = edited(omni, tmp_path, "generation_config.json", talker_max_new_tokens=2)
    with_media = user(image_part(picture(64, 64)), media_part("audio", sound_file(tone(0.3))))
    replies = []
    for eager in True, False:
        with LLM(model, dtype="float32", kernels="reference", max_num_batched_tokens=40, enforce_eager=eager) as llm:
            replies.append([chat_reply(llm, messages, greedy(2), voice="") for messages in (with_media, "Hi there")])
        assert bool(replayed_rows) != eager
    for wanted, got in zip(*replies, strict=True):
        assert [x.value for x in got.logprobs] == pytest.approx([x.value for x in wanted.logprobs], abs=1e-4)
        waves = [np.frombuffer(reply.audio.pcm, np.int16).astype(int) for reply in (got, wanted)]
        assert np.abs(waves[0] - waves[1]).max() <= 2 < np.abs(waves[1]).max()
