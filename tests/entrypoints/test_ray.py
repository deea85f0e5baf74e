"""The stage and its example, with a stand-in for Ray that runs one worker here."""

import pickle
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import moonlet.ray
from fixtures.replies import chat_reply
from fixtures.samples import encoded, picture
from moonlet import LLM, SamplingParams

EXAMPLE = Path(__file__).parents[2] / "examples" / "caption_folder.py"


@pytest.fixture
def stage(monkeypatch):
    """What the stage asks of `map_batches`."""
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "ray.data", SimpleNamespace(ActorPoolStrategy=dict))
    dataset = SimpleNamespace(map_batches=lambda worker, **options: SimpleNamespace(worker=worker, **options))
    return lambda *arguments, **options: moonlet.ray.chat(dataset, *arguments, **options)


def test_rows_get_their_answers_and_a_bad_one_its_error(stage, smolvlm):
    question, params = runpy.run_path(EXAMPLE)["question"], SamplingParams(max_tokens=5, temperature=0)
    files = [encoded(picture(40, 30, 1)), b"junk", encoded(picture(30, 40, 2))]
    asked = stage(smolvlm, question, params, device="cpu")
    worker = pickle.loads(pickle.dumps(asked.worker))(*asked.fn_constructor_args)
    batch = worker({"path": np.array(["a", "b", "c"]), "bytes": np.array(files, dtype=object)})
    with LLM(smolvlm) as llm:
        first, last = (chat_reply(llm, question({"bytes": file}), params) for file in files[::2])
    assert [*batch["path"]] == ["a", "b", "c"] and batch["generated_text"] == [first.text, "", last.text]
    assert batch["num_input_tokens"] == [first.usage.prompt_tokens, 0, last.usage.prompt_tokens]
    assert batch["error"][::2] == ["", ""] and "not an image" in batch["error"][1]
    with pytest.raises(moonlet.MoonletError, match="'reasoning', which the answers would replace"):
        worker({"bytes": files[:1], "reasoning": ["the data set's own"]})


def test_a_worker_takes_what_its_ranks_need(stage):
    gpus = stage("m", str, workers=3, tensor_parallel_size=4, pipeline_parallel_size=2)
    assert (gpus.num_gpus, gpus.compute["size"]) == (8, 3)
    assert stage("m", str, device="cpu", threads=6, tensor_parallel_size=2).num_cpus == 12
    with pytest.raises(TypeError, match="colour"):
        stage("m", str, colour=1)
