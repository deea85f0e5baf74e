import json
import shutil

import pytest

from fixtures.copies import tensors_of
from fixtures.miniatures import write_json
from moonlet import LoadError
from moonlet.weights.files import Files
from moonlet.weights.hugging_face import HuggingFaceCheckpoint


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


def opened(folder):
    return HuggingFaceCheckpoint(Files("model", folder))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_as_editors_save_it(encoding, newline, folder):
    text = '{\n  "note": "Réponds en français, s’il te plaît."\n}\n'
    (folder / "notes.json").write_text(text, encoding, newline=newline)
    assert opened(folder).text("notes.json") == text and opened(folder).json("notes.json") == json.loads(text)


def test_json_in_utf_16_is_read_and_other_encodings_are_refused(folder):
    (folder / "notes.json").write_text('{"note": "Réponds"}', "utf-16")
    assert opened(folder).json("notes.json") == {"note": "Réponds"}
    (folder / "chat_template.jinja").write_text("Réponds", "cp1252")
    with pytest.raises(LoadError, match=r"chat_template\.jinja of model is not UTF-8"):
        opened(folder).text("chat_template.jinja")


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"a": 1,\n}', r"config\.json of model is not valid JSON .*line [12]"), ("[]", "not hold a JSON object")],
)
def test_a_config_that_is_no_json_object(text, message, folder):
    (folder / "config.json").write_text(text)
    with pytest.raises(LoadError, match=message):
        opened(folder)


@pytest.mark.parametrize(
    ("name", "contents", "method"),
    [
        ("quantize_config.json", {"bits": 4, "group_size": 128}, "gptq"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 128, "version": "GEMM"}, "awq"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "modelopt"),
    ],
)
def test_a_quantization_config_in_a_file_of_its_own(name, contents, method, folder):
    write_json(folder / name, contents)
    assert opened(folder).quantization == method


def test_a_missing_shard_is_named(folder):
    (lost := sorted(folder.glob("*.safetensors"))[1]).unlink()
    with pytest.raises(LoadError, match=f"lacks {lost.name}"):
        opened(folder).shards()


def test_shards_need_no_index(folder):
    (folder / "model.safetensors.index.json").unlink()
    assert len(opened(folder).source().entries) == len(tensors_of(folder))


def test_pickled_weights_and_bare_adapters_are_told_what_to_do(tmp_path):
    write_json(tmp_path / "adapter_config.json", {})
    with pytest.raises(LoadError, match="is an adapter, and not a model"):
        opened(tmp_path)
    write_json(tmp_path / "config.json", {})
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(LoadError, match="save them as safetensors"):
        opened(tmp_path).shards()
