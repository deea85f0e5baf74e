"""`moonlet plan`."""

import contextlib
import json
import math
import shlex
from collections.abc import Iterator, Sequence

import torch

from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.config.options import flag_name
from moonlet.entrypoints.cli.known_gpus import GPUS, gpu_named
from moonlet.entrypoints.cli.launch import LaunchLine
from moonlet.entrypoints.cli.layouts import layout_table
from moonlet.entrypoints.cli.plan_costs import disk_lines, memory_line
from moonlet.entrypoints.cli.plan_flags import PlanOptions
from moonlet.entrypoints.cli.table import table
from moonlet.loading.hardware import Hardware
from moonlet.loading.model_spec import ModelSpec
from moonlet.loading.needs import MemoryNeeds, widening_notices
from moonlet.loading.placement import ASSUMED_BANDWIDTH, describe_offload, token_seconds
from moonlet.loading.planner import Layout
from moonlet.weights.policy import QUANTIZED
from moonlet.weights.units import size

_GPUS_IN_A_MACHINE = 8
_AMPLE_RAM = 2**60
_USEFUL_CONTEXT = 8192
_SPEEDUP_WORTH_PRECISION = 1.5  # where nothing fits, a coarser precision is advised only if it is this much faster


def run(launch: LaunchLine[PlanOptions]) -> None:
    settings = launch.settings
    hardware = _hardware(launch.options, settings)
    bandwidth, bandwidth_source = _bandwidth(launch.options, hardware)
    asked = _over_all_gpus(Layout(ModelSpec.of(settings, update=False), hardware))
    layouts = _at_each_precision(asked)
    cells = [_cells(layout, bandwidth) for layout in layouts]
    rows = [list(cells[0]), *(list(each.values()) for each in cells)]

    print(f"{settings.model.model} on {_hardware_name(launch.options, hardware)}\n")
    print(table(rows), end="\n\n")
    whole = asked.whole
    for notice in *asked.spec.checkpoint.notices, *widening_notices(whole.weights):
        print(notice)
    for line in _cache_lines(whole, layouts):
        print(line)
    if not asked.spec.pooling:
        print(f"The ceiling is one stream reading its weights at {bandwidth / 1e9:,.0f} GB/s ({bandwidth_source}).")
    print()

    best = _best(layouts, bandwidth)
    if best.spec.settings.parallel.all_ranks > 1 and not whole.is_text_encoder:
        print(layout_table(best), end="\n\n")
    offloading = describe_offload(best.spec.settings, best.placed, bandwidth)
    if offloading:
        print(offloading)
    print(memory_line(best), *disk_lines(best), sep="\n")
    if best is not asked:
        print("As it is stored it does not fit well, so this line lowers its precision:")
    print(*_launch_lines(best.spec.settings), sep="\n")


def _cache_lines(whole: MemoryNeeds, layouts: Sequence[Layout]) -> Iterator[str]:
    """Yields the size of the cache, and what windows and states change in it."""
    if whole.is_text_encoder:
        yield f"An encoder keeps no cache; an input may have {whole.model_length:,} tokens."
        return
    yield f"The cache takes {whole.token_bytes / 1e3:.1f} kB a token; the model has {whole.model_length:,} positions."
    if any(whole.layout.windows):
        length = layouts[0].spec.settings.scheduler.max_model_len or whole.model_length
        yield f"Layers with a window free their older tokens, so {length:,} take {size(whole.sequence_bytes(length))}."
    if whole.cache.state_bytes:
        line = f"The recurrent layers keep {size(whole.cache.state_bytes)} of state for each sequence"
        running = next((layout for layout in layouts if layout.runs), None)
        if running:
            line += f"; there is room for {running.memory().slots:,} to run at once ({_precision(running)})"
        yield f"{line}."


def _precision(layout: Layout) -> str:
    model = layout.spec.settings.model
    return model.quantization or ("as stored" if model.dtype == "auto" else model.dtype)


def _hardware(options: PlanOptions, settings: EngineConfig) -> Hardware:
    if options.devices:
        needed = settings.parallel.ranks_per_machine
        if needed > options.devices.number:
            raise LoadError(
                f"The parallel sizes need {needed} GPUs on a machine, and --devices has {options.devices.number}. "
                "Put their number first, as in 8xH200."
            )
        if settings.device.device == "cpu":
            raise LoadError("--devices names GPUs, and --device is cpu. To plan for a CPU, give only --memory.")
        return Hardware(options.devices.number, options.devices.memory, ram=options.memory or _AMPLE_RAM)
    if options.memory:
        return Hardware(0, options.memory)
    return Hardware.here(settings)


def _hardware_name(options: PlanOptions, hardware: Hardware) -> str:
    devices = {0: "a CPU", 1: "a GPU"}.get(hardware.gpus, f"{hardware.gpus} GPUs")
    name = f"{devices} with {size(hardware.memory)}"
    if options.devices and options.memory:
        name += f", beside {size(options.memory)} of RAM"
    return name


def _bandwidth(options: PlanOptions, hardware: Hardware) -> tuple[float, str]:
    """Returns bytes a second, and where the figure comes from."""
    if options.bandwidth:
        return options.bandwidth, "as given"
    if options.devices:
        # A size names a card only if no other has it.
        alike = [gpu for gpu in GPUS if gpu.memory == options.devices.memory]
        gpu = options.devices.model or (alike[0] if len(alike) == 1 else None)
    else:
        gpu = gpu_named(torch.cuda.get_device_name()) if hardware.gpus else None
    if gpu:
        return gpu.bandwidth, f"that of the {gpu.name}"
    return ASSUMED_BANDWIDTH["gpu" if hardware.gpus else "ram"], "assumed; set --bandwidth"


def _over_all_gpus(layout: Layout) -> Layout:
    """Takes the widest tensor parallelism that the heads and one machine allow, and pipeline stages for the rest."""
    gpus = layout.hardware.gpus
    if gpus < 2 or layout.spec.settings.parallel.all_ranks > 1:
        return layout
    machines = math.ceil(gpus / _GPUS_IN_A_MACHINE)
    while gpus % machines:
        machines += 1
    local_gpus = gpus // machines
    for width in range(local_gpus, 0, -1):
        if local_gpus % width:
            continue
        split = layout.changed(tensor_parallel_size=width, pipeline_parallel_size=gpus // width, nnodes=machines)
        with contextlib.suppress(LoadError):  # the model does not divide so
            if split.ranks:
                return split
    return layout


def _at_each_precision(asked: Layout) -> list[Layout]:
    """The finest comes first. A precision that would change no weight is left out."""
    asked.check_quantization()
    if asked.spec.settings.model.quantization in QUANTIZED:
        return [asked]
    coarser = [asked.changed(quantization=name) for name in QUANTIZED]
    return [asked, *(layout for layout in coarser if not layout.ignores_quantization)]


def _best(layouts: Sequence[Layout], bandwidth: float) -> Layout:
    """Returns the finest precision that fits with a useful context, or else the finest that is not much slower."""
    finest = layouts[0]
    fitting = [layout for layout in layouts if layout.fits]
    if fitting:
        enough = min(_USEFUL_CONTEXT, finest.spec.settings.scheduler.max_model_len or finest.whole.model_length)
        return next((layout for layout in fitting if layout.memory().context_length >= enough), fitting[-1])
    running = [layout for layout in layouts if layout.runs]
    if not running:
        finest.check()  # raises the error with which a start would end
    fastest = min(_token_seconds(layout, bandwidth) for layout in running)
    return next(layout for layout in running if _token_seconds(layout, bandwidth) <= _SPEEDUP_WORTH_PRECISION * fastest)


def _token_seconds(layout: Layout, bandwidth: float) -> float:
    return token_seconds(layout.spec.settings, layout.placed, bandwidth)


def _cells(layout: Layout, bandwidth: float) -> dict[str, str]:
    """Returns one row of the table, by the columns' headings."""
    speed = 1 / _token_seconds(layout, bandwidth)
    cells = {
        "Precision": _precision(layout),
        "Weights": size(layout.whole.weight_bytes),
        "Held by a rank": size(max(needs.resident_bytes for needs in layout.placed)),
        "Context that fits": f"{layout.memory().context_length:,}" if layout.runs else "does not fit",
        "Decode ceiling": f"{speed:,.1f} tok/s" if speed < 10 else f"{speed:,.0f} tok/s",
        "Experts": _place_of_experts(layout),
        "Held as": layout.whole.weight_formats,
    }
    if layout.spec.pooling:
        del cells["Decode ceiling"]
    if layout.whole.is_text_encoder:
        del cells["Experts"]
    return cells


def _place_of_experts(layout: Layout) -> str:
    if not layout.runs or not layout.whole.expert_bytes:
        return ""
    if not any(needs.offloaded_bytes for needs in layout.placed):
        return "in memory"
    return "on disk" if any(needs.offload.cache_bytes for needs in layout.placed) else "on the CPU"


def _launch_lines(settings: EngineConfig) -> Iterator[str]:
    """Yields one line for each machine."""
    words = ["moonlet", "serve", settings.model.model]
    defaults = EngineConfig.from_flags(model=settings.model.model).flags()
    for name, value in settings.flags().items():
        if name in ("node_rank", "master_addr") or value == defaults[name]:
            continue
        if isinstance(value, bool):
            words.append(flag_name(name if value else f"no_{name}"))
        elif isinstance(value, list | tuple):
            words += [flag_name(name), *value]
        else:
            words += [flag_name(name), json.dumps(value) if isinstance(value, dict) else str(value)]
    line = shlex.join(words)
    if settings.parallel.nnodes == 1:
        yield line
        return
    yield f"{line} --master-addr FIRST_MACHINE --node-rank 0"
    for node in range(1, settings.parallel.nnodes):
        yield f"{line} --master-addr FIRST_MACHINE --node-rank {node} --headless"
