"""The models that take up disk: downloads of moonlet, Ollama and LM Studio, and any that has packed weights."""

import shutil
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from huggingface_hub import CachedFileInfo, CachedRepoInfo, DeleteCacheStrategy, HFCacheInfo, constants, scan_cache_dir
from huggingface_hub.errors import CacheNotFound

from moonlet.common.errors import LoadError
from moonlet.weights.files import split_model_name
from moonlet.weights.gguf.variants import choose_variant, variants
from moonlet.weights.hub.partial_files import partial_files
from moonlet.weights.other_apps.lm_studio import find_lm_studio_model, lm_studio_models
from moonlet.weights.other_apps.ollama import find_ollama_model, ollama_models
from moonlet.weights.store_files import StoreFile, StoreFolder


@dataclass
class CachedFiles:
    """Files in the Hugging Face cache that are removed together."""

    finished: DeleteCacheStrategy | None
    whole_folder: Path | None = None  # the repository's folder, if these are all of its files

    @property
    def size(self) -> int:
        total = self.finished.expected_freed_size if self.finished else 0
        for path in partial_files(self.whole_folder) if self.whole_folder else ():
            with suppress(FileNotFoundError):  # its download has just finished
                total += path.stat().st_size
        return total

    def remove(self) -> None:
        if self.finished:
            self.finished.execute()
        if self.whole_folder and partial_files(self.whole_folder):
            shutil.rmtree(self.whole_folder)


@dataclass
class ModelOnDisk:
    name: str  # as `serve` takes it
    location: str  # the repository's name, or the folder's path
    gguf_files: list[str] = field(default_factory=list)  # set if this is one of the GGUF variants there
    download: CachedFiles | None = None  # None for a folder of the user's own, which is never touched
    stores: list[StoreFile] = field(default_factory=list)
    kept_by: str = ""  # the other program that has downloaded it. Its files are never touched either

    @property
    def origin(self) -> str:
        """The `origin` of its `Checkpoint`."""
        return ":".join((self.location, *self.gguf_files[:1]))

    @property
    def downloaded_bytes(self) -> int:
        return self.download.size if self.download else 0

    @property
    def packed_bytes(self) -> int:
        return sum(store.size for store in self.stores)

    def remove(self) -> None:
        for store in self.stores:
            store.path.unlink(missing_ok=True)
        if self.download:
            self.download.remove()


class Disk:
    def __init__(self, download_dir: str | None, weight_cache_dir: str | None) -> None:
        root = Path(download_dir or constants.HF_HUB_CACHE).expanduser()
        self._folders = {
            folder.name.removeprefix("models--").replace("--", "/"): folder for folder in root.glob("models--*")
        }
        # Each repository gets a view of its own, since the client deletes by commit, and two may share one.
        self._caches: dict[str, HFCacheInfo] = {}
        with suppress(CacheNotFound, ValueError):
            cache = scan_cache_dir(root)
            for repo in cache.repos:
                if repo.repo_type == "model":
                    self._caches[repo.repo_id] = replace(cache, repos=frozenset([repo]))

        store_folder = StoreFolder(weight_cache_dir)
        store_folder.remove_abandoned()
        self._stores: defaultdict[str, list[StoreFile]] = defaultdict(list)
        for store in store_folder.stores():
            self._stores[store.origin].append(store)

    def models(self) -> list[ModelOnDisk]:
        """Each GGUF variant counts as a model, and so does a download that was interrupted."""
        found = {model.origin: model for repository in self._folders for model in self._models_in(repository)}
        models = [*found.values(), *_models_of_other_apps()]  # several of Ollama's names may share one file
        for origin in self._stores.keys() - {model.origin for model in models}:
            location, file = (origin, None) if Path(origin).is_dir() else split_model_name(origin)
            models.append(ModelOnDisk(origin, location, [file] if file else []))
        for model in models:
            model.stores = self._stores.get(model.origin, [])
        return sorted(models, key=lambda model: model.name.lower())

    def named(self, name: str) -> ModelOnDisk:
        """A repository's name without a variant stands for all its variants."""
        location, variant = self._locate(name)
        other_apps = find_ollama_model(name) or find_lm_studio_model(name)
        if other_apps and location not in self._folders:
            name = other_apps.name
            for model in self.models():
                if model.kept_by and model.name == name and model.stores:
                    return model
            raise LoadError(f"Another program has downloaded {name}, and moonlet keeps nothing of it.")
        models = [model for model in self.models() if model.location == location]
        if not models and (variant or location not in self._caches):
            raise LoadError(f"Nothing of {name} is kept on this disk; `moonlet list` shows what is.")
        if variant:
            file = choose_variant([file for model in models for file in model.gguf_files], variant, location)
            return next(model for model in models if file in model.gguf_files)
        stores = [store for model in models for store in model.stores]
        return ModelOnDisk(name, location, [], self._whole_download(location), stores)

    def _locate(self, name: str) -> tuple[str, str | None]:
        path = Path(name).expanduser()
        location: str
        variant: str | None
        if path.is_dir():
            location, variant = name, None
        elif path.is_file():
            location, variant = str(path.parent), path.name
        else:
            location, variant = split_model_name(name)
        folder = Path(location).expanduser()
        if location not in self._folders and folder.is_dir():
            location = str(folder.resolve())
        return location, variant

    def _models_in(self, repository: str) -> Iterator[ModelOnDisk]:
        cache = self._caches.get(repository)
        names = _file_names(*cache.repos) if cache else {}
        gguf_variants = variants(set(names.values()))
        has_safetensors = any(name.endswith(".safetensors") for name in names.values())
        has_rest = has_safetensors or bool(partial_files(self._folders[repository]))
        for tag, gguf_files in gguf_variants.items():
            assert cache
            if has_rest or len(gguf_variants) > 1:
                own = [file for file, name in names.items() if name in gguf_files]
                download: CachedFiles | None = CachedFiles(_deletion_of(own, names, cache))
            else:  # the last variant takes the mmproj files with it
                download = self._whole_download(repository)
            yield ModelOnDisk(f"{repository}:{tag}", repository, gguf_files, download)
        if has_rest:
            yield ModelOnDisk(repository, repository, [], self._whole_download(repository))

    def _whole_download(self, repository: str) -> CachedFiles | None:
        if repository not in self._folders:
            return None
        finished = None
        if cache := self._caches.get(repository):
            commits = [revision.commit_hash for repo in cache.repos for revision in repo.revisions]
            finished = cache.delete_revisions(*commits)
        return CachedFiles(finished, self._folders[repository])


def _models_of_other_apps() -> Iterator[ModelOnDisk]:
    for ollama in ollama_models():
        with suppress(LoadError):  # its weights are not on this disk
            yield ModelOnDisk(ollama.name, str(ollama.blobs.resolve()), [ollama.weights.name], kept_by="Ollama")
    for lm_studio in lm_studio_models():
        yield ModelOnDisk(lm_studio.name, str(lm_studio.folder.resolve()), lm_studio.files, kept_by="LM Studio")


def _file_names(repo: CachedRepoInfo) -> dict[CachedFileInfo, str]:
    return {
        file: file.file_path.relative_to(revision.snapshot_path).as_posix()
        for revision in repo.revisions
        for file in revision.files
    }


def _deletion_of(
    files: list[CachedFileInfo], all_files: Collection[CachedFileInfo], cache: HFCacheInfo
) -> DeleteCacheStrategy:
    """Only the client's latest versions can delete single files, so the strategy is made here."""
    kept_blobs = {file.blob_path for file in all_files if file not in files}
    blob_sizes = {file.blob_path: file.size_on_disk for file in files if file.blob_path not in kept_blobs}
    paths = frozenset([*blob_sizes, *(file.file_path for file in files)])
    return replace(cache.delete_revisions(), blobs=paths, expected_freed_size=sum(blob_sizes.values()))
