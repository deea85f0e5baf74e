import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from fixtures.gguf_files import Contents, header_of, random_blocks
from moonlet.weights.gguf import tensors
from moonlet.weights.gguf.names import views_of
from moonlet.weights.gguf.tensors import JoinedRows


def written(folder, shape, more=(), **types):
    blocks = {f"{name}.weight": (type, random_blocks(type, shape, (0.01, 10))) for name, type in types.items()}
    path = Contents("any", tensors=blocks | dict(more)).write(folder / "file.gguf")
    return views_of(header_of(path)), [torch.from_numpy(gguf.dequantize(data, type)) for type, data in blocks.values()]


@pytest.mark.parametrize("at_once", [1, 3 * 256, 2**23])
def test_rows_are_split_and_permuted_in_pieces_of_any_size(at_once, tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "_WEIGHTS_PER_READ", at_once)
    views, [weights] = written(tmp_path, (3, 10, 256), w=Type.Q3_K)
    first, second = views["w.weight"].split(4, 6)
    assert torch.equal(first.read(), weights[:, :4])
    assert torch.equal(second.read(), weights[:, 4:])
    order = torch.randperm(18)
    assert torch.equal(second.permuted(order).matrix(slice(2, 13)).float(), weights[:, 4:].flatten(0, 1)[order[2:13]])


def test_each_expert_has_its_own_second_scale_in_nvfp4(tmp_path):
    scales = torch.tensor([0.5, 4.0, 0.125])
    views, [weights] = written(tmp_path, (3, 8, 128), {"w.scale": scales, "w.input_scale": scales * 3}, w=Type.NVFP4)
    assert list(views) == ["w.weight"]
    assert torch.equal(views["w.weight"].split(2, 6)[1].read(), (weights * scales[:, None, None])[:, 2:])


def test_tensors_of_two_types_join_without_loss(tmp_path):
    views, weights = written(tmp_path, (4, 64), q=Type.Q4_0, k=Type.Q8_0)
    matrix = JoinedRows(list(views.values())).matrix(slice(1, 7))
    assert matrix.format.bits == 8
    assert torch.equal(matrix.float(), torch.cat(weights)[1:7])
