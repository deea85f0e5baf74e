"""How the model is split over ranks, and the ranks over machines.

An engine is one data-parallel rank. It has its own requests and KV cache, and one process for each of its tensor- and
pipeline-parallel ranks.
"""

from dataclasses import dataclass
from typing import Literal

from moonlet.common.errors import LoadError
from moonlet.config.options import Options, hash_values, option


@dataclass(frozen=True, kw_only=True)
class ParallelConfig(Options):
    tensor_parallel_size: int = option(1, minimum=1)
    pipeline_parallel_size: int = option(1, minimum=1)
    enable_expert_parallel: bool = False
    all_reduce_quantization: Literal["int8", "int4"] | None = None
    nnodes: int = option(1, minimum=1, per_machine=True)
    node_rank: int = option(0, per_machine=True)
    master_addr: str = option("127.0.0.1", per_machine=True)
    master_port: int = 29501
    data_parallel_size: int = option(1, minimum=1)
    data_parallel_size_local: int | None = option(None, per_machine=True)
    data_parallel_start_rank: int = option(0, per_machine=True)
    data_parallel_address: str | None = option(None, per_machine=True)
    data_parallel_rpc_port: int = 29550

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.all_ranks % self.nnodes:
            raise LoadError(
                f"The parallel sizes make {self.all_ranks} ranks, which --nnodes {self.nnodes} does not divide."
            )
        if not 0 <= self.node_rank < self.nnodes:
            raise LoadError(f"--node-rank must be from 0 to {self.nnodes - 1}, not {self.node_rank}.")
        if self.data_parallel_size > 1:
            self._check_data_parallel()
        elif self.data_parallel_size_local not in (None, 1) or self.data_parallel_start_rank:
            raise LoadError("--data-parallel-size-local and -start-rank need a --data-parallel-size above 1.")

    def _check_data_parallel(self) -> None:
        if self.data_parallel_size % self.nnodes:
            raise LoadError("--nnodes must divide --data-parallel-size: a data-parallel rank lies within one machine.")
        local = self.local_engines
        if not 0 <= local.start <= local.stop <= self.data_parallel_size:
            raise LoadError(
                f"This machine would run {local.stop - local.start} data-parallel ranks from rank {local.start} on, "
                f"and there are {self.data_parallel_size} in all; check --data-parallel-size-local and "
                "--data-parallel-start-rank."
            )
        if self.shares_experts and self.pipeline_parallel_size > 1:
            raise LoadError(
                "--data-parallel-size with --enable-expert-parallel does not work with --pipeline-parallel-size."
            )

    @property
    def ranks(self) -> int:
        """The number of ranks in one engine."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def all_ranks(self) -> int:
        return self.data_parallel_size * self.ranks

    @property
    def local_ranks(self) -> int:
        """The number of ranks on this machine."""
        if self.data_parallel_size > 1:
            return len(self.local_engines) * self.ranks
        return self.ranks // self.nnodes

    @property
    def ranks_per_machine(self) -> int:
        """For a plan. A machine that only serves the API has no ranks, so one engine's stand for the others'."""
        return self.local_ranks or self.ranks

    @property
    def local_engines(self) -> range:
        """The engines that lie wholly on this machine."""
        count = self.data_parallel_size_local
        if count is None:
            count = self.data_parallel_size // self.nnodes
        first = self.data_parallel_start_rank or self.node_rank * count
        return range(first, first + count)

    @property
    def shares_experts(self) -> bool:
        """Whether the engines' MLPs are spread over all their ranks. Otherwise each engine is a whole replica."""
        return self.enable_expert_parallel and self.data_parallel_size > 1

    @property
    def rpc_address(self) -> str:
        return self.data_parallel_address or self.master_addr

    def compute_hash(self) -> str:
        """Covers the options that decide which share of the weights a rank holds."""
        engines_sharing_experts = self.data_parallel_size if self.shares_experts else 1
        return hash_values(
            self.tensor_parallel_size, self.pipeline_parallel_size, self.enable_expert_parallel, engines_sharing_experts
        )
