"""The adapters that requests may name."""

import itertools
import logging
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from moonlet.common.errors import LoadError, RequestError
from moonlet.engine.calls import CoreCalls
from moonlet.engine.operations import AddAdapter, RemoveAdapter
from moonlet.engine.request import Adapter, Request
from moonlet.loading.adapters import AdapterChecker
from moonlet.loading.model_spec import ModelSpec
from moonlet.weights.files import Files
from moonlet.weights.lora.opening import open_adapter
from moonlet.weights.update import WeightUpdate

log = logging.getLogger(__name__)


@dataclass(eq=False)
class NamedAdapter:
    """A request that has found this goes on with it, even if the name is then unloaded or given to another."""

    name: str
    path: str
    files: Files | None  # It is None in a process that has borrowed the adapter from another.
    digest: str
    loaded: Adapter | None  # It is None while --max-cpu-loras keeps the adapter out of memory.
    version: int | None = None  # the `lora_int_id` that it was loaded for


class AdapterOrigin(NamedTuple):
    path: str
    digest: str


class AdapterRegistry:
    """The cores hold an adapter's weights for as long as anything in the front refers to its `Adapter`.

    Loading reads files and waits for the cores, so keep it off an event loop.
    """

    def __init__(self, spec: ModelSpec) -> None:
        """Reads and checks the adapters that the settings name, so that a fault shows before the long wait."""
        self._config = spec.settings.lora
        self._download_dir = spec.settings.model.download_dir
        self._checker = AdapterChecker(spec)
        self._ids = itertools.count(1)
        self._lock = threading.RLock()  # One adapter is read at a time, which bounds the memory that reading takes.
        self._named: dict[str, NamedAdapter] = {}
        self._last_used: dict[NamedAdapter, None] = {}  # Those in memory, with the one last used at the end.
        self._order_lock = threading.Lock()

        self.default: NamedAdapter | None = None  # the one that was named in place of a model
        if spec.checkpoint.adapter:
            self.default = self._checked(spec.settings.model.model, spec.settings.model.model, spec.checkpoint.adapter)
        for name, path in self._config.modules.items():
            files = open_adapter(path, None, self._download_dir, spec.settings.model.local_files_only)
            self._named[name] = self._checked(name, path, files)
        self._digests_at_launch = self._digests()

    def connect(self, calls: CoreCalls) -> None:
        """Gives the adapters to the cores, once those have loaded the model."""
        self._calls = calls
        if self._config.enabled:
            self._checker.remember_base()
        for named in filter(None, (self.default, *self._named.values())):
            self.in_memory(named)

    @property
    def names(self) -> list[str]:
        return list(self._named)

    @property
    def has_changed(self) -> bool:
        """Whether the adapters are no longer those that the settings name."""
        return self._digests() != self._digests_at_launch

    @property
    def origins(self) -> dict[str, AdapterOrigin]:
        return {name: AdapterOrigin(named.path, named.digest) for name, named in self._named.copy().items()}

    def restore(self, origins: Mapping[str, AdapterOrigin]) -> None:
        """Gives an engine that has just been started the adapters of one that has crashed.

        An adapter whose files have changed or are gone is left out, so that its name gives an error.
        """
        for name, origin in self.origins.items():
            if origins.get(name) != origin:
                self.unload(name)
        for name, origin in origins.items():
            try:
                named = self.find(name) or self.load(name, origin.path)
                if named.digest != origin.digest:
                    raise LoadError("Its files have changed.")
            except LoadError as error:
                self.unload(name)
                log.warning(f"The adapter {name} is no longer served, since it cannot be loaded again. {error}")

    def find(self, name: str | None) -> NamedAdapter | None:
        return self._named.get(name or "")

    def load(self, name: str, path: str, replace: bool = False, version: int | None = None) -> NamedAdapter:
        """If it fails, nothing has changed. An adapter that is replaced finishes the requests that it has."""
        if not self._config.enabled:
            raise LoadError("Adapters need --enable-lora, which is enable_lora=True in Python.")
        with self._lock:
            if name in self._named and not replace:
                raise LoadError(f"An adapter named {name[:200]!r} is loaded already; load_inplace replaces it.")
            files = open_adapter(path, None, self._download_dir)
            loaded = self._send(files)
            named = NamedAdapter(name, path, files, loaded.digest, loaded, version)
            self._forget(self._named.get(name))
            self._named[name] = named
            self._note_use(named)
            return named

    def load_once(self, name: str, path: str, version: int) -> NamedAdapter:
        """Returns the adapter of this name, after loading it if it is not there or has another path or version."""
        with self._lock:
            named = self.find(name)
            if named and (named.path, named.version) == (path, version):
                return named
            return self.load(name, path, replace=True, version=version)

    def unload(self, name: str) -> None:
        """The adapter finishes the requests that it has."""
        self._forget(self._named.pop(name, None))

    def note_update(self, update: WeightUpdate) -> None:
        """Adapters that were made for these weights are accepted from now on."""
        self._checker.update = update

    def apply(self, request: Request, named: NamedAdapter | None) -> Request:
        """Returns the request with this adapter. With None, it has the default one if there is one."""
        named = named or self.default
        if named is None:
            return request
        try:
            adapter = self.in_memory(named)
        except LoadError as error:
            raise RequestError(str(error), "model") from None
        if request.voice and adapter.changes_embedding:
            raise RequestError("an adapter that changes the embedding cannot speak", "modalities")
        return replace(request, adapter=adapter)

    def in_memory(self, named: NamedAdapter) -> Adapter:
        """Gives the adapter to the cores, unless they have it."""
        adapter = named.loaded
        if adapter is None:
            assert named.files
            with self._lock:
                adapter = named.loaded or self._send(named.files)
                if adapter.digest != named.digest:
                    raise LoadError(f"The files of the adapter {named.name!r} have changed; load it again.")
                named.loaded = adapter
        if named is self.default or named is self.find(named.name):
            self._note_use(named)
        return adapter

    def _digests(self) -> dict[str, str]:
        return {name: named.digest for name, named in self._named.copy().items()}

    def _checked(self, name: str, path: str, files: Files) -> NamedAdapter:
        return NamedAdapter(name, path, files, self._checker.read(files).digest, loaded=None)

    def _send(self, files: Files) -> Adapter:
        checked = self._checker.read(files)
        adapter = Adapter(next(self._ids), checked.digest, "embedding" in checked.kinds, "head" in checked.kinds)
        weakref.finalize(adapter, self._calls.notify, RemoveAdapter(adapter.id)).atexit = False
        self._calls.call(AddAdapter(adapter.id, checked.factors))
        return adapter

    def _note_use(self, named: NamedAdapter) -> None:
        limit = self._config.max_cpu_loras
        if limit is None:
            return
        with self._order_lock:
            self._last_used.pop(named, None)
            self._last_used[named] = None
            for evicted in list(self._last_used)[:-limit]:
                del self._last_used[evicted]
                evicted.loaded = None

    def _forget(self, named: NamedAdapter | None) -> None:
        if named:
            with self._order_lock:
                self._last_used.pop(named, None)
