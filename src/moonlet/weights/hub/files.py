"""A model's files on the Hugging Face Hub, which are downloaded when they are needed."""

import errno
import glob
import io
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from functools import partial
from http import HTTPStatus
from typing import IO, Any, TypeVar

from huggingface_hub import HfApi, get_session, hf_hub_download, hf_hub_url, snapshot_download
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
)
from huggingface_hub.utils.tqdm import tqdm

from moonlet.weights.hub import partial_files
from moonlet.weights.hub.cache import Repository, Snapshot
from moonlet.weights.hub.errors import explained, http_error_behind
from moonlet.weights.units import size

T = TypeVar("T")

_TIMEOUT = 60  # seconds for an answer to begin
_FAIL_FAST_TIMEOUT = 3
_RANGE_BYTES = 2**20
_RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)  # early versions of the client retry only 503 by default
_CALL_ATTEMPTS = 4


class HubFiles(Snapshot):
    """The files of the commit that the revision names now.

    A request that fails is retried, which can take minutes. When there is a copy on disk to fall back on, set
    `fail_fast`, and a Hub that fails or is silent is an error within seconds.
    """

    def __init__(self, repository: Repository, fail_fast: bool = False) -> None:
        self._repository = repository
        self.fail_fast = fail_fast
        with explained(repository):
            commit, listing = self._retried(partial(_call_with_timeout, self._list_files, self._timeout))
        super().__init__(repository.name, repository.folder / "snapshots" / commit)
        self.sizes = {file.path: file.size for file in listing}
        self._blobs = {file.path: file.lfs.sha256 if file.lfs else file.blob_id for file in listing}

    def has(self, name: str) -> bool:
        return name in self.sizes

    def download(self, names: Sequence[str], quietly: bool) -> None:
        with explained(self._repository):
            self._check_free_space(names)
            if self.fail_fast:  # the client's download cannot be told to fail fast, so one byte is tried first
                for name in names:
                    self._read_range(name, 0, min(1, self.sizes[name]))
            self._retried(partial(self._download, names, quietly))

    def mark_served(self) -> None:
        self._repository.point_ref_at(self.commit)

    def open(self, name: str) -> IO[bytes]:
        if not self.to_download([name]):
            return super().open(name)
        return io.BufferedReader(_RemoteFile(partial(self._read_range, name), self.sizes[name]), _RANGE_BYTES)

    @property
    def _timeout(self) -> float:
        return _FAIL_FAST_TIMEOUT if self.fail_fast else _TIMEOUT

    def _list_files(self) -> tuple[str, list[RepoFile]]:
        api = HfApi()
        name = self._repository.name
        commit = str(api.model_info(name, revision=self._repository.revision or "main", timeout=self._timeout).sha)
        entries = self._all_pages(f"{api.endpoint}/api/models/{name}/tree/{commit}?recursive=true")
        files = [RepoFile(**entry) for entry in entries if entry["type"] == "file"]  # type: ignore[no-untyped-call]
        return commit, files

    def _all_pages(self, url: str | None) -> Iterator[dict[str, Any]]:
        """The client's own listing has no timeout and retries by itself.

        It would go on after we have given up on it, and close connections that other threads are using.
        """
        while url:
            response = get_session().get(url, headers=build_hf_headers(), timeout=self._timeout)
            hf_raise_for_status(response)
            yield from response.json()
            url = response.links.get("next", {}).get("url")

    def _check_free_space(self, names: Sequence[str]) -> None:
        folder = self._repository.folder
        folder.mkdir(parents=True, exist_ok=True)
        needed = sum(self.sizes[name] for name in names if not (folder / "blobs" / self._blobs[name]).exists())
        free = shutil.disk_usage(folder).free
        if needed > free:
            raise OSError(errno.ENOSPC, f"it needs {size(needed)} more, and {size(free)} is free")

    def _download(self, names: Sequence[str], quietly: bool) -> None:
        """The client is given the commit, so that all files come from one version and it moves no ref."""
        folder = self._repository.folder
        interrupted = threading.Event()
        with (
            nullcontext() if quietly else partial_files.removed_on_death(folder),
            partial_files.removed_on_signal(folder, interrupted),
        ):
            # Where a network file system ignores locks, another machine may take our partial file for abandoned.
            with suppress(FileNotFoundError):
                snapshot_download(
                    self.name,
                    revision=self.commit,
                    cache_dir=folder.parent,
                    allow_patterns=[glob.escape(name) for name in names],
                    tqdm_class=_progress_bar_class(quietly, interrupted),
                )
            # snapshot_download hides some failures and returns what is cached. This call gets the file or the reason.
            for name in self.to_download(names):
                if interrupted.is_set():
                    raise InterruptedError("it was interrupted")
                hf_hub_download(self.name, name, revision=self.commit, cache_dir=folder.parent)

    def _read_range(self, name: str, start: int, stop: int) -> bytes:
        if start >= stop:
            return b""
        url = hf_hub_url(self.name, name, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}"}
        with explained(self._repository), self._request("GET", url, headers) as response:
            hf_raise_for_status(response)
            # A mirror may ignore the range and send the whole file, which HfFileSystem would read to its end.
            skip = 0 if response.status_code == HTTPStatus.PARTIAL_CONTENT else start
            return next(response.iter_bytes(skip + stop - start))[skip:]

    def _request(self, method: Any, url: str, headers: dict[str, str]) -> Any:
        """Opens a response with the client's retries, which wait as long as the Hub asks them to."""
        retries: dict[str, Any] = {"max_retries": 0} if self.fail_fast else {"retry_on_status_codes": _RETRIED_STATUSES}
        return http_stream_backoff(method, url, headers=headers, timeout=self._timeout, **retries)

    def _retried(self, call: Callable[[], T]) -> T:
        """Some of the client's calls do not retry. Their failed request is retried here, and then the call again."""
        for _ in range(0 if self.fail_fast else _CALL_ATTEMPTS - 1):
            try:
                return call()
            except Exception as error:
                refusal = http_error_behind(error)
                if not refusal or refusal.response.status_code not in _RETRIED_STATUSES:
                    raise
                request = refusal.response.request
            with self._request(request.method, str(request.url), dict(request.headers)):
                pass
        return call()


class _RemoteFile(io.RawIOBase):
    """A file whose bytes are fetched as they are read."""

    def __init__(self, read_range: Callable[[int, int], bytes], size: int) -> None:
        self._read_range = read_range
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._read_range(self._position, min(self._position + len(buffer), self._size))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _progress_bar_class(hidden: bool, interrupted: threading.Event) -> type[tqdm]:
    """The client waits for its download threads even after Ctrl-C. Their progress bar is the only way to stop them."""

    class DownloadBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            if hidden:
                options["disable"] = True
            super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> bool | None:
            if interrupted.is_set():
                raise InterruptedError("it was interrupted")
            return super().update(n)

    return DownloadBar


def _call_with_timeout(call: Callable[[], T], seconds: float) -> T:
    """No timeout of the client covers looking up a host's name."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, name="moonlet-hub", daemon=True)
    thread.start()
    thread.join(seconds)
    if not result.done():
        raise TimeoutError(f"the Hub did not answer in {seconds} seconds")
    return result.result()
