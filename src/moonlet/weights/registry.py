"""The memory of the weights that a loader has handed out, so that it can be given back while an engine sleeps.

Layers keep their tensors meanwhile. On a CPU those also keep their addresses, and only the pages behind them go.
"""

import ctypes
import mmap
import tempfile
from collections.abc import Iterator
from dataclasses import is_dataclass
from pathlib import Path
from typing import IO

import torch
from torch import Tensor, UntypedStorage

from moonlet.common.errors import EngineError
from moonlet.kernels.cpu.panels import Panels

_COPIED_AT_ONCE = 2**26  # bytes, between a device and a file


class WeightRegistry:
    def __init__(self) -> None:
        self._mapped: list[Tensor] = []  # They are read again from their files when they are next touched.
        self._in_ram: list[Tensor] = []
        self._on_device: dict[UntypedStorage, int] = {}  # with their sizes
        self._file: IO[bytes] | None = None
        self._host_copies: list[Tensor] = []
        self._offloaded = False

    def add(self, weight: object, file_backed: bool = False) -> None:
        for tensor in _tensors_of(weight):
            storage = tensor.untyped_storage()
            if tensor.is_cpu:
                (self._mapped if file_backed else self._in_ram).append(tensor)
            elif storage.resizable():  # Otherwise it is not torch's to free.
                self._on_device[storage] = storage.nbytes()

    def save(self, folder: Path, keep_in_ram: bool) -> None:
        """Copies the weights to a file without a name. With `keep_in_ram`, a device's go to the host's memory."""
        if self._offloaded:
            return
        self._host_copies = [_host_copy(_as_tensor(storage)) for storage in self._on_device] if keep_in_ram else []
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115, since `restore` closes it
            for tensor in self._in_ram:
                self._file.write(_memory_of(tensor))
            for piece in () if keep_in_ram else self._device_pieces():
                self._file.write(_host_copy(piece).numpy().data)
            self._file.flush()
        except OSError as error:
            raise EngineError(f"The weights could not be written to {folder} ({error.strerror}).") from None

    def release(self) -> None:
        """Gives back the memory of the weights, which must have been saved."""
        self._offloaded = True
        for storage in self._on_device:
            storage.resize_(0)
        for tensor in *self._in_ram, *self._mapped:
            _drop_pages(tensor)

    def restore(self) -> None:
        """Undoes `save`, and `release` if that has followed."""
        if self._offloaded:
            self._read_back()
        self._offloaded = False
        self._host_copies = []
        self._file = None

    def _read_back(self) -> None:
        assert self._file
        for storage, size in self._on_device.items():
            storage.resize_(size)
        self._file.seek(0)
        for tensor in self._in_ram:
            self._file.readinto(_memory_of(tensor))  # type: ignore[attr-defined]
        for storage, copy in zip(self._on_device, self._host_copies, strict=False):
            _as_tensor(storage).copy_(copy)
        for piece in () if self._host_copies else self._device_pieces():
            piece.copy_(torch.frombuffer(bytearray(self._file.read(len(piece))), dtype=torch.uint8))

    def _device_pieces(self) -> Iterator[Tensor]:
        for storage, size in self._on_device.items():
            if size:
                yield from _as_tensor(storage).split(_COPIED_AT_ONCE)


def _tensors_of(weight: object) -> Iterator[Tensor]:
    """A backend's weight is a tree of dataclasses, tuples and dictionaries."""
    if isinstance(weight, Tensor):
        yield weight
    elif isinstance(weight, Panels):
        yield weight.data  # Its other tensors are views of this one.
    elif isinstance(weight, tuple | list):
        for each in weight:
            yield from _tensors_of(each)
    elif isinstance(weight, dict):
        yield from _tensors_of(list(weight.values()))
    elif is_dataclass(weight):
        yield from _tensors_of(vars(weight))


def _as_tensor(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _host_copy(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True)


def _span(tensor: Tensor) -> int:
    """Returns the bytes from a tensor's first element to the end of its last."""
    if not tensor.numel():
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def _memory_of(tensor: Tensor) -> memoryview:
    return memoryview((ctypes.c_uint8 * _span(tensor)).from_address(tensor.data_ptr())).cast("B")


def _drop_pages(tensor: Tensor) -> None:
    """The pages at either end may hold something else too, so they stay."""
    start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
    stop = (tensor.data_ptr() + _span(tensor)) // mmap.PAGESIZE * mmap.PAGESIZE
    if stop > start:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)
