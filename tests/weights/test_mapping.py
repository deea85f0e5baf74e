import gc
import tempfile

import psutil
import pytest
import torch

from moonlet.weights.mapping import MappedFile, file_backed_copy


@pytest.mark.parametrize("room", [True, False])
def test_a_table_is_a_copy_with_or_without_a_place_for_its_file(room, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path if room else tmp_path / "gone"))
    table = torch.randn(3000, 8).bfloat16()
    wanted, copy = table.clone(), file_backed_copy(table[5:])
    table.zero_()
    assert torch.equal(copy, wanted[5:]) and not list(tmp_path.iterdir())


def test_a_mapping_lasts_as_long_as_any_view_of_it_and_no_longer(tmp_path):
    def still_open():
        gc.collect()
        return str(path) in [file.path for file in psutil.Process().open_files()]

    (path := tmp_path / "file").write_bytes(bytes(range(200)))
    view = MappedFile(path).data[100:102]
    assert still_open() and view.tolist() == [100, 101]
    del view
    assert not still_open()
