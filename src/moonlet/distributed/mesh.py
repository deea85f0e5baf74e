"""The ranks of one model: starting them, connecting them, and ending them together."""

import contextlib
import json
import logging
import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import timedelta
from typing import Any

import torch

from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.distributed.group import Group
from moonlet.distributed.lockstep import Lockstep, Vote
from moonlet.distributed.messages import Mail, Message
from moonlet.distributed.process_rank import LOOPBACK, ProcessRank
from moonlet.distributed.watch import Watch
from moonlet.kernels.interface import CPU, Ops

log = logging.getLogger(__name__)

dist: Any = torch.distributed  # its classes are missing from the stubs, and from builds without them

_JOIN_SECONDS = 1800  # for the other machines to be started
_FOR_EVER = timedelta(days=365)  # an idle rank waits for its next message; faults are for the watch to find
_BITS = {None: None, "int8": 8, "int4": 4}


class Mesh:
    """Of one engine, or of all those that share experts. Groups and mail are within an engine, unless it says so."""

    peers: Group  # the ranks that split the same layers
    onward: Group  # the first of each such group, numbered by `pp_rank`
    back: Group  # the same, for the way from the last to the first: NCCL would order it behind the onward traffic
    mail: Mail
    across: Group | None = None  # this rank's like in every engine
    lockstep: Lockstep | None = None  # between the engines' first ranks

    def __init__(self, settings: EngineConfig, process: ProcessRank) -> None:
        """Opens or finds the store, and starts this machine's other ranks if that falls to this one."""
        if sys.platform != "linux":
            raise LoadError("Splitting a model over several ranks needs Linux.")
        if process.rank == 0 and not process.hosted:
            store, self._address = open_store("--master-addr", process.address, process.port)
            process = replace(process, port=store.port)
        else:
            store, self._address = _find_store(process)
        # torchrun's store outlives an attempt.
        self._store = dist.PrefixStore(f"moonlet{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}", store)
        self.process, first = process, process.rank - process.rank % settings.parallel.ranks
        self._engine = range(first, first + settings.parallel.ranks)
        starts = range(1, process.local_size) if process.local_rank == 0 and not process.torchrun else ()
        self._children = [_start(settings, replace(process, rank=process.rank + n, local_rank=n)) for n in starts]
        self.watch = Watch(self._store.clone(), process, self._children)

    def exchange(self, name: str, value: Any, seconds: float = float("inf")) -> list[Any]:
        """Every rank's value, as JSON carries it. This is also a barrier."""
        keys, deadline = [f"{name}/{rank}" for rank in range(self.process.size)], time.monotonic() + seconds
        self._store.set(keys[self.process.rank], json.dumps(value))
        while not self._store.check(keys):
            if self.watch.failure or time.monotonic() > deadline:
                missing = [str(rank) for rank, key in enumerate(keys) if not self._store.check([key])]
                raise LoadError(self.watch.failure or f"These ranks did not join: {', '.join(missing)}.")
            time.sleep(0.02)
        return [json.loads(self._store.get(key)) for key in keys]

    def agree(self, settings: EngineConfig, config: object) -> EngineConfig:
        """Rank 0's settings, but for those that describe a machine."""
        if self.process.rank == 0 and not (self.process.one_machine or settings.parallel.shares_experts):
            log.warning(f"Waiting at {self.process.address} port {self.process.port} for the other machines.")
        own = {
            "parallel sizes": [settings.parallel.tensor_parallel_size, settings.parallel.pipeline_parallel_size],
            "config.json": config,
        }
        everyone = self.exchange("settings", own | {"settings": _plain(settings)}, _JOIN_SECONDS)
        for rank, theirs in enumerate(everyone):
            if differing := [name for name in own if theirs[name] != everyone[0][name]]:
                raise LoadError(f"Rank {rank} and rank 0 differ in their {differing[0]}.")
        return settings.following(EngineConfig.from_flags(**everyone[0]["settings"]))

    def connect(self, settings: EngineConfig, ops: Ops) -> None:
        width, engine, device = settings.parallel.tensor_parallel_size, self._engine, ops.device
        first = self.process.rank // width * width
        bits = _BITS[settings.parallel.all_reduce_quantization]
        window = (
            2 * settings.parallel.pipeline_parallel_size + 2
        )  # two tensors for each step in flight, and one step more
        self.mail = Mail(Group(self._backend(f"mail{engine.start}", engine, CPU), window=4 * window))
        self.peers = Group(self._backend(f"peers{first}", range(first, first + width), device), bits)
        fused = width <= self.process.local_size and self.process.local_size % width == 0  # all on one machine
        self.peers.accelerate(ops, dist.PrefixStore(f"fused{first}", self._store) if fused else None)
        self.onward, self.back = (
            Group(self._backend(name, engine[::width], device), window=window) for name in ("onward", "back")
        )
        if settings.parallel.shares_experts:
            alike = range(self.process.rank - first, self.process.size, width)
            self.across = Group(self._backend(f"across{alike.start}", alike, device))
            if self.process.rank == first:
                votes, bells = (Group(self._backend(name, alike, CPU)) for name in ("votes", "bells"))
                self.lockstep = Lockstep(votes, bells, [n for n, rank in enumerate(alike) if rank != first])

    def host_group(self, name: str) -> Group:
        """The engine's ranks, for tensors on the host. Each of them must ask for it."""
        return Group(self._backend(f"{name}{self._engine.start}", self._engine, CPU))

    def close(self) -> None:
        """The orderly end, from the thread that runs the model. An engine's first rank says when, and ends last."""
        others, leads = range(1, len(self._engine)), self.process.rank == self._engine.start
        if self.lockstep:  # or an engine that is still saving its cache would miss this one's heartbeat
            self.lockstep.round(Vote(leaving=True))
        if leads:
            self.watch.busy = lambda: True
            self.mail.post(Message("stop"), others)
            for rank in others:
                self.mail.take(rank)
        self.watch.stop()
        if not leads:
            self.mail.post(Message("stopped"), [0])
            with contextlib.suppress(RuntimeError):  # rank 0 may be gone before the receipt is
                self.mail.group.flush()
        for child in self._children:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(10)
            child.kill()
            child.communicate()

    def _backend(self, name: str, ranks: Sequence[int], device: torch.device) -> Any:
        """Made without torch's global process group, which belongs to the program that uses moonlet."""
        if len(ranks) == 1 or self.process.rank not in ranks:
            return None
        place = dist.PrefixStore(name, self._store), ranks.index(self.process.rank), len(ranks)
        if device.type == "cuda":
            if self.process.one_machine:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            return dist.ProcessGroupNCCL(*place, dist.ProcessGroupNCCL.Options())
        if "GLOO_SOCKET_IFNAME" in os.environ and not self.process.one_machine:
            return dist.ProcessGroupGloo(*place, _FOR_EVER)
        # Left to itself Gloo listens where the host's name points, which is too open or too closed.
        options: Any = dist.ProcessGroupGloo._Options()
        options._devices = [
            dist.ProcessGroupGloo.create_device(LOOPBACK if self.process.one_machine else self._address)
        ]
        options._timeout = _FOR_EVER
        return dist.ProcessGroupGloo(*place, options)


def listen(flag: str, address: str, port: int) -> socket.socket:
    try:
        return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise LoadError(f"Cannot listen on {flag} {address} port {port} ({error}).") from None


def reach(name: str, address: str, port: int) -> socket.socket:
    """Waits for the other side to be started."""
    deadline, told = time.monotonic() + _JOIN_SECONDS, False
    while True:
        try:
            return socket.create_connection((address, port), 5)
        except OSError as error:
            if time.monotonic() > deadline or isinstance(error, socket.gaierror):
                raise LoadError(f"Cannot reach {name} at {address} port {port} ({error}).") from None
            if not told:
                log.warning(f"Waiting for {name} at {address} port {port}.")
            told = True
            time.sleep(0.5)


def open_store(flag: str, address: str, port: int) -> tuple[Any, str]:
    """On a socket of our own, because the store's would listen on every interface."""
    listener = listen(flag, address, port)
    address, port = listener.getsockname()[:2]
    return dist.TCPStore(address, port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()), address


def _find_store(process: ProcessRank) -> tuple[Any, str]:
    """Also the address by which this machine reaches it, at which the others can reach this machine."""
    with reach("rank 0", process.address, process.port) as probe:
        return dist.TCPStore(process.address, process.port), probe.getsockname()[0]


def _start(settings: EngineConfig, process: ProcessRank) -> "subprocess.Popen[bytes]":
    """Its standard input brings its orders, and then stays open for as long as this process lives."""
    child = subprocess.Popen([sys.executable, "-P", "-m", "moonlet.loading.rank_process"], stdin=subprocess.PIPE)
    assert child.stdin
    child.stdin.write(json.dumps({"settings": _plain(settings), "process": asdict(process)}).encode() + b"\n")
    child.stdin.flush()
    return child


def _plain(settings: EngineConfig) -> dict[str, Any]:
    return json.loads(json.dumps(settings.flags(), default=str))
