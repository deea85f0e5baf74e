"""Every type against the `gguf` package's `dequantize`. This covers `bits`, `blocks` and `grids`."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from fixtures.gguf_files import Contents, header_of, random_blocks
from moonlet.kernels.choose import choose_backend
from moonlet.kernels.interface import CPU, CPU_DEFAULT, EXACT
from moonlet.weights.gguf.tensors import View
from moonlet.weights.gguf.types import TYPES

QUANTIZED = [type for type in TYPES if TYPES[type].unpack]


def test_every_type_that_the_package_dequantizes_is_read():
    def dequantizes(type):
        try:
            return gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[type][1]), np.uint8), type) is not None
        except NotImplementedError:
            return False

    assert set(TYPES) == set(filter(dequantizes, Type))


@pytest.mark.parametrize("type", TYPES, ids=lambda type: type.name)
def test_weights_are_exactly_the_files(type, tmp_path):
    blocks = random_blocks(type, (3, 50, 512))
    path = Contents("any", tensors={"w": (type, blocks)}).write(tmp_path / "file.gguf")
    view, wanted = View.of(header_of(path).records["w"]), torch.from_numpy(gguf.dequantize(blocks, type))
    assert torch.equal(view.read().float(), wanted)
    assert torch.equal((row := view.matrix(slice(51, 52))).float(), wanted[1, 1:2])
    assert {name: (t.shape, t.dtype) for name, t in row.tensors.items()} == view.format.tensors(1, 512)


@pytest.mark.parametrize(("precision", "tolerance"), [(EXACT, 1e-5), (CPU_DEFAULT, 0.03)], ids=["exact", "fast"])
@pytest.mark.parametrize("type", QUANTIZED, ids=lambda type: type.name)
def test_the_kernels_multiply_them(type, precision, tolerance, tmp_path):
    blocks, x = random_blocks(type, (40, 512), peaks=(0.01, 10)), torch.randn(3, 512)
    path = Contents("any", tensors={"w": (type, blocks)}).write(tmp_path / "file.gguf")
    matrix, ops = View.of(header_of(path).records["w"]).matrix(slice(None)), choose_backend("auto", precision, CPU, 1)
    wanted = x @ torch.from_numpy(gguf.dequantize(blocks, type)).T
    assert (ops.linear(x, ops.pack(iter([matrix]), 1, False)) - wanted).abs().max() < tolerance * wanted.abs().max()


@pytest.mark.parametrize("type", QUANTIZED, ids=lambda type: type.name)
def test_only_grids_and_digits_of_base_3_grow_by_over_12_percent(type):
    weights, size = gguf.GGML_QUANT_SIZES[type]
    grows = TYPES[type].format.nbytes(1, 256) > 1.12 * size * 256 / weights
    assert grows == type.name.startswith(("IQ1", "IQ2", "IQ3", "TQ1"))
