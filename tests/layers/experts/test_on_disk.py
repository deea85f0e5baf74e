"""Experts on disk against the same model in memory, which other tests hold to `transformers`."""

import errno
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from fixtures.formats import random_matrix
from fixtures.miniatures import edited
from fixtures.oracle import greedy
from fixtures.replies import chat_reply, generate_reply
from moonlet import LLM, EngineError, LoadError
from moonlet.entrypoints.api.metrics import Metrics
from moonlet.kernels.choose import choose_backend
from moonlet.kernels.formats import INT8
from moonlet.kernels.interface import CPU, CPU_DEFAULT
from moonlet.layers.experts.cache import ExpertCache
from moonlet.layers.experts.on_disk import OnDisk
from moonlet.weights.records import Records
from moonlet.weights.store import StoreEntry, WeightStore
from moonlet.weights.store_files import read_index

OWN = range(4, 44)  # more than are ever read at once


@pytest.fixture
def layer(tmp_path):
    """Makes a step of one of three layers, which checks its own result and gives the number of experts that it read."""
    ops = choose_backend("auto", CPU_DEFAULT, CPU, 2)
    records = [(random_matrix(INT8, 64, 64), random_matrix(INT8, 64, 32)) for _ in OWN]
    specs = records[0][0].spec(True), records[0][1].spec()
    entries = [StoreEntry(name, specs, len(OWN)) for name in ("first", "second", "third")]
    in_memory = [ops.pack([pair[n] for pair in records], len(OWN), specs[n].gated) for n in range(2)]

    def make(slots, guess=()):
        with WeightStore(tmp_path / "a.store", "model", "key", ops.packer, entries, on_disk=3) as store:
            tiers = ExpertCache(store, slots * store.stride(entries[0]))
            layers = [OnDisk(ops, tiers, store.records(entry, records), OWN) for entry in entries]
        for number, experts in enumerate(layers):
            experts.read_ahead(number, lambda x: (torch.tensor([guess]), None))

        def step(chosen, number=0, tier="disk"):
            chosen, before = torch.as_tensor(chosen, dtype=torch.int32), tiers.traffic.get(tier, [0])[0]
            x, weights, out = torch.randn(len(chosen), 64), torch.rand(chosen.shape), torch.randn(len(chosen), 64)
            ops.experts(x, *in_memory, chosen, weights, wanted := out.clone(), OWN.start)
            layers[number](x, chosen, weights, out)
            assert torch.equal(out, wanted)
            return tiers.traffic[tier].experts - before

        return step

    return make


@pytest.mark.parametrize("slots", [1, 3, 20, 39])
def test_a_step_has_the_bits_of_one_in_memory_and_reads_no_expert_twice(layer, slots):
    step = layer(slots)
    for tokens in 200, 1, 1, 7, 200, 1:
        chosen = torch.rand(tokens, 48).topk(6).indices
        wanted = len(set(chosen.flatten().tolist()) & set(OWN))
        assert wanted - slots <= step(chosen) <= wanted


def test_the_experts_that_are_used_most_outlast_a_stream_of_others(layer):
    step = layer(4)
    assert [step([[5, 6]]) for _ in range(5)] == [2, 0, 0, 0, 0]
    assert [step([[rare, rare + 1]]) for rare in range(10, 30, 2)] == [2] * 10
    assert step([[5, 6]]) == 0


def test_experts_that_are_no_longer_used_make_room(layer):
    step = layer(3)
    for _ in range(100):
        step([[5, 6]])
    reads = [step([[7, 8]]) for _ in range(100)]
    assert reads[0] == 2 and reads[-1] == 0


def test_a_read_that_fails_leaves_no_slot_taken_or_wrong(layer, monkeypatch):
    step, everything, read, calls = layer(20), [[*OWN]], os.preadv, iter(range(10**6))

    def flaky(*arguments):
        if next(calls) % 5 == 4:
            raise OSError(errno.EIO, "Input/output error")
        return read(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(os, "preadv", flaky)
        for _ in range(3):
            with pytest.raises(EngineError, match=r"could not be read from disk \(Input/output error\)"):
                step(everything)
    step(everything)
    assert sum(step([[*OWN[:20]]]) for _ in range(2)) <= 20


@pytest.mark.parametrize(("slots", "wrong"), [(63, 0), (64, 4)])
def test_prefetches_are_read_early_and_one_that_fails_in_vain_harms_nothing(layer, slots, wrong, monkeypatch):
    step, read = layer(slots, guess=[10, 11, 12, 13, 14, 15, 16, 17]), Records.read

    def flaky(records, number, out):
        if OWN[number] == 15:
            raise EngineError("unreadable")
        read(records, number, out)

    with monkeypatch.context() as patch:
        patch.setattr(Records, "read", flaky)
        step([[5, 6]])
        assert step([[10, 11, 20]], 1, "unused") == wrong
        step([[5, 6]], 2)
    assert step([[12, 13, 15]], 1) == (1 if wrong else 3)
    for number in [0, 1, 2] * 3:
        step(torch.rand(20, 48).topk(6).indices, number)


def answers(llm):
    with ThreadPoolExecutor(3) as pool:
        replies = pool.map(lambda question: chat_reply(llm, question, greedy()), ["Hi", "Tell a story. " * 6, "Why?"])
        return [reply.logprobs for reply in replies]


@pytest.mark.parametrize(("name", "quantization"), [("granite", "int4"), ("kimi_k2", None)])
def test_a_first_start_and_a_second_give_the_same_bits(name, quantization, request, tmp_path, monkeypatch):
    monkeypatch.setattr("moonlet.layers.experts.on_disk._SLOTS_TO_PREFETCH", 4)
    settings = {"quantization": quantization, "weight_cache_dir": str(tmp_path), "max_num_batched_tokens": 24}
    got, files = [], []
    for cache in 1, 150_000, None:
        with LLM(request.getfixturevalue(name), expert_cache=cache, **settings) as llm:
            got.append(answers(llm))
            metrics = Metrics(llm._engine, "m", SimpleNamespace(waiting=0)).text().decode()
            assert bool(re.search(r'vllm:expert_bytes_total{.*tier="disk"} [1-9]', metrics)) == bool(cache)
        files += [path.stat().st_ino for path in tmp_path.iterdir()]
    assert got[0] == got[1] == got[2] and len(files) == 3 and len(set(files)) == 1


def test_the_talker_speaks_alike(omni, tmp_path):
    model, sounds = edited(omni, tmp_path, "generation_config.json", talker_max_new_tokens=3), []
    for cache in 1, None:
        with LLM(model, expert_cache=cache) as llm:
            sounds.append(chat_reply(llm, "Hello", greedy(2, seed=0), voice="").audio.pcm)
    assert sounds[0] == sounds[1] and any(sounds[0])


@contextmanager
def damaged(store):
    """All experts of its last layer, for a while."""
    store.chmod(0o600)
    with store.open("r+b") as file:
        count = len([*read_index(file)["checksums"].values()][-1])
        end = file.seek(0, os.SEEK_END) // 4096 * 4096
        file.seek(start := end - count * 4096)
        kept = file.read(end - start)
        os.pwrite(file.fileno(), bytes(byte ^ 1 for byte in kept), start)
        yield
        os.pwrite(file.fileno(), kept, start)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_damage_on_any_rank_ends_the_request_and_the_next_start_mends_it(granite, tmp_path, ranks):
    prompt, sizes = [*range(40, 90)], {"tensor_parallel_size": ranks, "pipeline_parallel_size": ranks}
    with LLM(granite, dtype="float32") as llm:
        wanted = generate_reply(llm, prompt, greedy())
    settings = {"dtype": "float32", "expert_cache": 1, "weight_cache_dir": str(tmp_path), "max_num_batched_tokens": 20}
    with LLM(granite, **settings, **sizes) as llm:
        stores = [*tmp_path.iterdir()]
        assert len(stores) == ranks**2
        for store in stores:
            with damaged(store), pytest.raises(EngineError, match="An expert on disk is damaged"):
                llm.generate(prompt, greedy(prompt_logprobs=0))
        got = generate_reply(llm, prompt, greedy())
    assert got.token_ids == wanted.token_ids and not [*tmp_path.iterdir()]
    assert [x.value for x in got.logprobs] == pytest.approx([x.value for x in wanted.logprobs], abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weight_cache": False}, "with --no-weight-cache"),
        ({"kernels": "reference"}, "with --kernels reference"),
        ({"weight_cache_dir": "/dev/null/folder"}, "could not be written .* --weight-cache-dir"),
        ({"expert_cache": 0}, "must be at least 1"),
    ],
)
def test_what_cannot_work_is_refused(granite, settings, message):
    with pytest.raises(LoadError, match=message):
        LLM(granite, **{"expert_cache": 1} | settings)
