"""How a model is cut, without any process."""

import math
from collections import defaultdict

import pytest

from fixtures.dimensions import KIMI_K2, written
from moonlet import LLM, LoadError
from moonlet.config.engine import EngineConfig
from moonlet.distributed.rank import Rank
from moonlet.loading.model_spec import ModelSpec
from moonlet.weights.loader import ALL, Loader
from moonlet.weights.policy import Policy
from moonlet.worker.ranks import share_out

WHOLE_ON_EVERY_RANK = ("vision_tower", "mm_projector", ".gate", "q_a_proj", "kv_a_proj_with_mqa")


@pytest.mark.parametrize("expert_parallel", [False, True])
def test_eight_ranks_tile_every_tensor_of_k2(expert_parallel, tmp_path, monkeypatch):
    """At its real widths. Its 60 routed layers are alike, so two stand for them."""
    config = KIMI_K2 | {"text_config": KIMI_K2["text_config"] | {"num_hidden_layers": 3}}
    sizes = {"tensor_parallel_size": 8, "enable_expert_parallel": expert_parallel}
    spec = ModelSpec.of(EngineConfig.from_flags(model=written(config, tmp_path), load_format="dummy", **sizes))
    taken = defaultdict(list)  # (module, rows, inputs) -> rectangles

    def note(module, shape, rows, inputs):
        size = shape[0], math.prod(shape[1:])
        taken[module, *size].append((range(size[0])[rows], range(size[1])[inputs]))

    def pack(load, stacks, gated, count):
        for part in (part for stack in stacks for parts in stack for part in parts if not load.duplicate):
            assert part.input_step % 32 == 0 or ".experts." not in load.prefix + part.module
            note(load.prefix + part.module, part.shape, part.outputs, part.inputs)
        return [None] * len(stacks)

    monkeypatch.setattr(Loader, "pack_together", pack)
    monkeypatch.setattr(
        Loader, "table", lambda load, name, *shape, tokens: note(load.prefix + name, shape, tokens, ALL)
    )
    for rank in range(8):
        spec.changed(load_format="auto").survey(spec.source(), Policy(), rank)

    assert sum(".experts." in module for module, _, _ in taken) == 2 * 384 * 3
    for (module, rows, inputs), pieces in taken.items():
        if module.startswith(WHOLE_ON_EVERY_RANK) or module.endswith(WHOLE_ON_EVERY_RANK):
            assert pieces == [(range(rows), range(inputs))] * 8
            continue
        axis = 0 if all(piece[1] == range(inputs) for piece in pieces) else 1
        runs = sorted((piece[axis] for piece in pieces), key=lambda run: run.start)
        assert all(piece[1 - axis] == range((inputs, rows)[axis]) for piece in pieces), module
        assert [run.start for run in runs] + [(rows, inputs)[axis]] == [0] + [run.stop for run in runs], module
        assert len(pieces) == 1 if expert_parallel and ".experts." in module else len(pieces) >= 8


@pytest.mark.parametrize(("queries", "cached"), [(32, 4), (15, 5), (9, 3), (12, 12), (12, 1)])
def test_every_query_head_meets_its_own_key_head_on_any_split(queries, cached):
    for count in (count for count in range(1, queries + 1) if queries % count == 0):
        met = []
        for index in range(count):
            heads = Rank(index, count).cached_heads(queries, cached)
            met += [head for head in heads for _ in range(queries // count // len(heads))]
        assert met == [query // (queries // cached) for query in range(queries)]


def test_widths_are_cut_on_groups_and_the_vocabulary_is_padded():
    assert [Rank(n, 8).share(1408).stop // 32 for n in range(8)] == [5, 11, 16, 22, 27, 33, 38, 44]
    assert [Rank(n, 2).vocabulary(49155) for n in range(2)] == [slice(0, 24578), slice(24578, 49155)]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"tensor_parallel_size": 3}, "does not divide 4 heads; these do: 1, 2, 4"),
        ({"pipeline_parallel_size": 3}, "2 layers"),
    ],
)
def test_an_impossible_split_is_refused(llama, sizes, message):
    with pytest.raises(LoadError, match=message):
        LLM(llama, **sizes)


def test_too_few_gpus_gives_both_numbers(llama, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("moonlet.loading.gpus.fault", lambda settings: None)
    with pytest.raises(LoadError, match="need 4 GPUs on this machine, and it has 2"):
        LLM(llama, device="cuda", tensor_parallel_size=4)


def test_media_are_shared_out_by_cost():
    assert share_out([10, 90, 40, 40, 5], 2) == [[1, 4], [2, 3, 0]]
    assert share_out([7], 3) == [[0], [], []]
