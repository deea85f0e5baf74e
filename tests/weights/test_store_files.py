import os
import time

from moonlet.weights.store_files import StoreFolder, encode_index


def test_files_that_have_had_their_day_are_removed_and_no_others(tmp_path):
    folder = StoreFolder(str(tmp_path))
    own, old, recent = (folder.use(name) for name in ("own", "old", "recent"))
    killed, notes = tmp_path / "tmp1.partial", tmp_path / "my.store"
    for path, days in {own: 99, old: 31, recent: 29, killed: 0, notes: 99}.items():
        path.touch()
        os.utime(path, (time.time() - days * 24 * 3600,) * 2)
    assert folder.use("own") == own
    assert set(tmp_path.iterdir()) == {own, recent, notes}


def test_a_store_tells_whose_it_is_unless_it_is_damaged(tmp_path):
    folder, data = StoreFolder(str(tmp_path)), bytes(100) + encode_index({"origin": "some/model"})
    folder.use("sound").write_bytes(data)
    folder.use("damaged").write_bytes(data.replace(b"some", b"same"))
    folder.use("empty").touch()
    assert [(store.origin, store.size) for store in folder.stores()] == [("some/model", len(data))]
