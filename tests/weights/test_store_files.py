import fcntl
import os
import time

from moonlet.weights.store_files import StoreFolder, ending


def test_files_that_have_had_their_day_are_removed_and_no_others(tmp_path):
    folder = StoreFolder(str(tmp_path))
    own, old, recent = (folder.use(name) for name in ("own", "old", "recent"))
    positional, killed, writing, notes = (
        tmp_path / name for name in (f"{'a' * 32}.weights", "tmp1.partial", "tmp2.partial", "my.store")
    )
    for path, days in {own: 99, old: 31, recent: 29, positional: 0, killed: 0, writing: 9, notes: 99}.items():
        path.touch()
        os.utime(path, (time.time() - days * 24 * 3600,) * 2)
    with writing.open("wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert folder.use("own") == own
    assert set(tmp_path.iterdir()) == {own, recent, writing, notes}


def test_a_store_tells_whose_it_is_unless_it_is_damaged(tmp_path):
    folder, data = StoreFolder(str(tmp_path)), bytes(100) + ending({"origin": "some/model"})
    folder.use("sound").write_bytes(data)
    folder.use("damaged").write_bytes(data.replace(b"some", b"same"))
    folder.use("empty").touch()
    assert [(store.origin, store.size) for store in folder.stores()] == [("some/model", len(data))]
