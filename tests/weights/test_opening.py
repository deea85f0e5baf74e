import json
import shutil
import threading

import pytest
from huggingface_hub import constants, snapshot_download

from fixtures.copies import resaved, tensors_of
from fixtures.miniatures import edited, write_json
from fixtures.waiting import eventually
from moonlet import LLM, LoadError
from moonlet.config.engine import EngineConfig
from moonlet.loading.model_spec import ModelSpec
from moonlet.weights.opening import open_checkpoint
from moonlet.weights.policy import Policy

NAME = "someone/model"


def started(update=True, **settings):
    checkpoint = open_checkpoint(EngineConfig.from_flags(model=NAME, **settings), update)
    assert all(shard.is_file() for shard in checkpoint.shards()) and checkpoint.text("tokenizer.json")
    checkpoint.files.mark_served()  # as loading does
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
    assert checkpoint.needs_download and all(name.endswith(".json") for name in hub.downloads)
    checkpoint.shards()
    assert sorted(hub.downloads) == sorted(path.name for path in llama.iterdir())


@pytest.mark.parametrize("fault", [pytest.param(None, marks=pytest.mark.slow), (500,), (429,), (404, "RepoNotFound")])
@pytest.mark.parametrize("place", ["revision", "tree"])
def test_a_downloaded_model_starts_whatever_the_hub_does(place, fault, downloaded, caplog):
    downloaded.faults = {place: fault}
    assert started() == 1 and "Using the copy on disk" in caplog.text
    # A request that went on retrying would close the connections of later ones.
    eventually(lambda: all(thread.name != "moonlet-hub" for thread in threading.enumerate()), 60)
    assert "Retrying" not in caplog.text


def test_a_listing_of_several_pages_is_read_whole(hub, llama):
    hub.page_size = 2
    hub.publish(NAME, llama)
    files = open_checkpoint(EngineConfig.from_flags(model=NAME)).files
    assert sorted(files.sizes) == sorted(path.name for path in llama.iterdir())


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


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def test_a_branch_whose_files_were_fetched_under_another_name_is_found_offline(hub, llama, go_offline):
    started(revision=hub.publish(NAME, llama))
    started()
    go_offline()
    assert started() == 1


def test_a_branch_that_is_rolled_back_is_rolled_back_offline(outdated, llama, go_offline):
    assert started() == 2
    outdated.publish(NAME, llama)
    assert started() == 1
    go_offline()
    assert started() == 1


def test_the_ref_stays_until_a_commit_is_complete(outdated):
    [ref] = outdated.cache.glob("*/refs/main")
    complete = ref.read_text()
    open_checkpoint(EngineConfig.from_flags(model=NAME), update=False)
    outdated.faults = {"safetensors$": (500,)}
    assert started() == 1
    assert ref.read_text() == complete


def test_offline_says_that_it_is_the_cause(hub, go_offline):
    go_offline()
    with pytest.raises(LoadError, match="HF_HUB_OFFLINE forbids"):
        started()


def planned():
    return ModelSpec.of(EngineConfig.from_flags(model=NAME), update=False)


@pytest.mark.parametrize("place", ["safetensors$", "revision"])
def test_a_plan_waits_for_a_busy_hub_and_never_guesses(place, hub, llama):
    hub.publish(NAME, llama)
    planned()  # the configs are now on disk, and a guess would be possible
    hub.hiccups = {place: [429, 503]}
    spec = planned()
    assert len(spec.checkpoint.source_for_estimates.entries) == len(tensors_of(llama))
    assert not spec.checkpoint.notices
    hub.faults = {place: (429,)}
    with pytest.raises(LoadError, match="429"):
        planned().estimate(Policy())


def test_a_plan_without_weight_files_says_that_it_estimates(hub, llama, go_offline):
    hub.publish(NAME, llama)
    planned()
    go_offline()
    [notice] = planned().checkpoint.notices
    assert "estimated from config.json" in notice


@pytest.fixture
def other_tokenizer(llama, tmp_path):
    """It has the model's vocabulary, and a template of its own."""
    folder = tmp_path / "tokenizer"
    folder.mkdir()
    shutil.copy(llama / "tokenizer.json", folder)
    write_json(folder / "tokenizer_config.json", {"chat_template": "other"})
    return folder


def test_another_tokenizer_replaces_all_of_the_models_own(llama, other_tokenizer, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    (model / "tokenizer.json").unlink()
    (model / "chat_template.jinja").write_text("own")
    checkpoint = open_checkpoint(EngineConfig.from_flags(model=str(model), tokenizer=str(other_tokenizer)))
    assert checkpoint.json("tokenizer.json") == json.loads((llama / "tokenizer.json").read_text())
    assert checkpoint.json("tokenizer_config.json") == {"chat_template": "other"}
    assert not checkpoint.has("chat_template.jinja")


def test_a_tokenizer_from_the_hub_serves_offline_too(hub, llama, other_tokenizer, go_offline):
    hub.publish("someone/tokenizer", other_tokenizer, "v2")
    settings = EngineConfig.from_flags(model=str(llama), tokenizer="someone/tokenizer", tokenizer_revision="v2")
    online = open_checkpoint(settings).json("tokenizer_config.json")
    go_offline()
    assert online == open_checkpoint(settings).json("tokenizer_config.json") == {"chat_template": "other"}


def test_a_tokenizer_that_is_none_is_refused(hub, llama, tmp_path):
    for name, message in (str(tmp_path), "has no tokenizer"), ("no/such", "--tokenizer: no/such is neither"):
        with pytest.raises(LoadError, match=message):
            open_checkpoint(EngineConfig.from_flags(model=str(llama), tokenizer=name))


def test_a_commit_that_cannot_be_loaded_does_not_displace_the_last_that_was_served(hub, llama, tmp_path, go_offline):
    hub.publish(NAME, llama)
    LLM(NAME).close()
    hub.publish(NAME, edited(llama, tmp_path, "config.json", num_hidden_layers=50))
    with pytest.raises(LoadError):
        LLM(NAME)
    go_offline()
    LLM(NAME).close()


def test_a_commit_that_was_served_by_its_hash_does_not_pass_for_the_branch(hub, llama, tmp_path, go_offline):
    hub.publish(NAME, llama)
    commit = open_checkpoint(EngineConfig.from_flags(model=NAME)).files.commit
    started(revision=commit)
    hub.publish(NAME, edited(llama, tmp_path, "config.json", edition=2))
    open_checkpoint(EngineConfig.from_flags(model=NAME), update=False)  # as a plan does
    go_offline()
    assert not open_checkpoint(EngineConfig.from_flags(model=NAME), update=False).has_weights


def test_a_load_format_that_the_checkpoint_does_not_have_is_refused(llama):
    with pytest.raises(LoadError, match="--load-format is gguf"):
        open_checkpoint(EngineConfig.from_flags(model=str(llama), load_format="gguf"))
