"""The ranks of one model: starting them, connecting them, and ending them together."""

import contextlib
import json
import logging
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, NamedTuple, Protocol

import torch

from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.distributed.channel import RankChannel
from moonlet.distributed.group import Group
from moonlet.distributed.lockstep import Lockstep, Vote
from moonlet.distributed.process_rank import LOOPBACK, ProcessRank
from moonlet.distributed.rendezvous import JOIN_SECONDS, dist, find_store, open_store
from moonlet.distributed.watch import Watch
from moonlet.ipc.codec import decode, encode
from moonlet.ipc.process import ChildProcess
from moonlet.ipc.rpc import Connection
from moonlet.kernels.interface import CPU, Ops
from moonlet.kernels.platform import Platform

log = logging.getLogger(__name__)

_FOR_EVER = timedelta(days=365)  # an idle rank waits for its next message, and the watch finds failures
_BITS = {None: None, "int8": 8, "int4": 4}


class _ChildRank(Protocol):
    def run_rank(self, settings: EngineConfig, process: ProcessRank) -> None: ...


class _Stoppable(Protocol):
    def stop(self) -> None: ...


class _Introduction(NamedTuple):
    settings: EngineConfig
    checkpoint_config: str


class Mesh:
    """The ranks of one engine, or of all engines that share experts. A group is within one engine unless it says so."""

    peers: Group  # the tensor-parallel ranks, which split the same layers
    onward: Group  # the first rank of each pipeline stage
    back: Group  # the same ranks, for the way from the last to the first. NCCL would queue it behind the onward traffic
    connections: dict[int, Connection]  # rank 0 has one to each other rank, and each of those has one to rank 0
    across: Group | None = None  # the ranks that have this one's place in each engine
    lockstep: Lockstep | None = None  # between the engines' first ranks

    def __init__(self, settings: EngineConfig, process: ProcessRank) -> None:
        """Opens or finds the store. A machine's first rank also starts its others, unless torchrun has done so."""
        if sys.platform != "linux":
            raise LoadError("Splitting a model over several ranks needs Linux.")
        if process.rank == 0 and not process.hosted:
            store, self._address = open_store("--master-addr", process.address, process.port)
            process = replace(process, port=store.port)
        else:
            store, self._address = find_store(process.address, process.port)
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")  # torchrun's store outlives an attempt
        self._store = dist.PrefixStore(f"moonlet{attempt}", store)
        self.process = process
        first_rank = process.rank - process.rank % settings.parallel.ranks
        self._engine = range(first_rank, first_rank + settings.parallel.ranks)
        self._children = _start_local_ranks(settings, process)
        self.watch = Watch(self._store.clone(), process, self._children)

    def exchange(self, name: str, value: Any, seconds: float = float("inf")) -> list[Any]:
        """Returns every rank's value, each read as one of the type of `value`. This is also a barrier."""
        keys = [f"{name}/{rank}" for rank in range(self.process.size)]
        deadline = time.monotonic() + seconds
        self._store.set(keys[self.process.rank], bytes(encode(value)))
        while not self._store.check(keys):
            if self.watch.failure or time.monotonic() > deadline:
                missing = [str(rank) for rank, key in enumerate(keys) if not self._store.check([key])]
                raise LoadError(self.watch.failure or f"These ranks did not join: {', '.join(missing)}.")
            time.sleep(0.02)
        return [decode(self._store.get(key), type(value)) for key in keys]

    def wait_until_ready(self) -> None:
        """Returns once every rank knows that all are ready, so that none is still patient when serving begins."""
        self.exchange("ready", True)
        self.watch.mark_ready()
        self.exchange("watching", True)

    def agree(self, settings: EngineConfig, checkpoint_config: object) -> EngineConfig:
        """Returns rank 0's settings, except for those that describe a machine."""
        if self.process.rank == 0 and not (self.process.one_machine or settings.parallel.shares_experts):
            log.warning(f"Waiting at {self.process.address} port {self.process.port} for the other machines.")
        own = _Introduction(settings, json.dumps(checkpoint_config, sort_keys=True))
        leader, *followers = self.exchange("settings", own, JOIN_SECONDS)
        for rank, follower in enumerate(followers, 1):
            if _parallel_sizes(follower.settings) != _parallel_sizes(leader.settings):
                raise LoadError(f"Rank {rank} and rank 0 differ in their parallel sizes.")
            if follower.checkpoint_config != leader.checkpoint_config:
                raise LoadError(f"Rank {rank} and rank 0 differ in their config.json.")
        return settings.following(leader.settings)

    def connect(self, settings: EngineConfig, ops: Ops) -> None:
        ops.choose_alike(dist.PrefixStore("kernels", self._store))
        parallel = settings.parallel
        tp_size = parallel.tensor_parallel_size
        window = 2 * parallel.pipeline_parallel_size + 2  # two tensors for each step in flight, and one step more
        self._calls = Group(self._backend(f"calls{self._engine.start}", self._engine, CPU), window=4 * window)
        other_ends = range(1, len(self._engine)) if self.process.rank == self._engine.start else [0]
        self.connections = {rank: Connection(RankChannel(self._calls, rank)) for rank in other_ends}

        first_peer = self.process.rank // tp_size * tp_size
        peers = range(first_peer, first_peer + tp_size)
        bits = _BITS[parallel.all_reduce_quantization]
        self.peers = Group(self._backend(f"peers{first_peer}", peers, ops.device), bits)
        peers_share_machine = self.process.local_size % tp_size == 0
        self.peers.accelerate(ops, dist.PrefixStore(f"fused{first_peer}", self._store) if peers_share_machine else None)

        stages = self._engine[::tp_size]
        self.onward = Group(self._backend("onward", stages, ops.device), window=window)
        self.back = Group(self._backend("back", stages, ops.device), window=window)
        if parallel.shares_experts:
            self._connect_engines(tp_size, ops.device)

    def _connect_engines(self, tp_size: int, device: torch.device) -> None:
        tp_rank = self.process.rank % tp_size
        counterparts = range(tp_rank, self.process.size, tp_size)
        self.across = Group(self._backend(f"across{tp_rank}", counterparts, device))
        if tp_rank == 0:
            votes = Group(self._backend("votes", counterparts, CPU))
            wake_ups = Group(self._backend("wake-ups", counterparts, CPU))
            others = [engine for engine, rank in enumerate(counterparts) if rank != self.process.rank]
            self.lockstep = Lockstep(votes, wake_ups, others)

    def host_group(self, name: str) -> Group:
        """The engine's ranks, for tensors on the host. Each of them must ask for it."""
        return Group(self._backend(f"{name}{self._engine.start}", self._engine, CPU))

    def close(self) -> None:
        """Ends in order, on the thread that runs the model. An engine's first rank says when, and ends last."""
        if self.lockstep:  # otherwise an engine that is still saving its cache would miss this one's heartbeat
            self.lockstep.round(Vote(leaving=True))
        if self.process.rank == self._engine.start:
            self.watch.busy = lambda: True
            replies = [connection.call(_Stoppable.stop) for connection in self.connections.values()]
            for connection, reply in zip(self.connections.values(), replies, strict=True):
                connection.wait(reply)
            self.watch.stop()
        else:
            with contextlib.suppress(RuntimeError):  # rank 0 may be gone before it has confirmed the reply
                self._calls.flush()
        for child in self._children:
            child.close(grace_seconds=10)

    def _backend(self, name: str, ranks: Sequence[int], device: torch.device) -> Any:
        """Makes a group without torch's global process group, which belongs to the program that uses moonlet."""
        if len(ranks) == 1 or self.process.rank not in ranks:
            return None
        store = dist.PrefixStore(name, self._store)
        rank = ranks.index(self.process.rank)
        one_machine = self.process.one_machine
        if Platform(device).is_cuda:
            if one_machine:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            return dist.ProcessGroupNCCL(store, rank, len(ranks), dist.ProcessGroupNCCL.Options())
        if "GLOO_SOCKET_IFNAME" in os.environ and not one_machine:
            return dist.ProcessGroupGloo(store, rank, len(ranks), _FOR_EVER)
        # Left to itself Gloo listens where the host's name points, which is too open or too closed.
        options: Any = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(LOOPBACK if one_machine else self._address)]
        options._timeout = _FOR_EVER
        return dist.ProcessGroupGloo(store, rank, len(ranks), options)


def _parallel_sizes(settings: EngineConfig) -> tuple[int, int]:
    return settings.parallel.tensor_parallel_size, settings.parallel.pipeline_parallel_size


def _start_local_ranks(settings: EngineConfig, process: ProcessRank) -> list[ChildProcess]:
    if process.local_rank or process.torchrun:
        return []
    children = [ChildProcess("moonlet.loading.follower:RankServer") for _ in range(1, process.local_size)]
    for local_rank, child in enumerate(children, 1):
        child_process = replace(process, rank=process.rank + local_rank, local_rank=local_rank)
        child.connection.notify(_ChildRank.run_rank, settings, child_process)
    return children
