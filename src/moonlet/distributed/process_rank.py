"""Which rank a process is, and where it meets the others."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class ProcessRank:
    """Ranks are numbered engine by engine, machine by machine, and within that in the pipeline's order.

    `rank` and `size` are within a mesh, which is one replica or all engines that share experts. The local ones are
    among those ranks of one engine that are on this machine.
    """

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    address: str = LOOPBACK
    port: int = 0  # 0 lets rank 0 take a free one
    torchrun: bool = False  # it has started every rank
    hosted: bool = False  # it, or the engines' front, holds the store in which they meet
    dp_rank: int = 0
    local_dp_rank: int = 0
    local_dp_size: int = 1
    free_memory: int | None = None  # of the machine, before any of its engines was started

    @classmethod
    def of(cls, settings: EngineConfig, environment: Mapping[str, str]) -> "ProcessRank":
        """Of a process that a user or torchrun has started."""
        size = settings.parallel.ranks
        if settings.parallel.data_parallel_size > 1:  # it starts the engines, and is no rank itself
            if "TORCHELASTIC_RUN_ID" in environment:
                raise LoadError("--data-parallel-size starts its own ranks, and does not work under torchrun.")
            return cls()
        if size > 1 and "TORCHELASTIC_RUN_ID" in environment:
            names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT"
            rank, started, local_rank, local_size, port = (int(environment[name]) for name in names)
            if started != size:
                raise LoadError(f"torchrun started {started} processes, and the parallel sizes make {size} ranks.")
            hosted = environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            return cls(rank, size, local_rank, local_size, environment["MASTER_ADDR"], port, True, hosted)
        if settings.parallel.nnodes == 1:
            return cls(0, size, 0, size)
        local_size = size // settings.parallel.nnodes
        return cls(
            settings.parallel.node_rank * local_size,
            size,
            0,
            local_size,
            settings.parallel.master_addr,
            settings.parallel.master_port,
        )

    @classmethod
    def of_engine(
        cls, settings: EngineConfig, dp_rank: int, address: str, port: int, memory: int | None
    ) -> "ProcessRank":
        """The first rank of one of this machine's engines. The address and the port are those of the front's store."""
        size, here = settings.parallel.ranks, settings.parallel.local_engines
        first = cls(size=size, local_size=size, dp_rank=dp_rank, free_memory=memory)
        first = replace(first, local_dp_rank=here.index(dp_rank), local_dp_size=len(here))
        if not settings.parallel.shares_experts:
            return first
        return replace(
            first, rank=dp_rank * size, size=settings.parallel.all_ranks, address=address, port=port, hosted=True
        )

    @property
    def number(self) -> int:
        """Among the ranks of all engines."""
        return self.dp_rank * self.local_size + self.local_rank if self.dp_rank else self.rank

    @property
    def slot(self) -> int:
        """Among all ranks on this machine. It decides the GPU, or the cores."""
        return self.local_dp_rank * self.local_size + self.local_rank

    @property
    def slots(self) -> int:
        return self.local_dp_size * self.local_size

    @property
    def one_machine(self) -> bool:
        return self.slots >= self.size
