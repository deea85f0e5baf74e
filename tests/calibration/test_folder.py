import resource
from types import SimpleNamespace

import pytest
import torch

from fixtures.copies import tensors_of
from moonlet.calibration.folder import new_folder
from moonlet.common.errors import LoadError
from moonlet.weights.files import Files

NEEDED = [
    "tokenizer.json", "tiktoken.model", "chat_template.jinja", "additional_chat_templates/tools.jinja",
    "video_preprocessor_config.json", "LICENSE", "license.txt", "MODEL_LICENSE.md", "Notice", "USE_POLICY.md",
]  # fmt: skip
PRIVATE_OR_STALE = [
    ".secrets.json", "._tokenizer.json", "token.json", "trainer_state.json", "train.json", "adapter_config.json",
    "pytorch_model.bin", "pytorch_model.bin.index.json", "quantize_config.json", "modeling.py", "runs/tokenizer.json",
]  # fmt: skip


def test_only_the_files_of_the_model_and_its_licence_are_copied(tmp_path):
    for name in NEEDED + PRIVATE_OR_STALE:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    with new_folder(tmp_path / "int4") as folder:
        folder.copy_small_files(SimpleNamespace(files=Files("model", tmp_path)))
    assert sorted(Files("int4", tmp_path / "int4").sizes) == sorted(NEEDED)


def test_shards_hold_every_tensor_and_can_be_read_by_whoever_reads_the_config(tmp_path, monkeypatch):
    monkeypatch.setattr("moonlet.calibration.folder._SHARD_BYTES", 100)
    table = torch.randn(10, 10)
    tensors = {"row": table[0], "table": table, "transposed": table.T, "last": table[1]}
    with new_folder(tmp_path / "int4") as folder:
        folder.add(tensors)
        folder.finish({})
    assert len(list(tmp_path.glob("int4/*.safetensors"))) == 3
    torch.testing.assert_close(tensors_of(tmp_path / "int4"), tensors, rtol=0, atol=0)
    assert len({path.stat().st_mode for path in tmp_path.glob("int4/*")}) == 1


def test_a_shard_that_cannot_be_written_leaves_nothing(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(LoadError, match=r"Cannot write .*too large"), new_folder(tmp_path / "int4") as folder:
        folder.add({"table": torch.zeros(2**19)})
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
        try:
            folder.finish({})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not any(tmp_path.iterdir())


def test_a_link_to_an_empty_folder_stays_a_link_and_the_current_folder_is_refused(tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    monkeypatch.chdir(tmp_path / "empty")
    with pytest.raises(LoadError, match="current folder"), new_folder(tmp_path / "link"):
        pass
    monkeypatch.chdir(tmp_path)
    with new_folder(tmp_path / "link") as folder:
        folder.finish({})
    assert (tmp_path / "link").is_symlink() and (tmp_path / "empty" / "config.json").exists()
