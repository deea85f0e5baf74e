"""What a trainer does to an engine between its steps: pausing it, putting it to sleep, and giving it new weights."""

import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, get_args

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from moonlet.common.errors import EngineError, LoadError, MoonletError, RequestError
from moonlet.engine.adapters import AdapterRegistry
from moonlet.engine.operations import (
    ClearCache,
    FinishWeights,
    OffloadWeights,
    Pause,
    PauseMode,
    PrepareWeights,
    RestoreCache,
    RestoreWeights,
    Resume,
)
from moonlet.engine.outputs import FIRST_WEIGHT_VERSION, OutputProcessor
from moonlet.loading.model_spec import ModelSpec
from moonlet.loading.reloading import check_update
from moonlet.weights.lora.opening import existing_folder
from moonlet.weights.store_files import StoreFolder
from moonlet.weights.update import WeightUpdate

SLEEP_TAGS = ("weights", "kv_cache", "scheduling")  # vLLM's names for what `wake_up` brings back

NamedTensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]


def check_sleep_level(level: int) -> None:
    if level not in (0, 1, 2):
        raise RequestError("must be 0, 1 or 2", "level")


class _SavedTensors(NamedTuple):
    folder: TemporaryDirectory[str]  # It is deleted when this is dropped.
    names: frozenset[str]


class ControlState(NamedTuple):
    """What a trainer has made of an engine. The defaults describe one that has just been started."""

    paused: bool = False
    asleep: frozenset[str] = frozenset()  # of the `SLEEP_TAGS`
    weight_version: str = FIRST_WEIGHT_VERSION
    num_updates: int = 0
    update: WeightUpdate = WeightUpdate(None, ())
    lost_weights: str | None = None

    @property
    def is_paused(self) -> bool:
        return self.paused or bool(self.asleep)


class EngineControl:
    """One change is made at a time, and each returns once every core has made it. Keep them off an event loop."""

    # It says why no request may run, from a `restore` that could not bring the weights back until the next update.
    lost_weights: str | None = None

    def __init__(self, spec: ModelSpec, outputs: OutputProcessor, adapters: AdapterRegistry, speaks: bool) -> None:
        self._spec = spec
        self._outputs = outputs
        self._adapters = adapters
        self._call = outputs.calls.call
        self._speaks = speaks
        self._lock = threading.Lock()
        self._paused = False
        self._asleep: set[str] = set()  # of the `SLEEP_TAGS`
        self._num_updates = 0
        # These hold the weights that are served, for an update that replaces only some of them.
        self._update = WeightUpdate(None, ())
        self._saved: list[_SavedTensors] = []
        has_files = not (spec.has_dummy_weights or spec.checkpoint.needs_download)  # Its engines may all be elsewhere.
        self._first_fingerprint = spec.checkpoint.fingerprint() if has_files else ""

    @property
    def state(self) -> ControlState:
        version = self._outputs.weight_version
        asleep = frozenset(self._asleep)
        return ControlState(self._paused, asleep, version, self._num_updates, self._update, self.lost_weights)

    @property
    def is_paused(self) -> bool:
        return self.state.is_paused

    @property
    def is_sleeping(self) -> bool:
        return bool(self.state.asleep)

    @property
    def weight_version(self) -> str:
        return self.state.weight_version

    @property
    def has_changed(self) -> bool:
        """Whether the engine differs from one that has just been started."""
        return self.state != ControlState()

    def restore(self, state: ControlState) -> None:
        """Brings an engine that has just been started to the state of one that has crashed."""
        with self._lock:
            self._update = state.update
            self.lost_weights = state.lost_weights
            if state.num_updates and not self.lost_weights:
                try:
                    self._check_kept_files()
                    self._apply(state.update, state.weight_version)
                except MoonletError as error:
                    self.lost_weights = (
                        f"The model has crashed, and its weights of version {state.weight_version} could not be loaded "
                        f"again. It answers once /update_weights has given it weights. {error}"
                    )
            self._num_updates = state.num_updates
            self.rename_version(state.weight_version)
        if state.paused:
            self.pause()
        if state.asleep:
            self.sleep(level=2 if state.asleep - {"scheduling"} else 0)

    def rename_version(self, version: str) -> None:
        self._outputs.weight_version = version

    def pause(self, mode: str = "abort", clear_cache: bool = True) -> None:
        """New requests wait until `resume`. `mode` says whether running ones are ended, finished first, or frozen."""
        with self._lock:
            self._pause(mode)
            self._paused = True
            if clear_cache:
                self._call(ClearCache(release=False))

    def resume(self) -> None:
        with self._lock:
            if self._asleep - {"scheduling"}:
                raise RequestError("The engine is asleep, and must be woken up before it can resume.")
            self._resume()

    def sleep(self, level: int = 1, mode: str = "abort") -> None:
        """Level 0 only pauses. The others give back the memory of the cache and of the weights, and lose neither."""
        check_sleep_level(level)
        if level:
            self._refuse_speech()
        with self._lock, self._paused_for_now(mode):
            if level:
                self._offload_weights(keep_in_ram=level == 1)
            self._asleep |= set(SLEEP_TAGS) if level else {"scheduling"}

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        """Requests run again once both the weights and the cache are back."""
        for tag in tags or ():
            if tag not in SLEEP_TAGS:
                raise RequestError(f"must be among {', '.join(SLEEP_TAGS)}, and not {str(tag)[:40]!r}", "tags")
        with self._lock:
            if not self._asleep:
                return
            waking = self._asleep.intersection(tags or SLEEP_TAGS)
            if "weights" in waking:
                self._call(RestoreWeights())
            still_asleep = self._asleep - waking - {"scheduling"}
            if still_asleep:
                self._asleep -= waking
                return
            self._call(RestoreCache())  # A GPU captures its steps now, so this must come after the weights.
            self._resume()

    def update_from_folder(self, folder: str, version: str | None = None) -> None:
        """Replaces all the weights with those in a folder's safetensors files."""
        path = existing_folder(folder)
        if path is None:
            raise LoadError(f"There is no folder {folder[:200]}.")
        with self._lock:
            self._apply(WeightUpdate(str(path.resolve()), ()), version)
            self._saved = []

    def update_from_tensors(self, named_tensors: NamedTensors, version: str | None = None) -> None:
        """Replaces the weights of these names, and leaves the others as they are."""
        with self._lock:
            self._check_kept_files()
            newest = self._save(dict(named_tensors))
            saved = [*(each for each in self._saved if not each.names <= newest.names), newest]
            self._apply(WeightUpdate(self._update.folder, [each.folder.name for each in saved]), version)
            self._saved = saved

    def _apply(self, update: WeightUpdate, version: str | None) -> None:
        """No core commits to the new weights before every rank of every core has loaded them."""
        self._refuse_pooling()
        self._refuse_speech()
        try:
            update = check_update(self._spec, update)
        except OSError as error:
            raise LoadError(f"The new weights cannot be read ({error.strerror}: {error.filename}).") from None
        with self._paused_for_now("keep"):
            self._call(ClearCache(release=True))
            try:
                self._call(PrepareWeights(update))
            except BaseException:
                self._call(FinishWeights(commit=False))
                raise
            self._call(FinishWeights(commit=True))
            self._update = update
            self.lost_weights = None
            self._adapters.note_update(update)
            self._num_updates += 1
            self.rename_version(str(self._num_updates) if version is None else version)
            self._asleep.discard("weights")

    @contextmanager
    def _paused_for_now(self, mode: str) -> Iterator[None]:
        """Afterwards the cores have their cache and run again, unless the engine is meant to be asleep or paused."""
        self._pause(mode)
        try:
            yield
        finally:
            if not self._asleep & {"weights", "kv_cache"}:
                self._restore_cache_or_sleep()
            if not self.is_paused:
                self._call(Resume())

    def _restore_cache_or_sleep(self) -> None:
        """No request can run without a cache, so the engine must not pass for awake."""
        try:
            self._call(RestoreCache())
        except MoonletError as error:
            if self._outputs.stopped:  # The engine that takes this one's place is not to sleep.
                raise
            self._asleep |= {"kv_cache", "scheduling"}
            raise EngineError(
                f"The cache could not be allocated again, so the engine sleeps until it is woken up. {error}"
            ) from None

    def _pause(self, mode: str) -> None:
        self._refuse_pooling()
        known: tuple[PauseMode, ...] = get_args(PauseMode)
        asked = next((each for each in known if each == mode), None)
        if asked is None:
            raise RequestError(f"must be one of {', '.join(known)}", "mode")
        # Requests that are frozen already could never finish.
        self._call(Pause("keep" if asked == "wait" and self.is_paused else asked))

    def _resume(self) -> None:
        self._refuse_pooling()
        self._call(RestoreCache())
        self._call(Resume())
        self._paused = False
        self._asleep = set()

    def _offload_weights(self, keep_in_ram: bool) -> None:
        self._call(ClearCache(release=True))
        if "weights" in self._asleep:
            return
        try:
            self._call(OffloadWeights(keep_in_ram))
        except BaseException:
            self._call(RestoreWeights())
            raise

    def _refuse_pooling(self) -> None:
        if self._spec.pooling:
            raise LoadError("Only a model that generates can be paused, put to sleep or given new weights.")

    def _refuse_speech(self) -> None:
        if self._speaks:
            raise LoadError("A model that speaks can neither sleep nor take new weights. Start it with --no-speech.")

    def _check_kept_files(self) -> None:
        """The tensors that an update leaves alone are read again, so their files must be as they were."""
        checkpoint = self._spec.checkpoint
        try:
            if self._update.fingerprint:
                unchanged = self._update.with_fingerprint(checkpoint) == self._update
            else:
                unchanged = self._spec.has_dummy_weights or checkpoint.fingerprint() == self._first_fingerprint
        except (OSError, LoadError):
            unchanged = False
        if not unchanged:
            raise LoadError("The files of the served weights have changed or are gone; update from a folder instead.")

    def _save(self, tensors: dict[str, Tensor]) -> _SavedTensors:
        """Every rank and replica reads the tensors from a file, which also lets the trainer go on changing its own."""
        if not tensors:
            raise LoadError("The update names no tensors.")
        copies = {}
        tables = [tensor for name, tensor in tensors.items() if "embed_tokens" in name and isinstance(tensor, Tensor)]
        for name, tensor in tensors.items():
            if not isinstance(name, str) or not isinstance(tensor, Tensor):
                raise LoadError(f"An update needs names with torch tensors, and {name!r} is not one.")
            # A state dict lists a tied head under both of its names.
            if not (name.endswith("lm_head.weight") and any(tensor.is_set_to(table) for table in tables)):
                copies[name] = tensor.detach().to("cpu", copy=True).contiguous()
        parent = StoreFolder(self._spec.settings.model.weight_cache_dir).path
        try:
            parent.mkdir(parents=True, exist_ok=True)
            folder = TemporaryDirectory(prefix="update-", dir=parent)
            save_file(copies, Path(folder.name, "model.safetensors"))
        except (OSError, SafetensorError) as error:
            raise LoadError(f"The new weights could not be written to {parent} ({error}).") from None
        return _SavedTensors(folder, frozenset(copies))
