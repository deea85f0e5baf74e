"""Builds a rank's share of the network: first a survey of the headers, then the memory plan, then the weights."""

import logging
import os
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch

from moonlet.common.errors import LoadError
from moonlet.common.machine import cpus_of_rank, usable_cores
from moonlet.config.engine import EngineConfig
from moonlet.config.speculative import Speculation
from moonlet.distributed.mesh import Mesh
from moonlet.distributed.process_rank import ProcessRank
from moonlet.distributed.rank import Rank
from moonlet.kernels.choose import choose_backend, choose_beside_gpu
from moonlet.kernels.interface import Ops
from moonlet.kernels.platform import Platform
from moonlet.layers.exchange import Exchange
from moonlet.layers.experts.cache import ExpertCache
from moonlet.loading.adapters import new_sites
from moonlet.loading.draft import open_draft
from moonlet.loading.hardware import Hardware, device_of
from moonlet.loading.memory_plan import MemoryPlan
from moonlet.loading.model_spec import ModelSpec
from moonlet.loading.needs import MemoryNeeds
from moonlet.loading.placement import plan_rank
from moonlet.loading.planner import Layout, rank_budget, tightest
from moonlet.loading.prefix_tiers import identify_weights, open_offload_worker, open_tiers
from moonlet.loading.progress import Progress
from moonlet.loading.reloading import Reloader, mtp_names_of
from moonlet.loading.weight_cache import open_store, tune_kernels
from moonlet.models.family import Network
from moonlet.weights.loader import Loader, WeightInfo
from moonlet.weights.policy import Policy
from moonlet.weights.registry import WeightRegistry
from moonlet.worker.model_runner import Capacity
from moonlet.worker.prompt_graphs import max_prompt_rows
from moonlet.worker.ranks import WorkerGroup
from moonlet.worker.worker import Worker

log = logging.getLogger(__name__)

_MAX_DRAFT_ROWS = 256  # A wider step is bound by arithmetic, and drafts gain nothing there.


@dataclass(frozen=True)
class Loaded:
    workers: WorkerGroup
    memory: MemoryPlan
    capacity: Capacity
    step_tokens: int
    threads: int
    speculation: Speculation | None
    tiers: ExpertCache

    @property
    def network(self) -> Network:
        """An update of the weights replaces it."""
        return self.workers.worker.network


def load(spec: ModelSpec, progress: Progress, process: ProcessRank, mesh: Mesh | None = None) -> Loaded:
    """Call this on the thread that is to run the model."""
    if mesh:
        spec = replace(spec, settings=mesh.agree(spec.settings, spec.checkpoint.config))
        if mesh.process.rank:
            spec = replace(spec, draft=open_draft(spec.settings, update=False))
    settings = spec.settings
    platform = Platform.of(device_of(settings, process.slot, process.slots), settings.device.kernels)
    policy = Policy.of(settings, platform.is_gpu)
    threads = claim_processors(settings, process, platform)
    overrides = settings.device.kernel_overrides
    ops = choose_backend(settings.device.kernels, policy.precision, platform.device, threads, overrides)
    ops.invariant = settings.device.batch_invariant and not platform.gpu_kernels
    if process.number == 0:
        for notice in settings.without_effect(platform.gpu_kernels):
            log.warning(notice)

    source = spec.source(ops.device)
    needs = spec.survey(source, policy, process.number)
    needs = needs.among(mesh.exchange("cache", needs.cache) if mesh else [needs.cache])
    hardware = hardware_of(ops.device, process)
    memory = plan_rank_memory(settings, needs, hardware, process, mesh)
    needs = needs.with_offload(memory.offload)
    policy = replace(policy, offload=memory.offload)
    backends: dict[str, Ops] = {policy.home.backend: ops}
    if needs.offloaded_bytes and "cpu" not in backends:
        backends["cpu"] = choose_beside_gpu(policy.precision, threads)
    if process.number == 0 and (line := Layout(spec, hardware).notice([needs] * settings.parallel.all_ranks)):
        log.warning(line)

    rank = spec.rank(process.number)
    if mesh:
        rank = _connect(settings, mesh, ops, rank)
    page_tiers = open_tiers(settings, platform.gpu_kernels, process.slots)
    weights_identity = identify_weights(spec, rank.leads)
    loaded_bytes = 0
    total_bytes = sum(piece.nbytes for piece in needs.weights)

    def report(piece: WeightInfo) -> None:
        nonlocal loaded_bytes
        loaded_bytes += piece.nbytes
        progress(loaded_bytes, total_bytes)

    sites = new_sites(settings, policy, ops)
    registry = WeightRegistry()
    cpu_ops = backends.get("cpu", ops)
    tune_kernels(settings, needs, cpu_ops)
    with open_store(spec, process.number, needs, cpu_ops.packer) or nullcontext() as store:
        tiers = ExpertCache(store, memory.expert_cache)
        loader = Loader(source, policy, backends, rank, expert_cache=tiers, read_failures=tiers.failures)
        network = spec.build(replace(loader, store=store, report=report, adapters=sites, registry=registry))
    progress(total_bytes, total_bytes)

    step_tokens = settings.scheduler.step_tokens(platform.gpu_kernels)
    speculation = None if spec.pooling else settings.speculative.speculation(platform.gpu_kernels, needs.has_mtp_head)
    if process.number == 0 and settings.speculative.asks_for_mtp and not needs.has_mtp_head:
        log.warning(f"--speculative-config has no effect: {spec.checkpoint.name} has no MTP head that can be read.")
    sequences = min(settings.scheduler.max_num_seqs, step_tokens)  # Each needs a token of every step.
    sequences = min(sequences, memory.slots or sequences)
    draft_rows = min(sequences * (1 + speculation.tokens), step_tokens, _MAX_DRAFT_ROWS) if speculation else 0
    # Offloaded experts set the pace of a prompt, and would have to compute the rows that pad a graph.
    prompt_rows = 0 if needs.offloaded_bytes else max_prompt_rows(platform, step_tokens)
    capacity = Capacity(memory.pages, sequences, memory.context_length, draft_rows, prompt_rows, memory.layout)
    # The exchange is a barrier too. Without it, the quick ranks would time out in their first collective.
    reads_disk = mesh and any(mesh.exchange("loaded", bool(tiers.slots or needs.table_bytes)))
    worker = Worker(network, capacity, not settings.device.enforce_eager, mesh, tiers.failures if reads_disk else None)
    worker.weights = Reloader(spec, loader, process.number, needs, registry, mtp_names_of(network))
    if mesh:
        mesh.wait_until_ready()
    if page_tiers:
        worker.offload = open_offload_worker(spec, needs, worker, page_tiers, weights_identity, mesh)
    if not spec.has_dummy_weights:  # only now, so that a commit which cannot be loaded does not displace one that can
        for checkpoint in filter(None, (spec.checkpoint, spec.draft)):
            checkpoint.files.mark_served()
    return Loaded(WorkerGroup(worker, mesh), memory, capacity, step_tokens, threads, speculation, tiers)


def claim_processors(settings: EngineConfig, process: ProcessRank, platform: Platform) -> int:
    """Ties this thread to its GPU or its cores, and returns the number of threads that its kernels may use."""
    threads = settings.device.threads or max(1, usable_cores() // process.slots)
    platform.make_current()
    if platform.is_cuda:
        torch.backends.cudnn.allow_tf32 = settings.model.dtype != "float32"  # Audio and speech have convolutions.
    elif process.slots > 1 and (cpus := cpus_of_rank(process.slot, process.slots)):
        os.sched_setaffinity(0, cpus)  # The threads that this one starts inherit it, and take memory from that node.
    torch.set_num_threads(threads)
    return threads


def _connect(settings: EngineConfig, mesh: Mesh, ops: Ops, rank: Rank) -> Rank:
    has_gpu = mesh.exchange("device", ops.platform.is_gpu)
    if any(has_gpu) and not all(has_gpu):
        raise LoadError(f"Rank {has_gpu.index(False)} has no GPU, and rank {has_gpu.index(True)} has one.")
    mesh.connect(settings, ops)
    engines = None
    if mesh.across:
        engines = Exchange(ops, mesh.across, rank.dp_size, settings.scheduler.step_tokens(gpu=True))
    return replace(rank, peers=mesh.peers if rank.tp_size > 1 else None, engines=engines)


def hardware_of(device: torch.device, process: ProcessRank) -> Hardware:
    found = Hardware.of(device)
    if found.gpus:
        return replace(found, ram=process.free_memory)
    return replace(found, memory=process.free_memory or found.memory)


def plan_rank_memory(
    settings: EngineConfig, needs: MemoryNeeds, hardware: Hardware, process: ProcessRank, mesh: Mesh | None
) -> MemoryPlan:
    weights = mesh.exchange("weights", needs.resident_bytes) if mesh else [needs.resident_bytes]
    # These are the weights of the ranks on this machine. The ranks of another replica hold the same as this one's.
    local_weights = [weights[(process.rank - process.slot + slot) % process.size] for slot in range(process.slots)]
    budget = rank_budget(settings, hardware, needs.resident_bytes, local_weights)
    memory = plan_rank(settings, needs, budget, partial(hardware.host_budget, len(local_weights)))
    if mesh:
        memory = tightest([memory, *mesh.exchange("memory", memory)])
    if memory.context_length < (settings.scheduler.max_model_len or needs.model_length) and not process.number:
        log.warning(
            f"The context is {memory.context_length:,} tokens and not the model's {needs.model_length:,}: "
            "that is what the cache holds."
        )
    return memory
