import json

import pytest

from fixtures import gguf_files
from fixtures.other_apps import home, name_in_ollama, ollama_blob, ollama_manifest  # noqa: F401
from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.entrypoints.cli.main import main
from moonlet.weights.catalog import name_on_disk, names_on_disk
from moonlet.weights.opening import open_checkpoint

pytestmark = pytest.mark.usefixtures("home", "hub")


def opened(name, **flags):
    return open_checkpoint(EngineConfig.from_flags(model=name, **flags))


def test_ollamas_names(home):  # noqa: F811
    manifest = ollama_manifest(home, model=b"weights")
    for path in [
        "manifests/registry.ollama.ai/library/llama3.2/latest",
        "manifests-v2/ollama.com/library/llama3.2/latest",
        "manifests-v2/ollama.com/someone/tuned/8b",
        "manifests/hf.co/maker/Model-GGUF/Q4_K_M",
        "manifests/registry.ollama.ai/library/llama3.2/.DS_Store",
    ]:
        name_in_ollama(home, path, manifest)
    assert list(names_on_disk(None)) == ["hf.co/maker/Model-GGUF:Q4_K_M", "llama3.2:latest", "someone/tuned:8b"]
    for spelled in "llama3.2", "Llama3.2:latest", "library/llama3.2", "registry.ollama.ai/library/llama3.2:latest":
        assert name_on_disk(spelled, None) == "llama3.2:latest"
    assert name_on_disk("someone/tuned", None) is None


def test_ollamas_files_are_read_in_place_with_their_projector(home, smolvlm, capsys):  # noqa: F811
    weights = gguf_files.decoder(smolvlm).write(home / "model.gguf").read_bytes()
    projector = gguf_files.mmproj(smolvlm, "idefics3", projector__scale_factor=2).write(home / "mm.gguf").read_bytes()
    child = json.dumps(ollama_manifest(home, model=weights, projector=projector)).encode()
    runners = [
        {"runner": "mlx", "digest": "sha256:" + "0" * 64},
        {"runner": "ollama", **ollama_manifest(home, model=b"another layout")},
        {"runner": "llamacpp", "digest": ollama_blob(home, child)},
    ]
    name_in_ollama(home, "manifests-v2/ollama.com/library/seer/latest", {"manifests": runners})
    assert [path.read_bytes() for path in opened("seer").shards()] == [weights, projector]
    assert {path.parent for path in opened("seer").shards()} == {home / ".ollama/models/blobs"}

    assert main(["list"]) == 0
    assert ["seer:latest", "by", "Ollama", "-"] in map(str.split, capsys.readouterr().out.splitlines())
    assert main(["remove", "seer", "--yes"]) == 1
    assert opened("seer").has_weights


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        (None, "cloud"),
        ("text", "damaged"),
        ([{"mediaType": "application/vnd.ollama.image.model", "digest": "../model"}], "not a digest"),
        ([{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:" + "0" * 64}], "ollama pull"),
    ],
)
def test_a_manifest_without_usable_weights(home, layers, cause):  # noqa: F811
    name_in_ollama(home, "manifests/registry.ollama.ai/library/odd/latest", {"layers": layers})
    with pytest.raises(LoadError, match=cause):
        opened("odd")


def test_lm_studios_names_and_moved_folders(home, llama):  # noqa: F811
    (home / ".lmstudio-home-pointer").write_text(f"{home}/moved\n")
    (home / "moved").mkdir()
    (home / "moved/settings.json").write_text(json.dumps({"downloadsFolder": f"{home}/big disk", "language": "en"}))
    folder = home / "big disk/maker/Tiny-GGUF"
    q8 = gguf_files.decoder(llama).write(folder / "Tiny-Q8_0.gguf")
    (folder / "Tiny-Q4_K_M.gguf").touch()
    (folder / "mmproj-F16.gguf.part").touch()
    assert list(names_on_disk(None)) == ["maker/Tiny-GGUF:Q4_K_M", "maker/Tiny-GGUF:Q8_0"]
    assert name_on_disk("tiny", None) == name_on_disk("maker/Tiny-GGUF", None) == "maker/Tiny-GGUF:Q4_K_M"
    assert opened("tiny@q8_0").shards() == opened("maker/Tiny-GGUF:Q8_0").shards() == [q8]
    assert name_on_disk("maker/Tiny-GGUF:Q2_K", None) is None


def test_lm_studios_catalog_keys(home, hub, llama):  # noqa: F811
    file = gguf_files.decoder(llama).write(home / ".lmstudio/models/community/Tiny-It-GGUF/Tiny-Q8_0.gguf")
    definition = home / ".lmstudio/hub/models/maker/tiny/model.yaml"
    definition.parent.mkdir(parents=True)
    definition.write_text("model: maker/tiny\nbase:\n  - key: community/tiny-mlx\n  - key: community/tiny-it-gguf\n")
    assert name_on_disk("maker/tiny", None) == name_on_disk("maker/tiny@q8_0", None) == "community/Tiny-It-GGUF:Q8_0"
    assert name_on_disk("Maker/Tiny", None) is None
    assert opened("maker/tiny").shards() == [file]
    hub.publish("maker/tiny", llama)
    assert main(["pull", "maker/tiny", "--revision", "main"]) == 0
    assert opened("maker/tiny").quantization != "gguf"


def test_pull_makes_a_model_usable_without_the_hub(hub, llama):
    hub.publish("someone/model", llama)
    with pytest.raises(LoadError, match="moonlet pull"):
        opened("someone/model", local_files_only=True)
    assert not hub.downloads
    assert main(["pull", "someone/model"]) == 0
    hub.faults[""] = (404, "RepoNotFound")
    assert list(names_on_disk(None)) == ["someone/model"]
    assert not opened("someone/model", local_files_only=True).needs_download
