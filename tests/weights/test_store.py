import contextlib
import errno
import os
import shutil
import weakref

import pytest
import torch

from moonlet.kernels.formats import FLOAT32
from moonlet.kernels.matrix import Matrix, MatrixSpec
from moonlet.weights.store import StoreEntry, WeightStore

WIDE, TALL = MatrixSpec(FLOAT32, 16, 96), MatrixSpec(FLOAT32, 48, 16)
EXPERTS, HEAD = StoreEntry("experts", (WIDE, TALL), 3), StoreEntry("head", (WIDE,), 1)


class Plain:
    """A packer that lays matrices out as they are."""

    version = "1"

    def nbytes(self, spec):
        return spec.nbytes

    def write(self, matrix, gated, out):
        out.view(torch.float32).copy_(matrix.values.flatten())

    def weight(self, spec, data):
        return data.view(torch.float32).unflatten(1, (spec.outputs, spec.inputs))


def values(entry, record, spec):
    return torch.arange(spec.outputs * spec.inputs).view(spec.outputs, -1) + 0.25 * record + len(entry.name)


def right(entry, stacks):
    wanted = ([values(entry, record, spec) for record in range(entry.records)] for spec in entry.specs)
    return all(map(torch.equal, stacks, map(torch.stack, wanted)))


@pytest.fixture(params=["nameless", "named"])
def path(tmp_path, request, monkeypatch):
    if request.param == "named":
        monkeypatch.setattr("moonlet.weights.new_file._open_nameless", lambda folder: None)
    return tmp_path / "a.store"


def opened(path, key="key", packer=None, entries=(EXPERTS, HEAD)):
    return WeightStore(path, "model", key, packer or Plain(), entries)


def records(entry, made):
    for record in range(entry.records):
        made.append(entry.name)
        yield [Matrix.of(values(entry, record, spec)) for spec in entry.specs]


def written(path, order=(EXPERTS, HEAD), **options):
    """Starts once. Whether anything had to be made."""
    made = []
    with opened(path, **options) as store:
        weights = [store.weights(entry, records(entry, made)) for entry in order]
    assert all(map(right, order, weights))
    return bool(made)


def test_weights_are_found_by_name_in_any_order(path):
    assert written(path) and not written(path, (HEAD, EXPERTS))


def test_the_matrices_of_one_expert_lie_together(path):
    written(path)
    second = b"".join(values(EXPERTS, 1, spec).numpy().tobytes() for spec in EXPERTS.specs)
    assert path.read_bytes().index(second) == 3 * 4096  # the first page after the 9,216 bytes of one expert


def test_one_record_at_a_time_is_in_memory(path):
    alive = []

    def watched():
        for matrices in records(entry, []):
            assert sum(matrix() is not None for matrix in alive) <= 1
            alive.append(weakref.ref(matrices[0]))
            yield matrices

    with opened(path, entries=[entry := EXPERTS._replace(records=20)]) as store:
        assert right(entry, store.weights(entry, watched()))


def flipped(at):
    return lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


@pytest.mark.parametrize(
    "damage",
    [
        *map(flipped, (0, 12288 + 5000, 36864 + 6143, -60, -20, -8, -1)),  # entries, the index, its hash and its length
        lambda data: data[4096:8192] + data[:4096] + data[8192:],
        lambda data: data[:4096] + bytes(4096) + data[8192:],
        lambda data: data[4096:],
        lambda data: data[:-1],
        lambda data: b"",
    ],
)
def test_a_damaged_store_is_written_again(damage, path):
    written(path)
    path.chmod(0o600)
    path.write_bytes(damage(path.read_bytes()))
    assert written(path) and not written(path)


@pytest.mark.parametrize(
    "change", [{"key": "new"}, {"packer": type("Newer", (Plain,), {"version": "2"})()}, {"entries": (HEAD, EXPERTS)}]
)
def test_a_stale_store_is_replaced(change, path):
    assert written(path) and written(path, **change) and not written(path, **change)
    assert list(path.parent.iterdir()) == [path]


def test_a_start_that_fails_leaves_nothing(path):
    with contextlib.suppress(KeyboardInterrupt), opened(path) as store:
        store.weights(HEAD, records(HEAD, []))
        raise KeyboardInterrupt
    assert not list(path.parent.iterdir())


def test_two_starts_at_once(path):
    with opened(path) as one, opened(path) as other:
        weights = [
            (entry, store.weights(entry, records(entry, []))) for entry in (EXPERTS, HEAD) for store in (one, other)
        ]
    assert all(right(*pair) for pair in weights) and not written(path)
    assert list(path.parent.iterdir()) == [path]


def test_a_disk_that_is_nearly_full_is_left_alone(path, monkeypatch, caplog):
    usage = shutil.disk_usage(path.parent)._replace(free=2**30)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with opened(path) as store:
        assert store.weights(HEAD, records(HEAD, [])) is None
    assert "nearly full" in caplog.text and not list(path.parent.iterdir())


def test_a_disk_that_fills_meanwhile_keeps_what_was_handed_out(path, caplog):
    def full(offset, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    with opened(path) as store:
        experts = store.weights(EXPERTS, records(EXPERTS, []))
        store._new_file.write_at = full
        assert store.weights(HEAD, records(HEAD, [])) is None
    assert right(EXPERTS, experts) and "No space left" in caplog.text and not list(path.parent.iterdir())


@pytest.mark.parametrize("first_start", [True, False])
@pytest.mark.parametrize("harm", [os.unlink, lambda path: written(path, key="new", entries=(HEAD, EXPERTS))])
def test_weights_in_use_outlive_their_file(harm, first_start, path):
    assert first_start or written(path)
    with opened(path) as store:
        weights = [store.weights(entry, records(entry, [])) for entry in (EXPERTS, HEAD)]
    del store
    assert not path.stat().st_mode & 0o222
    harm(path)
    assert all(map(right, (EXPERTS, HEAD), weights))
