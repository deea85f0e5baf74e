"""Which rank a process is, and where it meets the others."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True, kw_only=True)
class ProcessRank:
    """Ranks are numbered engine by engine, machine by machine, and within a machine in the pipeline's order.

    `rank` and `size` count within a mesh, which is one replica, or all engines that share experts. `local_rank` and
    `local_size` count those ranks of one engine that are on this machine.
    """

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    address: str = LOOPBACK  # of the store in which the ranks meet
    port: int = 0  # 0 lets rank 0 take a free one
    torchrun: bool = False  # whether torchrun has started every rank
    hosted: bool = False  # whether torchrun or the data-parallel router holds the store, and not rank 0
    dp_rank: int = 0
    local_dp_rank: int = 0
    local_dp_size: int = 1
    free_memory: int | None = None  # of the machine, before any of its engines was started

    @classmethod
    def of(cls, settings: EngineConfig, environment: Mapping[str, str]) -> "ProcessRank":
        """Describes a process that a user or torchrun has started."""
        parallel = settings.parallel
        under_torchrun = "TORCHELASTIC_RUN_ID" in environment
        if parallel.data_parallel_size > 1:  # this process starts the engines, and is no rank itself
            if under_torchrun:
                raise LoadError("--data-parallel-size starts its own ranks, and does not work under torchrun.")
            return cls()
        if parallel.ranks > 1 and under_torchrun:
            return cls._from_torchrun(parallel.ranks, environment)
        if parallel.nnodes == 1:
            return cls(size=parallel.ranks, local_size=parallel.ranks)
        return cls(
            rank=parallel.node_rank * parallel.local_ranks,
            size=parallel.ranks,
            local_size=parallel.local_ranks,
            address=parallel.master_addr,
            port=parallel.master_port,
        )

    @classmethod
    def of_engine(
        cls, settings: EngineConfig, dp_rank: int, address: str, port: int, memory: int | None
    ) -> "ProcessRank":
        """Describes the first rank of one of this machine's engines. The address and port are the router's store's."""
        parallel = settings.parallel
        first = cls(
            size=parallel.ranks,
            local_size=parallel.ranks,
            dp_rank=dp_rank,
            local_dp_rank=parallel.local_engines.index(dp_rank),
            local_dp_size=len(parallel.local_engines),
            free_memory=memory,
        )
        if not parallel.shares_experts:
            return first
        rank = dp_rank * parallel.ranks
        return replace(first, rank=rank, size=parallel.all_ranks, address=address, port=port, hosted=True)

    @classmethod
    def _from_torchrun(cls, size: int, environment: Mapping[str, str]) -> "ProcessRank":
        started = int(environment["WORLD_SIZE"])
        if started != size:
            raise LoadError(f"torchrun started {started} processes, and the parallel sizes make {size} ranks.")
        return cls(
            rank=int(environment["RANK"]),
            size=size,
            local_rank=int(environment["LOCAL_RANK"]),
            local_size=int(environment["LOCAL_WORLD_SIZE"]),
            address=environment["MASTER_ADDR"],
            port=int(environment["MASTER_PORT"]),
            torchrun=True,
            hosted=environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        )

    @property
    def number(self) -> int:
        """This rank's index among the ranks of all engines."""
        return self.dp_rank * self.local_size + self.local_rank if self.dp_rank else self.rank

    @property
    def slot(self) -> int:
        """This rank's index among all ranks on this machine. It decides the GPU, or the cores."""
        return self.local_dp_rank * self.local_size + self.local_rank

    @property
    def slots(self) -> int:
        return self.local_dp_size * self.local_size

    @property
    def one_machine(self) -> bool:
        return self.slots >= self.size
