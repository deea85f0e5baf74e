"""Which rank a process is, and where it meets the others."""

from collections.abc import Mapping
from dataclasses import dataclass

from moonlet.errors import LoadError
from moonlet.settings import Settings

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class ProcessRank:
    """Ranks are numbered machine by machine, and within that in the pipeline's order."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    address: str = LOOPBACK
    port: int = 0  # 0 lets rank 0 take a free one
    torchrun: bool = False  # it has started every rank
    hosted: bool = False  # it also holds the store in which they meet

    @classmethod
    def of(cls, settings: Settings, environment: Mapping[str, str]) -> "ProcessRank":
        """Of a process that a user or torchrun has started."""
        size = settings.ranks
        if size > 1 and "TORCHELASTIC_RUN_ID" in environment:
            names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT"
            rank, started, local_rank, local_size, port = (int(environment[name]) for name in names)
            if started != size:
                raise LoadError(f"torchrun started {started} processes, and the parallel sizes make {size} ranks.")
            hosted = environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            return cls(rank, size, local_rank, local_size, environment["MASTER_ADDR"], port, True, hosted)
        if settings.nnodes == 1:
            return cls(0, size, 0, size)
        local_size = size // settings.nnodes
        return cls(settings.node_rank * local_size, size, 0, local_size, settings.master_addr, settings.master_port)

    @property
    def one_machine(self) -> bool:
        return self.local_size == self.size
