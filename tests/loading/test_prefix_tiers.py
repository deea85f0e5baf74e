import os
import shutil

import pytest
from safetensors.torch import load_file, save, save_file

from fixtures.miniatures import edited
from fixtures.oracle import greedy
from fixtures.replies import generate_reply
from moonlet import LLM, LoadError
from moonlet.config.engine import EngineConfig
from moonlet.loading.prefix_tiers import open_tiers


def cached(model, folder, salt="", **settings):
    with LLM(model, prefix_cache_dir=folder, **settings) as llm:
        return generate_reply(
            llm, {"prompt_token_ids": [*range(30, 70)], "cache_salt": salt}, greedy(1)
        ).usage.cached_tokens


def test_pages_are_only_for_the_same_numbers(granite, tmp_path):
    model, folder = edited(granite, tmp_path / "model"), tmp_path / "cache"
    others = [{"dtype": "float32"}, {"quantization": "int8"}, {"kernels": "reference"}]
    others += [{"load_format": "dummy"}, {"load_format": "dummy", "seed": 1}, {"salt": "x"}]
    assert [cached(model, folder, **settings) for settings in [{}, *others]] == [0] * 7
    assert cached(model, folder, max_model_len=99, max_num_seqs=2, threads=1, seed=5) == 32

    tensors = load_file(model / "model.safetensors")
    save_file({name: -tensor for name, tensor in tensors.items()}, model / "model.safetensors", {"format": "pt"})
    assert cached(model, folder) == 0


def test_two_downloads_of_one_model_share_pages(granite, tmp_path):
    for machine in "first", "second":
        snapshot = shutil.copytree(granite, tmp_path / machine / "snapshot")
        (blob := tmp_path / machine / "blobs" / ("a" * 64)).parent.mkdir()
        (snapshot / "model.safetensors").rename(blob)
        (snapshot / "model.safetensors").symlink_to(blob)
        assert cached(snapshot, tmp_path / "cache") == (32 if machine == "second" else 0)


def test_flags_that_cannot_work_say_so(llama, tmp_path, caplog):
    cached(llama, tmp_path / "cache", kv_offloading_size=1)
    cached(llama, tmp_path / "unused", enable_prefix_caching=False)
    assert [message.split()[0] for message in caplog.messages] == ["--kv-offloading-size", "--prefix-cache-dir"]
    assert not (tmp_path / "unused").exists()
    with pytest.raises(LoadError, match=r"--kv-offloading-size needs .* of RAM"):
        open_tiers(EngineConfig.from_flags(model="m", kv_offloading_size=10**6), gpu=True, local_ranks=1)


def test_weights_that_are_saved_through_a_snapshots_link_get_no_old_pages(granite, tmp_path):
    snapshot = shutil.copytree(granite, tmp_path / "snapshot")
    link, blob = snapshot / "model.safetensors", tmp_path / "blobs" / ("a" * 64)
    blob.parent.mkdir()
    link.rename(blob)
    link.symlink_to(blob)
    assert cached(snapshot, tmp_path / "cache") == 0

    before = blob.stat()
    blob.write_bytes(save({name: -tensor for name, tensor in load_file(blob).items()}, {"format": "pt"}))
    os.utime(blob, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert blob.stat().st_size == before.st_size
    assert [cached(snapshot, tmp_path / "cache") for _ in range(2)] == [0, 32]
