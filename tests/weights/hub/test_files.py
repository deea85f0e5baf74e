import errno
import shutil

import pytest

from moonlet import LoadError
from moonlet.weights.hub.cache import Repository
from moonlet.weights.hub.files import HubFiles

NAME = "someone/model"
DATA = bytes(range(256)) * 10_000


@pytest.fixture
def files(hub, tmp_path):
    (tmp_path / "a[1].bin").write_bytes(DATA)
    (tmp_path / "other.bin").write_bytes(b"other")
    hub.publish(NAME, tmp_path)
    return HubFiles(Repository(NAME))


def test_only_what_is_asked_for_is_downloaded_and_only_once(files, hub):
    assert files.sizes == {"a[1].bin": len(DATA), "other.bin": 5}
    assert [files.fetch(["a[1].bin"])[0].read_bytes() for _ in range(2)] == [DATA] * 2
    assert hub.downloads == ["a[1].bin"]


def test_other_programs_find_the_download_by_its_branch(files):
    from huggingface_hub import try_to_load_from_cache

    [path] = files.fetch(["other.bin"])
    files.mark_served()
    assert try_to_load_from_cache(NAME, "other.bin") == str(path)


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_part_of_a_file_is_read_without_its_download(honours_ranges, files, hub):
    hub.honours_ranges = honours_ranges
    with files.open("a[1].bin") as file:
        assert file.read(8) == DATA[:8] and file.seek(-1000, 2) == len(DATA) - 1000
        assert file.read(5000) == DATA[-1000:]
    assert len(hub.ranges) == 2 and files.to_download(["a[1].bin"])


def test_free_space_is_checked_before_a_download(files, hub, monkeypatch):
    usage = shutil.disk_usage(hub.cache)._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(LoadError, match=r"too full .* needs 2\.6 MB more, and 1\.0 MB is free.* --download-dir"):
        files.fetch(["a[1].bin"])
    assert not hub.downloads


def test_a_file_that_a_new_commit_keeps_needs_no_space(files, hub, tmp_path, monkeypatch):
    files.fetch(["a[1].bin"])
    (tmp_path / "other.bin").write_bytes(b"changed")
    hub.publish(NAME, tmp_path)
    usage = shutil.disk_usage(hub.cache)._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert HubFiles(Repository(NAME)).fetch(["a[1].bin"])[0].read_bytes() == DATA


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left on device"), RuntimeError("IO Error: No space left on device")]
)
def test_a_disk_that_fills_meanwhile_is_reported_as_that(error, files, monkeypatch):
    def write(*arguments, **options):
        raise error

    monkeypatch.setattr("huggingface_hub.file_download.http_get", write)
    with pytest.raises(LoadError, match=r"The disk of .* is too full"):
        files.fetch(["other.bin"])


@pytest.mark.parametrize(
    ("repository", "faults", "remedy"),
    [
        (Repository("no/such"), {}, "neither a folder nor a model"),
        (Repository("/no/such/folder"), {}, "neither a folder nor a model"),
        (Repository(NAME, "v2"), {}, "has no revision v2"),
        (Repository(NAME), {"resolve": (403, "GatedRepo")}, "accept its terms.*HF_TOKEN"),
        (Repository(NAME), {"revision": (503, "", "Down for an hour")}, "answered 503.*Down for an hour"),
        (Repository(NAME), {"resolve": (429,)}, "answered 429.*try again later"),
        (Repository(NAME), {"resolve": (403, "", "Not in your region")}, "answered 403.*Not in your region"),
    ],
)
def test_a_failure_names_its_remedy(repository, faults, remedy, files, hub):
    hub.faults = faults
    with pytest.raises(LoadError, match=remedy):
        HubFiles(repository).fetch(["other.bin"])


@pytest.mark.parametrize("place", ["revision", "resolve"])
@pytest.mark.parametrize("reason", ["Invalid credentials in Authorization header", "User Access Token is expired"])
def test_a_stale_token_is_named_with_the_hubs_reason(place, reason, files, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_stale")
    hub.faults = {place: (401, "", reason)}
    with pytest.raises(LoadError, match=f"refused the token .*HF_TOKEN.*{reason}") as error:
        HubFiles(Repository(NAME)).fetch(["other.bin"])
    assert "hf_stale" not in str(error.value)


@pytest.mark.parametrize("place", ["revision", "tree", "HEAD.*resolve", "GET.*resolve"])
def test_a_busy_hub_is_asked_again(place, files, hub):
    hub.hiccups = {place: [503, 429, 502]}
    assert HubFiles(Repository(NAME)).fetch(["other.bin"])[0].read_bytes() == b"other"
    assert not hub.hiccups[place]


def test_a_busy_hub_is_asked_again_for_a_header(files, hub):
    hub.hiccups = {"resolve": [429, 503]}
    with files.open("a[1].bin") as file:
        assert file.read(8) == DATA[:8]
