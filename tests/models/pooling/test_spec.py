"""Which tasks a checkpoint does, and what is refused before its weights are read."""

import shutil

import pytest

from fixtures import qwen
from fixtures.pooling import encoder, write_modules
from moonlet import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.loading.model_spec import ModelSpec
from moonlet.weights.policy import Policy

MEAN = "Pooling", {"pooling_mode_mean_tokens": True}


@pytest.fixture(scope="module")
def folders(tmp_path_factory, llama):
    bert = tmp_path_factory.mktemp("bert")
    encoder(bert)
    return {"bert": bert, "qwen": qwen.text(tmp_path_factory.mktemp("qwen")), "llama": llama}


@pytest.fixture
def spec_of(folders, tmp_path):
    def make(model, modules=(), transformer=None, **flags):
        shutil.copytree(folders[model], tmp_path, dirs_exist_ok=True)
        if modules:
            write_modules(tmp_path, *modules, transformer=transformer)
        return ModelSpec.of(EngineConfig.from_flags(model=str(tmp_path), **flags))

    return make


@pytest.mark.parametrize(
    ("model", "modules", "flags", "tasks"),
    [
        ("bert", [], {}, {"embed", "score", "token_embed"}),
        ("qwen", [], {}, {"generate"}),
        ("qwen", [], {"runner": "pooling"}, {"embed", "score"}),
        ("qwen", [], {"convert": "classify"}, {"classify", "score"}),
        ("qwen", [MEAN], {"runner": "generate"}, {"generate"}),
        ("qwen", [MEAN], {"pooler_config": {"pooling_type": "LAST"}}, {"embed", "score"}),
    ],
)
def test_tasks(spec_of, model, modules, flags, tasks):
    assert spec_of(model, modules, **flags).tasks == tasks


@pytest.mark.parametrize(
    ("model", "modules", "flags", "message"),
    [
        ("bert", [], {"runner": "generate"}, "is BertModel, which gives embeddings"),
        ("bert", [], {"convert": "classify"}, "has no classifier"),
        ("bert", [], {"tensor_parallel_size": 2}, "cannot be split"),
        ("bert", [], {"speculative_config": {"method": "ngram"}}, "--speculative-config cannot be used"),
        ("bert", [], {"pooler_config": {"step_tag_id": 1}}, "does not support step_tag_id"),
        ("bert", [("SpladePooling", {})], {}, "calls for sentence_transformers.models.SpladePooling"),
        ("bert", [("Pooling", None)], {}, "lacks 1_Pooling/config.json"),
        ("bert", [("Pooling", {"pooling_mode": "median"})], {}, "must name a pooling mode"),
        ("bert", [("Normalize", None), MEAN], {}, "must have Transformer and Pooling"),
        ("qwen", [MEAN], {}, "only by its last token"),
        ("qwen", [], {"pooler_config": {"normalize": False}}, "needs --runner pooling"),
        ("llama", [], {"convert": "embed"}, "only Qwen3 and Qwen3-VL"),
    ],
)
def test_refusals(spec_of, model, modules, flags, message):
    with pytest.raises(LoadError, match=message):
        spec_of(model, modules, **flags)


@pytest.mark.parametrize(("flags", "length"), [({}, 20), ({"max_model_len": 100}, 128)])
def test_the_trained_length_is_the_limit_unless_another_is_asked_for(spec_of, flags, length):
    needs = spec_of("bert", [MEAN], {"max_seq_length": 20}, **flags).estimate(Policy())
    assert (needs.model_length, needs.token_bytes) == (length, 0)
