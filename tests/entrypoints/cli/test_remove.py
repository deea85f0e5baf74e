import io

import pytest
from huggingface_hub import snapshot_download

from moonlet.entrypoints.cli.main import main
from moonlet.weights.on_disk import Disk
from moonlet.weights.store_files import StoreFolder, encode_index

SHARDS = "Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"


@pytest.fixture
def disk(hub, tmp_path, monkeypatch):
    """Two repositories with the same commit, one of GGUF copies, and a folder. Some have packed weights."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for folder, names in {"plain": ["model.safetensors"], "gguf": ["m-Q4_K_M.gguf", "mmproj.gguf", *SHARDS]}.items():
        for name in names:
            (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / folder / name).write_text(name)
    for name, folder in {"a/plain": "plain", "b/plain": "plain", "a/gguf": "gguf"}.items():
        hub.publish(name, tmp_path / folder)
        snapshot_download(name)
    (stores := StoreFolder(None)).path.mkdir()
    for origin in "a/plain", f"a/gguf:{SHARDS[0]}", str(tmp_path / "plain"):
        stores.use(origin).write_bytes(encode_index({"origin": origin}))
    return lambda: {model.name.replace(str(tmp_path), "") for model in Disk(str(hub.cache), None).models()}


@pytest.fixture
def remove(hub, monkeypatch):
    def run(*words, typed=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        return main(["remove", *words, "--download-dir", str(hub.cache)])

    return run


ALL = {"a/plain", "b/plain", "a/gguf:Q4_K_M", "a/gguf:Q8_0", "/plain"}


@pytest.mark.parametrize("typed", ["", "\n", "no\n"])
def test_nothing_goes_without_a_yes(typed, disk, remove, capsys):
    assert remove("a/plain", typed=typed) == 1 and disk() == ALL
    assert "of a/plain? [y/N]" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "gone"),
    [
        ("a/plain", {"a/plain"}),
        ("b/plain", {"b/plain"}),
        ("a/gguf:q8_0", {"a/gguf:Q8_0"}),
        ("a/gguf/m-Q4_K_M.gguf", {"a/gguf:Q4_K_M"}),
        ("a/gguf", {"a/gguf:Q4_K_M", "a/gguf:Q8_0"}),
    ],
)
def test_just_the_named_model_goes(name, gone, disk, remove):
    assert remove(name, typed="y\n") == 0 and disk() == ALL - gone


def test_the_last_copy_takes_its_mmproj_along(disk, remove, hub):
    remove("a/gguf:Q8_0", "-y")
    assert len(list(hub.cache.glob("*gguf/blobs/*"))) == 2
    remove("a/gguf:Q4_K_M", "--yes")
    assert not list(hub.cache.glob("*gguf"))


def test_a_folder_loses_only_its_packed_weights(disk, remove, tmp_path):
    assert remove(str(tmp_path / "plain"), "-y") == 0 and disk() == ALL - {"/plain"}
    assert (tmp_path / "plain" / "model.safetensors").is_file()


@pytest.mark.parametrize(
    ("words", "message"), [(["c/plain"], "Nothing of c/plain"), (["a/gguf:Q2_K"], "Q4_K_M"), ([], "Name the model")]
)
def test_what_is_not_there(words, message, disk, remove, capsys):
    assert remove(*words, "-y") == 1 and message in capsys.readouterr().err and disk() == ALL
