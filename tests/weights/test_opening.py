import shutil

import pytest
from huggingface_hub import constants, snapshot_download

from moonlet import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.weights.opening import open_checkpoint
from tests.support.copies import resaved, tensors_of

NAME = "someone/model"


def started(update=True, **settings):
    checkpoint = open_checkpoint(EngineConfig.from_flags(model=NAME, **settings), update)
    assert all(shard.is_file() for shard in checkpoint.shards()) and checkpoint.text("tokenizer.json")
    return checkpoint.config.get("edition", 1)


@pytest.fixture
def downloaded(hub, llama):
    hub.publish(NAME, llama)
    started()
    hub.downloads.clear()
    return hub


@pytest.fixture
def outdated(downloaded, llama, tmp_path):
    downloaded.publish(NAME, resaved(llama, tmp_path, tensors_of(llama), edition=2))
    return downloaded


def test_opening_downloads_no_weights_and_nothing_that_is_not_read(hub, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    for name in "pytorch_model.bin", "modeling.py", "README.md":
        (folder / name).touch()
    hub.publish(NAME, folder)
    checkpoint = open_checkpoint(EngineConfig.from_flags(model=NAME))
    assert len(checkpoint.source().entries) == len(tensors_of(llama))
    assert checkpoint.lacks_download and all(name.endswith(".json") for name in hub.downloads)
    checkpoint.shards()
    assert sorted(hub.downloads) == sorted(path.name for path in llama.iterdir())


@pytest.mark.parametrize("fault", [pytest.param(None, marks=pytest.mark.slow), (500,), (429,), (404, "RepoNotFound")])
@pytest.mark.parametrize("place", ["revision", "tree"])
def test_a_downloaded_model_starts_whatever_the_hub_does(place, fault, downloaded, caplog):
    downloaded.faults = {place: fault}
    assert started() == 1 and "Using the copy on disk" in caplog.text


def test_offline_the_hub_is_not_missed(downloaded, monkeypatch, caplog):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert started() == 1 and "Using the copy" not in caplog.text


def test_a_newer_commit_is_fetched(outdated):
    assert started() == 2
    outdated.faults = {"": (500,)}
    assert started() == 2


@pytest.mark.parametrize("fault", [pytest.param(None, marks=pytest.mark.slow), (503,), (403, "GatedRepo")])
@pytest.mark.parametrize("files", ["resolve", "safetensors$"])
def test_a_newer_commit_that_cannot_be_fetched_leaves_the_old_one_whole(files, fault, outdated):
    outdated.faults = {files: fault}
    assert started() == 1
    outdated.faults = {"": (500,)}
    assert started() == 1


def test_so_does_one_that_another_program_began_to_fetch(outdated):
    snapshot_download(NAME, allow_patterns="config.json")
    outdated.faults = {"": (500,)}
    assert started() == 1


def test_planning_fetches_no_newer_weights(outdated):
    assert open_checkpoint(EngineConfig.from_flags(model=NAME), update=False).config["edition"] == 2
    assert not [name for name in outdated.downloads if name.endswith(".safetensors")]


def test_another_revision_never_stands_in(downloaded, llama, tmp_path):
    downloaded.publish(NAME, resaved(llama, tmp_path, tensors_of(llama), edition=2), "next")
    downloaded.faults = {"": (500,)}
    with pytest.raises(LoadError, match="Cannot download"):
        started(revision="next")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no/such", "neither a folder nor a model"),
        ("no.gguf", "There is no file"),
        ("config.json", "name their folder"),
    ],
)
def test_a_path_that_is_no_model(name, message, llama, hub):
    with pytest.raises(LoadError, match=message):
        open_checkpoint(EngineConfig.from_flags(model=str(llama / name)))
