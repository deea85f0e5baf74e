import contextlib
import io
import struct

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from fixtures.gguf_files import Contents, header_of, random_blocks
from moonlet import LoadError
from moonlet.weights.gguf.header import read_header

KEYS = {"text": "naïve 月", "flag": True, "number": -3, "ratio": 0.25, "words": ["a", "", "Ġb"], "rows": [1, 2, 3]}


def written(folder, **options):
    tensors = {"odd": torch.randn(5), "stack": (Type.Q8_0, random_blocks(Type.Q8_0, (2, 8, 32)))}
    return Contents("any", KEYS, tensors).write(folder / "file.gguf", **options)


def read(data, folder):
    return read_header(io.BytesIO(data), folder / "file.gguf", len(data))


@pytest.mark.parametrize("alignment", [None, 8, 256])
def test_it_agrees_with_the_packages_reader(alignment, tmp_path):
    header = header_of(path := written(tmp_path, alignment=alignment))
    assert header.metadata.items() >= KEYS.items()
    wanted = [
        (t.name, t.tensor_type, (*t.shape[::-1],), t.data_offset, t.n_bytes) for t in gguf.GGUFReader(path).tensors
    ]
    assert [(r.name, r.type, r.shape, r.offset, r.nbytes) for r in header.records.values()] == wanted


def test_a_file_cut_anywhere_is_refused_by_name(tmp_path):
    data = written(tmp_path).read_bytes()
    for size in range(len(data)):
        with pytest.raises(LoadError, match=r"file\.gguf is (cut off|not a)"):
            read(data[:size], tmp_path)


def test_a_damaged_header_raises_nothing_but_a_load_error(tmp_path):
    data, refused = written(tmp_path, alignment=32).read_bytes(), 0
    for place in range(400):
        for byte in b"\0\x09\xff":
            refused += 1
            with contextlib.suppress(LoadError):
                read(data[:place] + bytes([byte]) + data[place + 1 :], tmp_path)
                refused -= 1
    assert refused > 300


@pytest.mark.parametrize(
    ("start", "fault"),
    [
        (b"version https://git-lfs", "Git LFS pointer"),
        (b"GGUF\0\0\0\3", "little-endian"),
        (b"<!DOCTYPE html>", "not a"),
    ],
)
def test_other_files_are_told_apart(start, fault, tmp_path):
    with pytest.raises(LoadError, match=fault):
        read(start + bytes(100), tmp_path)


@pytest.mark.parametrize(("number", "name"), [(15, "Q8_K"), (144, "type 144")])
def test_a_type_that_is_not_read_is_refused_by_name(number, name, tmp_path):
    data = Contents("any", tensors={"w": (Type.F32, np.zeros(256, np.float32))}).write(tmp_path / "f").read_bytes()
    with pytest.raises(LoadError, match=rf"w of file\.gguf is stored as {name},"):
        read(data.replace(struct.pack("<QI", 256, 0), struct.pack("<QI", 256, number)), tmp_path)
