"""A model's files on the Hugging Face Hub, and the copies of them in its client's cache."""

import contextlib
import errno
import glob
import io
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

from huggingface_hub import HfApi, constants, errors, get_session, hf_hub_url, snapshot_download
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from moonlet.common.errors import LoadError
from moonlet.weights.files import Files
from moonlet.weights.units import size

T = TypeVar("T")

_PATIENCE, _HURRIED_PATIENCE = 60, 3  # seconds for an answer to begin
_RANGE = 2**20


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None = None
    download_dir: str | None = None

    @property
    def cache(self) -> Path:
        """It holds blobs/HASH, snapshots/COMMIT/FILE which links to one, and refs/BRANCH which names a commit."""
        root = Path(self.download_dir or constants.HF_HUB_CACHE).expanduser()
        return root / f"models--{self.name.replace('/', '--')}"

    @property
    def ref(self) -> Path:
        return self.cache / "refs" / (self.revision or "main")

    def snapshots(self) -> list["Snapshot"]:
        """What has been downloaded of this revision, whole or not: its latest commit, then those that it left."""
        refs = {path: path.read_text().strip() for path in self.cache.glob("refs/**/*") if path.is_file()}
        folders = sorted(self.cache.glob("snapshots/*"), key=lambda folder: -folder.stat().st_mtime)
        latest = [folder for folder in folders if folder.name == refs.get(self.ref, self.revision)]
        left = [folder for folder in folders if self.ref in refs and folder.name not in refs.values()]
        return [Snapshot(self.name, folder) for folder in latest + left]


class Snapshot(Files):
    """The files of one commit that are on disk."""

    @property
    def origin(self) -> str:
        return self.name


class HubFiles(Snapshot):
    """Those of the commit that the revision names now.

    The client retries for minutes. With `hurried`, which is for when there is an older copy to fall back on,
    a Hub that fails or is silent is an error within seconds.
    """

    def __init__(self, repository: Repository, hurried: bool = False) -> None:
        self._repository, self._hurried = repository, hurried
        self._patience = _HURRIED_PATIENCE if hurried else _PATIENCE
        with self._explained():
            commit, listing = _within(self._patience, self._list)
        super().__init__(repository.name, repository.cache / "snapshots" / commit)
        self.sizes = {file.path: file.size for file in listing}
        self._blobs = {file.path: file.lfs.sha256 if file.lfs else file.blob_id for file in listing}

    def has(self, name: str) -> bool:
        return name in self.sizes

    def fetch(self, names: Sequence[str], quietly: bool = False) -> list[Path]:
        paths = super().fetch(names)
        if wanted := self.to_download(names):
            with self._explained():
                self._download(wanted, quietly)
        return paths

    def open(self, name: str) -> IO[bytes]:
        if not self.to_download([name]):
            return super().open(name)
        return io.BufferedReader(_Ranges(lambda start, stop: self._range(name, start, stop), self.sizes[name]), _RANGE)

    def _list(self) -> tuple[str, list[RepoFile]]:
        name, api = self._repository.name, HfApi()
        commit = str(api.model_info(name, revision=self._repository.revision or "main", timeout=self._patience).sha)
        tree = api.list_repo_tree(name, revision=commit, recursive=True)
        return commit, [file for file in tree if isinstance(file, RepoFile)]

    def _download(self, names: Sequence[str], quietly: bool) -> None:
        cache, ref, commit = self._repository.cache, self._repository.ref, self.folder.name
        cache.mkdir(parents=True, exist_ok=True)
        needed = sum(self.sizes[name] for name in names if not (cache / "blobs" / self._blobs[name]).exists())
        if needed > (free := shutil.disk_usage(cache).free):
            raise OSError(errno.ENOSPC, f"it needs {size(needed)} more, and {size(free)} is free")
        for name in names if self._hurried else ():
            self._range(name, 0, min(1, self.sizes[name]))
        snapshot_download(
            self.name,
            revision=commit,  # so that all files come from one version
            cache_dir=cache.parent,
            allow_patterns=[glob.escape(name) for name in names],
            tqdm_class=_Hidden if quietly else None,
        )
        if lost := self.to_download(names):  # the client falls back on its cache without a word
            raise OSError(f"{lost[0]} did not arrive")
        if ref.name != commit:  # the client records a branch only when it is asked for the branch
            ref.parent.mkdir(parents=True, exist_ok=True)
            ref.write_text(commit)

    def _range(self, name: str, start: int, stop: int) -> bytes:
        if start >= stop:
            return b""
        url = hf_hub_url(self.name, name, revision=self.folder.name)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}"}
        with self._explained(), get_session().stream("GET", url, headers=headers, timeout=self._patience) as response:
            hf_raise_for_status(response)
            skip = 0 if response.status_code == 206 else start  # a mirror may ignore the range
            return next(response.iter_bytes(skip + stop - start))[skip:]

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        name = self._repository.name
        try:
            yield
        except LoadError:
            raise
        except errors.GatedRepoError:
            raise LoadError(f"{name} is gated: accept its terms on huggingface.co, then set HF_TOKEN.") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise LoadError(
                f"{name} is neither a folder nor a model on the Hugging Face Hub; if it is private, set HF_TOKEN."
            ) from None
        except errors.RevisionNotFoundError:
            raise LoadError(f"{name} has no revision {self._repository.revision}.") from None
        except Exception as error:  # the client passes on the errors of its HTTP and Xet libraries as they are
            cause = getattr(error, "strerror", None) or str(error.__cause__ or error).strip().partition("\n")[0]
            code, folder = getattr(error, "errno", None), self._repository.cache.parent
            if code in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
                fault = f"The disk of {folder} is too full for {name} ({cause}); free some, or set --download-dir."
            elif code in (errno.EACCES, errno.EROFS):
                fault = f"Cannot download {name} to {folder} ({cause}); set --download-dir."
            else:
                fault = f"Cannot download {name} ({cause.rstrip('.')}); check the name and the network."
            raise LoadError(fault) from None


class _Ranges(io.RawIOBase):
    """A file whose bytes are fetched as they are read."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size, self._position = fetch, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._fetch(self._position, min(self._position + len(buffer), self._size))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class _Hidden(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]


def _within(seconds: float, call: Callable[[], T]) -> T:
    """No timeout of the client covers looking up a host's name, or listing files."""
    answer: Future[T] = Future()

    def ask() -> None:
        try:
            answer.set_result(call())
        except Exception as error:
            answer.set_exception(error)

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(seconds)
    if not answer.done():
        raise TimeoutError(f"the Hub did not answer in {seconds} seconds")
    return answer.result()
