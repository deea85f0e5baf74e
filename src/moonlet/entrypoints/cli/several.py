"""Starts the models of a `moonlet serve` that has several, or none but those on disk."""

import asyncio
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import psutil

from moonlet.common.errors import LoadError
from moonlet.common.machine import available_memory
from moonlet.engine.core_client import CORE_PROGRAM
from moonlet.entrypoints.api.options import ModelEntry, ServerOptions
from moonlet.entrypoints.api.several_models import SeveralModels
from moonlet.entrypoints.api.shared_state import SharedState, default_request_memory
from moonlet.entrypoints.cli.banner import memory_text
from moonlet.entrypoints.cli.launch import LaunchLine
from moonlet.entrypoints.cli.table import table
from moonlet.ipc.fork_server import ForkServer
from moonlet.loading.download import download
from moonlet.loading.model_spec import ModelSpec
from moonlet.loading.sharing import Footprint, gpu_capacity, plan_share
from moonlet.weights.units import size

# An engine imports these only when it needs them, which would be during a request here.
_PRELOADED = ["moonlet.weights.hub.cache", "moonlet.weights.gguf.checkpoint"]
_REQUESTS_SHARE = 8  # of --memory-limit, an eighth is for what requests hold


def start_models(launch: LaunchLine[ServerOptions]) -> SeveralModels:
    """Downloads the named models, and loads those that fit together."""
    assert launch.models
    # macOS does not let a fork use the system's libraries.
    fork_server = ForkServer(CORE_PROGRAM, _PRELOADED) if sys.platform == "linux" else None
    options, capacity = server_memory(launch)
    for entry in launch.models.entries:
        _download(entry, capacity)
    models = SeveralModels(SharedState(options), capacity, fork_server, launch.models.read_entry)
    try:
        asyncio.run(models.start(launch.models.entries))
    except BaseException:
        models.close()
        raise
    return models


def dry_run_several(launch: LaunchLine[ServerOptions]) -> None:
    """Prints the memory that each model would be given. It downloads no weights."""
    assert launch.models
    _, capacity = server_memory(launch)
    entries = launch.models.entries
    rows = [["Model", "Least memory", "Context"]]
    needed: Footprint = Counter()
    for entry in entries:
        with _naming(entry):
            share = plan_share(ModelSpec.of(entry.settings, update=False), capacity, Counter(), entry.max_length)
        rows.append([entry.names[0], memory_text(share.footprint), f"{share.plan.context_length:,}"])
        needed += share.footprint
    print(table(rows) if entries else "Every model on this disk would be offered; `moonlet list` shows them.")
    print(f"There is {memory_text(capacity)} for models.")
    if entries:
        print("They all fit together." if needed <= capacity else "They do not all fit, so they would take turns.")


def server_memory(launch: LaunchLine[ServerOptions]) -> tuple[ServerOptions, Footprint]:
    """Returns the options with the requests' memory filled in, and the memory that is left for the models."""
    assert launch.models
    options = launch.options
    gpu = max(map(gpu_capacity, [launch.settings, *(entry.settings for entry in launch.models.entries)]))
    for_requests = options.request_memory_bytes or default_request_memory(on_gpu=bool(gpu))
    process_bytes = psutil.Process().memory_info().rss  # the process from which engines are forked is as large
    ram = available_memory() - process_bytes
    if options.memory_limit:
        for_requests = options.request_memory_bytes or min(for_requests, options.memory_limit // _REQUESTS_SHARE)
        own_bytes = 2 * process_bytes + for_requests
        if options.memory_limit <= own_bytes:
            raise LoadError(f"--memory-limit leaves nothing for a model: the server itself needs {size(own_bytes)}.")
        ram = min(ram, options.memory_limit - own_bytes)
    return replace(options, request_memory_bytes=for_requests), Counter(ram=ram, gpu=gpu)


def _download(entry: ModelEntry, capacity: Footprint) -> None:
    with _naming(entry):
        spec = ModelSpec.of(entry.settings)
        if spec.checkpoint.needs_download:
            plan_share(spec, capacity, Counter(), entry.max_length)  # this raises if the download would be in vain
        download(spec)


@contextmanager
def _naming(entry: ModelEntry) -> Iterator[None]:
    """Says which of the models an error is about."""
    try:
        yield
    except LoadError as error:
        raise LoadError(f"{entry.names[0]} cannot be loaded. {error}") from None
