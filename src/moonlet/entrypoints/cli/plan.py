"""`moonlet plan`."""

import contextlib
import json
import shlex
from collections.abc import Iterator, Sequence

from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.config.options import flag_name
from moonlet.entrypoints.cli.commands import GPUS, PlanOptions
from moonlet.entrypoints.cli.launch import Launch
from moonlet.entrypoints.cli.layouts import compared
from moonlet.entrypoints.cli.table import table
from moonlet.loading.hardware import Hardware
from moonlet.loading.model_spec import ModelSpec, widening
from moonlet.loading.placement import ASSUMED_BANDWIDTH, described, token_seconds
from moonlet.loading.planner import Layout
from moonlet.weights.policy import QUANTIZED
from moonlet.weights.units import size

_GPUS_IN_A_MACHINE = 8
_AMPLE_RAM = 2**60
_USEFUL_CONTEXT = 8192
_WORTH_PRECISION = 1.5  # where nothing fits, a coarser precision must be this many times as fast


def run(launch: Launch[PlanOptions]) -> None:
    settings, options = launch.settings, launch.options
    hardware = _hardware(options, settings)
    layout = _split(Layout(ModelSpec.of(settings, update=False), hardware))
    layouts: dict[str, Layout] = {settings.model.quantization or "as stored": layout}
    if settings.model.quantization not in QUANTIZED:
        layouts |= {str(name): layout.changed(quantization=name) for name in QUANTIZED}

    bandwidth, source = _bandwidth(options, hardware)
    devices, whole = (
        f"{hardware.gpus} GPUs" if hardware.gpus > 1 else "a GPU" if hardware.gpus else "a CPU",
        layout.whole,
    )
    beside = f", beside {size(options.memory)} of RAM" if options.devices and options.memory else ""
    columns = ["Precision", "Weights", "Held by a rank", "Context that fits", "Decode ceiling", "Experts"]
    print(f"{settings.model.model} on {devices} with {size(hardware.memory)}{beside}\n")
    print(table([columns, *(_row(*pair, bandwidth) for pair in layouts.items())]), end="\n\n")
    for notice in *layout.spec.checkpoint.notices, *widening(whole.pieces):
        print(notice)
    print(f"The cache takes {whole.token_bytes / 1e3:.1f} kB a token; the model has {whole.model_length:,} positions.")
    print(f"The ceiling is one stream reading its weights at {bandwidth / 1e9:,.0f} GB/s ({source}).\n")

    best = _best([*layouts.values()], bandwidth)
    if best.spec.settings.parallel.all_ranks > 1:
        print(compared(best), end="\n\n")
    if line := described(best.spec.settings, best.placed, bandwidth):
        print(line)
    if best is not layout:
        print("As it is stored it does not fit well, so this line lowers its precision:")
    print(*_launch_lines(best.spec.settings), sep="\n")


def _best(layouts: Sequence[Layout], bandwidth: float) -> Layout:
    """The first that fits with a useful context. They are ordered by precision."""
    first = layouts[0]
    if fitting := [each for each in layouts if each.fits]:
        enough = min(_USEFUL_CONTEXT, first.spec.settings.scheduler.max_model_len or first.whole.model_length)
        return next((each for each in fitting if each.memory().context_length >= enough), fitting[-1])
    if not (running := [each for each in layouts if each.runs]):
        first.check()
    least = min(_seconds(each, bandwidth) for each in running)
    return next(each for each in running if _seconds(each, bandwidth) <= _WORTH_PRECISION * least)


def _hardware(options: PlanOptions, settings: EngineConfig) -> Hardware:
    if options.devices:
        return Hardware(options.devices.number, options.devices.memory, ram=options.memory or _AMPLE_RAM)
    return Hardware(0, options.memory) if options.memory else Hardware.here(settings)


def _split(layout: Layout) -> Layout:
    """Over all GPUs, with layers split as widely as the heads and one machine allow."""
    gpus = layout.hardware.gpus
    if gpus < 2 or layout.spec.settings.parallel.all_ranks > 1:
        return layout
    machines = next(n for n in range(-(-gpus // _GPUS_IN_A_MACHINE), gpus + 1) if gpus % n == 0)
    for width in (width for width in range(gpus // machines, 0, -1) if gpus // machines % width == 0):
        split = layout.changed(tensor_parallel_size=width, pipeline_parallel_size=gpus // width, nnodes=machines)
        with contextlib.suppress(LoadError):
            if split.ranks:
                return split
    return layout


def _bandwidth(options: PlanOptions, hardware: Hardware) -> tuple[float, str]:
    if options.bandwidth:
        return options.bandwidth, "as given"
    for name, (memory, bandwidth) in GPUS.items():
        if hardware.gpus and memory <= hardware.memory < 1.1 * memory:  # makers' gigabytes are often GiB
            return bandwidth, f"an {name}'s"
    return ASSUMED_BANDWIDTH["gpu" if hardware.gpus else "ram"], "assumed; set --bandwidth"


def _seconds(layout: Layout, bandwidth: float) -> float:
    return token_seconds(layout.spec.settings, layout.placed, bandwidth)


def _row(name: str, layout: Layout, bandwidth: float) -> list[str]:
    ranks, speed = layout.placed, 1 / _seconds(layout, bandwidth)
    context = f"{layout.memory().context_length:,}" if layout.runs else "does not fit"
    moved = "on disk" if any(needs.offload.cache_bytes for needs in ranks) else "on the CPU"
    experts = moved if any(needs.moved_bytes for needs in ranks) else "in memory" if layout.whole.expert_bytes else ""
    held, ceiling = max(needs.held_bytes for needs in ranks), f"{speed:,.{int(speed < 10)}f} tok/s"
    return [name, size(layout.whole.weight_bytes), size(held), context, ceiling, experts * layout.runs]


def _launch_lines(settings: EngineConfig) -> Iterator[str]:
    words, plain = ["moonlet", "serve", settings.model.model], EngineConfig.from_flags(model=settings.model.model)
    defaults = plain.flags()
    for name, value in settings.flags().items():
        if name in ("node_rank", "master_addr") or value == defaults[name]:
            continue
        if isinstance(value, bool):
            words.append(flag_name(name if value else f"no_{name}"))
        elif isinstance(value, list | tuple):
            words += [flag_name(name), *value]
        else:
            words += [flag_name(name), json.dumps(value) if isinstance(value, dict) else str(value)]
    for node in range(settings.parallel.nnodes):
        place = f" --master-addr FIRST_MACHINE --node-rank {node}{' --headless' * (node > 0)}"
        yield shlex.join(words) + place * (settings.parallel.nnodes > 1)
