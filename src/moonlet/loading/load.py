"""Builds a rank's share of the network: first a survey of the headers, then the memory plan, then the weights."""

import logging
import os
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace

import torch

from moonlet.errors import LoadError
from moonlet.kernels.choose import choose_backend
from moonlet.kernels.interface import Ops
from moonlet.layers.exchange import Exchange
from moonlet.loading.draft import open_draft
from moonlet.loading.hardware import Hardware, device_of
from moonlet.loading.machine import cpus_of_rank, usable_cores
from moonlet.loading.memory_plan import MemoryPlan, plan_memory
from moonlet.loading.model_spec import MemoryNeeds, ModelSpec
from moonlet.loading.planner import rank_budget, tightest
from moonlet.loading.progress import Progress
from moonlet.loading.weight_cache import open_store
from moonlet.models.family import Network
from moonlet.ranks.mesh import Mesh
from moonlet.ranks.process_rank import ProcessRank
from moonlet.runner.executor import Executor
from moonlet.runner.forward import Capacity
from moonlet.runner.split import SplitExecutor
from moonlet.settings import Settings
from moonlet.speculation import Speculation
from moonlet.weights.loader import Loader, Piece
from moonlet.weights.policy import Placement, Policy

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
    memory = _memory(settings, needs, Hardware.of(ops.device), process, mesh)
    if mesh:
        if len(set(kinds := mesh.exchange("device", ops.device.type))) > 1:
            raise LoadError(f"Rank {kinds.index('cpu')} has no GPU, and rank {kinds.index('cuda')} has one.")
        mesh.connect(settings, ops)
        rank = replace(rank, peers=mesh.peers if rank.tp_size > 1 else None)
        if mesh.across:
            rank = replace(rank, engines=Exchange(ops, mesh.across, rank.dp_size, settings.step_tokens(gpu=True)))
    done = 0

    def report(piece: Piece) -> None:
        nonlocal done
        done += piece.held
        progress(done, memory.weight_bytes)

    with open_store(spec, process.number, needs, ops.packer) or nullcontext() as store:
        network = spec.build(Loader(source, policy, {policy.home.backend: ops}, rank, store, report=report))
    progress(memory.weight_bytes, memory.weight_bytes)

    tokens = settings.step_tokens(policy.home.backend == "gpu")
    # Each running sequence needs a token of every step.
    sequences, speculation = min(settings.max_num_seqs, tokens), settings.speculation(policy.home.backend == "gpu")
    drafted = min(sequences * (1 + speculation.tokens), tokens, _MOST_DRAFTED_ROWS) if speculation else 0
    capacity = Capacity(memory.pages, sequences, memory.context_length, drafted)
    if mesh:
        mesh.exchange("loaded", True)  # or the quick ones would time out in their first collective
        executor: Executor = SplitExecutor(network, capacity, not settings.enforce_eager, mesh)
        mesh.exchange("ready", True)
    else:
        executor = Executor(network, capacity, not settings.enforce_eager)
    return Loaded(network, executor, memory, capacity, tokens, threads, policy.home, speculation)


def _backend(settings: Settings, process: ProcessRank, device: torch.device, policy: Policy) -> tuple[Ops, int]:
    threads = settings.threads or max(1, usable_cores() // process.slots)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = settings.dtype != "float32"  # for the convolutions of audio and speech
    elif process.slots > 1 and (cpus := cpus_of_rank(process.slot, process.slots)):
        os.sched_setaffinity(0, cpus)  # this thread and those that it starts; memory then comes from their node
    torch.set_num_threads(threads)
    ops = choose_backend(settings.kernels, policy.precision, device, threads)
    ops.invariant = settings.batch_invariant and policy.home.backend == "cpu"
    for notice in settings.without_effect(policy.home.backend == "gpu") if process.number == 0 else ():
        log.warning(notice)
    return ops, threads


def _memory(
    settings: Settings, needs: MemoryNeeds, hardware: Hardware, process: ProcessRank, mesh: Mesh | None
) -> MemoryPlan:
    weights = mesh.exchange("weights", needs.held_bytes) if mesh else [needs.held_bytes]
    # Of the ranks on this machine. Those of another replica are like this one's.
    held = [weights[(process.rank - process.slot + slot) % process.size] for slot in range(process.slots)]
    hardware = replace(hardware, memory=process.free_memory or hardware.memory)
    memory = plan_memory(settings, needs, rank_budget(settings, hardware, needs.held_bytes, held))
    if mesh:
        memory = tightest([memory, *(MemoryPlan(**plan) for plan in mesh.exchange("memory", asdict(memory)))])
    if memory.context_length < (settings.max_model_len or needs.model_length) and not process.number:
        log.warning(
            f"The context is {memory.context_length:,} tokens and not the model's {needs.model_length:,}: "
            "that is what the cache holds."
        )
    return memory
