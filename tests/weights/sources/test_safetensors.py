import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from moonlet import LoadError
from moonlet.weights.files import Files
from moonlet.weights.sources.safetensors import read_headers


def test_tensors_read_as_the_safetensors_library_reads_them(granite):
    wanted = load_file(granite / "model.safetensors")
    entries = read_headers(Files("", granite), ["model.safetensors"])
    assert entries.keys() == wanted.keys()
    assert all(torch.equal(entries[name].read(), tensor) for name, tensor in wanted.items())


def with_header(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(64)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "shard is cut off at"),
        (lambda data: data[:100], "shard is cut off"),
        (lambda data: b"", "shard is cut off"),
        (lambda data: b"<!doctype html><title>Sign in</title>", "not a safetensors file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: with_header([]), "not a safetensors file"),
        (lambda data: with_header({"w": {"dtype": "F32"}}), "not a safetensors file"),
        (lambda data: with_header({"w": {"dtype": "F32", "shape": [4], "data_offsets": [0, 8]}}), "not a safetensors"),
        (lambda data: with_header({"w": {"dtype": "F8_E5M2"}}), "w is stored as F8_E5M2"),
    ],
)
def test_a_damaged_shard_is_named(granite, tmp_path, damage, message):
    (tmp_path / "shard").write_bytes(damage((granite / "model.safetensors").read_bytes()))
    with pytest.raises(LoadError, match=message):
        read_headers(Files("", tmp_path), ["shard"])


@pytest.mark.parametrize("meant", "01")
def test_the_index_decides_between_two_shards_with_one_tensor(meant, tmp_path):
    for shard in "01":
        save_file({"w": torch.tensor([float(shard)])}, tmp_path / shard)
    assert read_headers(Files("", tmp_path), ["0", "1"], {"w": meant})["w"].read() == float(meant)
