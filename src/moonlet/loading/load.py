"""Builds a rank's share of the network: first a survey of the headers, then the memory plan, then the weights."""

import logging
import os
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial

import torch

from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.config.speculative import Speculation
from moonlet.distributed.mesh import Mesh
from moonlet.distributed.process_rank import ProcessRank
from moonlet.kernels.choose import choose_backend, choose_beside_gpu
from moonlet.kernels.interface import Ops
from moonlet.layers.exchange import Exchange
from moonlet.loading.draft import open_draft
from moonlet.loading.hardware import Hardware, device_of
from moonlet.loading.machine import cpus_of_rank, usable_cores
from moonlet.loading.memory_plan import MemoryPlan
from moonlet.loading.model_spec import MemoryNeeds, ModelSpec
from moonlet.loading.placement import plan_rank
from moonlet.loading.planner import Layout, rank_budget, tightest
from moonlet.loading.prefix_tiers import open_mover, open_tiers
from moonlet.loading.progress import Progress
from moonlet.loading.weight_cache import open_store, tune_kernels
from moonlet.models.family import Network
from moonlet.weights.loader import Loader, Piece
from moonlet.weights.policy import Placement, Policy
from moonlet.weights.tiers import Tiers
from moonlet.worker.executor import Executor
from moonlet.worker.forward import Capacity
from moonlet.worker.reporting import ReportingExecutor
from moonlet.worker.split import SplitExecutor

log = logging.getLogger(__name__)

_MOST_DRAFTED_ROWS = 256  # a wider step is bound by arithmetic, and drafts gain nothing there


@dataclass(frozen=True)
class Loaded:
    network: Network
    executor: Executor
    memory: MemoryPlan
    capacity: Capacity
    step_tokens: int
    threads: int
    home: Placement
    speculation: Speculation | None
    tiers: Tiers


def load(spec: ModelSpec, progress: Progress, process: ProcessRank, mesh: Mesh | None = None) -> Loaded:
    """Call this on the thread that is to run the model."""
    if mesh:
        spec = replace(spec, settings=mesh.agree(spec.settings, spec.checkpoint.config))
        spec = replace(spec, draft=open_draft(spec.settings, update=False)) if mesh.process.rank else spec
    settings = spec.settings
    device = device_of(settings, process.slot, process.slots)
    policy = Policy.of(settings, device.type == "cuda")
    ops, threads = _backend(settings, process, device, policy)
    rank, source = spec.rank(process.number), spec.source(ops.device)
    needs = spec.survey(source, policy, process.number)
    memory = _memory(settings, needs, hardware := _hardware(ops.device, process), process, mesh)
    needs, policy = needs.under(memory.offload), replace(policy, offload=memory.offload)
    backends: dict[str, Ops] = {policy.home.backend: ops}
    if needs.moved_bytes and "cpu" not in backends:
        backends["cpu"] = choose_beside_gpu(policy.precision, threads)
    if not process.number and (line := Layout(spec, hardware).notice([needs] * settings.parallel.all_ranks)):
        log.warning(line)
    if mesh:
        if len(set(kinds := mesh.exchange("device", ops.device.type))) > 1:
            raise LoadError(f"Rank {kinds.index('cpu')} has no GPU, and rank {kinds.index('cuda')} has one.")
        mesh.connect(settings, ops)
        rank = replace(rank, peers=mesh.peers if rank.tp_size > 1 else None)
        if mesh.across:
            rank = replace(
                rank, engines=Exchange(ops, mesh.across, rank.dp_size, settings.scheduler.step_tokens(gpu=True))
            )
    page_tiers = open_tiers(settings, policy.home.backend == "gpu", process.slots)
    done, total = 0, sum(piece.held for piece in needs.pieces)

    def report(piece: Piece) -> None:
        nonlocal done
        done += piece.held
        progress(done, total)

    tune_kernels(settings, needs, backends.get("cpu", ops))
    with open_store(spec, process.number, needs, backends.get("cpu", ops).packer) or nullcontext() as store:
        tiers = Tiers(store, memory.expert_cache)
        network = spec.build(Loader(source, policy, backends, rank, store, tiers, report=report))
    progress(total, total)

    tokens = settings.scheduler.step_tokens(policy.home.backend == "gpu")
    # Each running sequence needs a token of every step.
    sequences, speculation = (
        min(settings.scheduler.max_num_seqs, tokens),
        settings.speculative.speculation(policy.home.backend == "gpu"),
    )
    drafted = min(sequences * (1 + speculation.tokens), tokens, _MOST_DRAFTED_ROWS) if speculation else 0
    capacity = Capacity(memory.pages, sequences, memory.context_length, drafted)
    if mesh:
        # This is a barrier too, or the quick ones would time out in their first collective.
        reads_disk = any(mesh.exchange("loaded", bool(tiers.slots)))
        split = partial(ReportingExecutor, tiers=tiers) if reads_disk else SplitExecutor
        executor: Executor = split(network, capacity, not settings.device.enforce_eager, mesh)
        mesh.exchange("ready", True)
    else:
        executor = Executor(network, capacity, not settings.device.enforce_eager)
    executor.mover = open_mover(spec, needs, executor, page_tiers, mesh) if page_tiers else None
    return Loaded(network, executor, memory, capacity, tokens, threads, policy.home, speculation, tiers)


def _backend(settings: EngineConfig, process: ProcessRank, device: torch.device, policy: Policy) -> tuple[Ops, int]:
    threads = settings.device.threads or max(1, usable_cores() // process.slots)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = settings.model.dtype != "float32"  # for the convolutions of audio and speech
    elif process.slots > 1 and (cpus := cpus_of_rank(process.slot, process.slots)):
        os.sched_setaffinity(0, cpus)  # this thread and those that it starts; memory then comes from their node
    torch.set_num_threads(threads)
    ops = choose_backend(settings.device.kernels, policy.precision, device, threads)
    ops.invariant = settings.device.batch_invariant and policy.home.backend == "cpu"
    for notice in settings.without_effect(policy.home.backend == "gpu") if process.number == 0 else ():
        log.warning(notice)
    return ops, threads


def _hardware(device: torch.device, process: ProcessRank) -> Hardware:
    found, free = Hardware.of(device), process.free_memory
    return replace(found, ram=free) if found.gpus else replace(found, memory=free or found.memory)


def _memory(
    settings: EngineConfig, needs: MemoryNeeds, hardware: Hardware, process: ProcessRank, mesh: Mesh | None
) -> MemoryPlan:
    weights = mesh.exchange("weights", needs.held_bytes) if mesh else [needs.held_bytes]
    # Of the ranks on this machine. Those of another replica are like this one's.
    held = [weights[(process.rank - process.slot + slot) % process.size] for slot in range(process.slots)]
    budget = rank_budget(settings, hardware, needs.held_bytes, held)
    memory = plan_rank(settings, needs, budget, partial(hardware.host_budget, len(held)))
    if mesh:
        memory = tightest([memory, *(MemoryPlan(**plan) for plan in mesh.exchange("memory", asdict(memory)))])
    if memory.context_length < (settings.scheduler.max_model_len or needs.model_length) and not process.number:
        log.warning(
            f"The context is {memory.context_length:,} tokens and not the model's {needs.model_length:,}: "
            "that is what the cache holds."
        )
    return memory
