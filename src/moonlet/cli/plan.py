"""`moonlet plan`."""

import contextlib
import json
import shlex
from collections.abc import Iterator
from dataclasses import fields

from moonlet.cli.commands import GPUS, PlanOptions
from moonlet.cli.launch import Launch
from moonlet.cli.layouts import compared
from moonlet.cli.table import table
from moonlet.errors import LoadError
from moonlet.loading.hardware import Hardware
from moonlet.loading.model_spec import ModelSpec, widening
from moonlet.loading.planner import Layout
from moonlet.settings import Settings, flag
from moonlet.weights.policy import QUANTIZED
from moonlet.weights.units import size

_GPUS_IN_A_MACHINE = 8
_ASSUMED_BANDWIDTH = {"GPU": 1e12, "CPU": 50e9}
_USEFUL_CONTEXT = 8192


def run(launch: Launch[PlanOptions]) -> None:
    settings, options = launch.settings, launch.options
    hardware = _hardware(options, settings)
    layout = _split(Layout(ModelSpec.of(settings, update=False), hardware))
    layouts: dict[str, Layout] = {settings.quantization or "as stored": layout}
    if settings.quantization not in QUANTIZED:
        layouts |= {str(name): layout.changed(quantization=name) for name in QUANTIZED}

    bandwidth, source = _bandwidth(options, hardware)
    devices, whole = (
        f"{hardware.gpus} GPUs" if hardware.gpus > 1 else "a GPU" if hardware.gpus else "a CPU",
        layout.whole,
    )
    columns = ["Precision", "Weights", "Held by a rank", "Context that fits", "Decode ceiling"]
    print(f"{settings.model} on {devices} with {size(hardware.memory)}\n")
    print(table([columns, *(_row(*pair, bandwidth) for pair in layouts.items())]), end="\n\n")
    for notice in *layout.spec.checkpoint.notices, *widening(whole.pieces):
        print(notice)
    print(f"The cache takes {whole.token_bytes / 1e3:.1f} kB a token; the model has {whole.model_length:,} positions.")
    print(f"The ceiling is one stream reading its weights at {bandwidth / 1e9:,.0f} GB/s ({source}).\n")

    fitting = [each for each in layouts.values() if each.fits]
    if not fitting:
        layout.check()
    enough = min(_USEFUL_CONTEXT, settings.max_model_len or whole.model_length)
    best = next((each for each in fitting if each.memory().context_length >= enough), fitting[-1])
    if best.spec.settings.all_ranks > 1:
        print(compared(best), end="\n\n")
    if best is not layout:
        print("As it is stored it does not fit well, so this line lowers its precision:")
    print(*_launch_lines(best.spec.settings), sep="\n")


def _hardware(options: PlanOptions, settings: Settings) -> Hardware:
    if options.devices and options.memory:
        raise LoadError("Give --devices for GPUs or --memory for a CPU, not both.")
    if options.devices:
        return Hardware(options.devices.number, options.devices.memory)
    return Hardware(0, options.memory) if options.memory else Hardware.here(settings)


def _split(layout: Layout) -> Layout:
    """Over all GPUs, with layers split as widely as the heads and one machine allow."""
    gpus = layout.hardware.gpus
    if gpus < 2 or layout.spec.settings.all_ranks > 1:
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
    return _ASSUMED_BANDWIDTH["GPU" if hardware.gpus else "CPU"], "assumed; set --bandwidth"


def _row(name: str, layout: Layout, bandwidth: float) -> list[str]:
    # A stage's GPUs read at the same time, and the stages in turn. A CPU's ranks share one memory.
    settings, read = layout.spec.settings, sum(needs.read_bytes for needs in layout.ranks)
    together = settings.tensor_parallel_size * settings.data_parallel_size if layout.hardware.gpus else 1
    if settings.data_parallel_size > 1 and not layout.hardware.gpus:  # only one engine's attention is read
        read = layout.whole.read_bytes
    seconds = read / together / bandwidth
    context = f"{layout.memory().context_length:,}" if layout.fits else "does not fit"
    held = max(needs.held_bytes for needs in layout.ranks)
    return [name, size(layout.whole.weight_bytes), size(held), context, f"{1 / seconds:,.0f} tok/s"]


def _launch_lines(settings: Settings) -> Iterator[str]:
    words, plain = ["moonlet", "serve", settings.model], Settings(model=settings.model)
    for name in (field.name for field in fields(Settings) if field.name not in ("node_rank", "master_addr")):
        if (value := getattr(settings, name)) == getattr(plain, name):
            continue
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, list | tuple):
            words += [flag(name), *value]
        else:
            words += [flag(name), json.dumps(value) if isinstance(value, dict) else str(value)]
    for node in range(settings.nnodes):
        place = f" --master-addr FIRST_MACHINE --node-rank {node}{' --headless' * (node > 0)}"
        yield shlex.join(words) + place * (settings.nnodes > 1)
