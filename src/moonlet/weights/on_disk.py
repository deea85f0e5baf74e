"""The models that take up disk: those in the Hugging Face cache, and any that has packed weights."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from huggingface_hub import CachedFileInfo, CachedRepoInfo, DeleteCacheStrategy, HFCacheInfo, scan_cache_dir
from huggingface_hub.errors import CacheNotFound

from moonlet.common.errors import LoadError
from moonlet.weights.files import name_and_choice
from moonlet.weights.gguf.copies import chosen, copies
from moonlet.weights.store_files import StoreFile, StoreFolder


@dataclass
class OnDisk:
    name: str  # as `serve` takes it
    place: str  # the repository or the folder
    files: list[str] = field(default_factory=list)  # of one GGUF copy
    download: DeleteCacheStrategy | None = None  # a folder of the user's own is never touched
    stores: list[StoreFile] = field(default_factory=list)

    @property
    def downloaded_bytes(self) -> int:
        return self.download.expected_freed_size if self.download else 0

    @property
    def packed_bytes(self) -> int:
        return sum(store.size for store in self.stores)

    def remove(self) -> None:
        for store in self.stores:
            store.path.unlink(missing_ok=True)
        if self.download:
            self.download.execute()


class Disk:
    def __init__(self, download_dir: str | None, weight_cache_dir: str | None) -> None:
        self._caches: dict[str, HFCacheInfo] = {}  # each of one repository, since two may share a commit
        with contextlib.suppress(CacheNotFound, ValueError):
            cache = scan_cache_dir(download_dir)
            models = (repo for repo in cache.repos if repo.repo_type == "model")
            self._caches = {repo.repo_id: replace(cache, repos=frozenset([repo])) for repo in models}
        self._stores: defaultdict[str, list[StoreFile]] = defaultdict(list)
        for store in StoreFolder(weight_cache_dir).stores():
            self._stores[store.origin].append(store)

    def models(self) -> list[OnDisk]:
        """Each GGUF copy counts as one."""
        found = {_origin(model): model for place in self._caches for model in self._downloads(place)}
        for origin, stores in self._stores.items():
            place, file = (origin, None) if Path(origin).is_dir() else name_and_choice(origin)
            found.setdefault(origin, OnDisk(origin, place, [file] if file else [])).stores = stores
        return sorted(found.values(), key=lambda model: model.name.lower())

    def named(self, name: str) -> OnDisk:
        """A repository's name alone stands for all its copies."""
        path = Path(name).expanduser()
        place, choice = (name, None) if path.is_dir() else name_and_choice(name)
        if path.is_file():
            place, choice = str(path.parent), path.name
        if place not in self._caches and (folder := Path(place).expanduser()).is_dir():
            place = str(folder.resolve())
        models = [model for model in self.models() if model.place == place]
        if models and choice:
            file = chosen([file for model in models for file in model.files], choice, place)
            return next(model for model in models if file in model.files)
        if not models and (choice or place not in self._caches):
            raise LoadError(f"Nothing of {name} is kept on this disk; `moonlet list` shows what is.")
        return OnDisk(name, place, [], self._whole(place), [store for model in models for store in model.stores])

    def _downloads(self, place: str) -> Iterator[OnDisk]:
        [repo] = (cache := self._caches[place]).repos
        files = _files(repo)
        found, others = copies(set(files.values())), any(name.endswith(".safetensors") for name in files.values())
        for tag, names in found.items():
            own = _deletion(cache, [file for file in files if files[file] in names], files)
            # The last copy takes its mmproj with it.
            yield OnDisk(f"{place}:{tag}", place, names, own if others or len(found) > 1 else self._whole(place))
        if others:
            yield OnDisk(place, place, [], self._whole(place))

    def _whole(self, place: str) -> DeleteCacheStrategy | None:
        if not (cache := self._caches.get(place)):
            return None
        return cache.delete_revisions(*(revision.commit_hash for repo in cache.repos for revision in repo.revisions))


def _files(repo: CachedRepoInfo) -> dict[CachedFileInfo, str]:
    return {
        file: file.file_path.relative_to(revision.snapshot_path).as_posix()
        for revision in repo.revisions
        for file in revision.files
    }


def _deletion(cache: HFCacheInfo, some: list[CachedFileInfo], files: Collection[CachedFileInfo]) -> DeleteCacheStrategy:
    """Of some files. Only the client's latest versions offer this."""
    kept = {file.blob_path for file in files if file not in some}
    blobs = {file.blob_path: file.size_on_disk for file in some if file.blob_path not in kept}
    paths = frozenset([*blobs, *(file.file_path for file in some)])
    return replace(cache.delete_revisions(), blobs=paths, expected_freed_size=sum(blobs.values()))


def _origin(model: OnDisk) -> str:
    """As its `Checkpoint` gives it."""
    return ":".join((model.place, *model.files[:1]))
