"""`moonlet serve`."""

import gc
import logging
import os
import socket
import sys
from functools import partial
from importlib import import_module

from moonlet.common.errors import LoadError
from moonlet.config.engine import EngineConfig
from moonlet.distributed.process_rank import ProcessRank
from moonlet.engine.data_parallel.headless import serve_headless
from moonlet.engine.engine import Engine
from moonlet.entrypoints.api import logs
from moonlet.entrypoints.api.options import ServerOptions
from moonlet.entrypoints.api.tls import tls_context
from moonlet.entrypoints.api.traces import exporter_module
from moonlet.entrypoints.cli.interrupts import leaving_on_interrupt
from moonlet.entrypoints.cli.launch import LaunchLine
from moonlet.loading.follower import follow
from moonlet.loading.hardware import device_of

log = logging.getLogger(__name__)


def run(launch: LaunchLine[ServerOptions]) -> None:
    if launch.options.dry_run and launch.models:
        from moonlet.entrypoints.cli.several import dry_run_several  # a real start need not wait for these imports

        dry_run_several(launch)
    elif launch.options.dry_run:
        from moonlet.entrypoints.cli.dry_run import dry_run

        dry_run(launch)
    else:
        with leaving_on_interrupt():
            _serve(launch)


def _serve(launch: LaunchLine[ServerOptions]) -> None:
    options = launch.options
    process = ProcessRank.of(launch.settings, os.environ)
    logs.configure(options)
    if launch.models and process.torchrun:
        raise LoadError("A model whose ranks torchrun starts needs a server of its own.")
    if process.rank:
        follow(launch.settings, process)
    if launch.settings.parallel.data_parallel_size > 1 and (options.headless or launch.settings.parallel.node_rank):
        serve_headless(launch.settings)
        return
    tls = tls_context(options)
    if options.otlp_traces_endpoint:
        exporter_module()  # raises now if the package is missing, and not after the model has loaded
    # The port is taken before the long wait, but refuses connections until the model is ready.
    with _bind(options.host, options.port) as listener:
        has_several_processes = _has_several_processes(launch)
        engine = None
        gc.disable()  # importing and loading make many objects, and little garbage
        if not (launch.models or has_several_processes):
            import_web_stack = partial(import_module, "moonlet.entrypoints.cli.listening")
            engine = Engine(for_serving(launch.settings, process), meanwhile=import_web_stack)

        from moonlet.entrypoints.cli import listening

        if engine:
            listening.serve_one(engine, options, listener, tls)
        elif has_several_processes:
            listening.serve_from_processes(for_serving(launch.settings, process), options, listener, tls is not None)
        else:
            listening.serve_several(launch, listener, tls)


def _has_several_processes(launch: LaunchLine[ServerOptions]) -> bool:
    """Where --api-server-count cannot be honoured, one process gives the same answers, so the server still starts."""
    count = launch.options.api_server_count
    if count == 1:
        return False
    if count < 1:
        reason = "it is below 1; a machine that is to have no API takes --headless"
    elif launch.models:
        reason = "this server loads and unloads its models"
    elif sys.platform != "linux":
        reason = "it needs Linux"
    else:
        return True
    log.warning(f"--api-server-count has no effect, because {reason}. One process serves the API.")
    return False


def for_serving(settings: EngineConfig, process: ProcessRank) -> EngineConfig:
    """Gives an engine on a GPU its own process, because the GPU would wait whenever the server held the GIL.

    A CPU's kernels run without the GIL, and have no core to spare for another process.
    """
    if settings.device.engine_process is None and settings.parallel.data_parallel_size == 1:
        return settings.with_flags(engine_process=device_of(settings, 0, process.local_size).type == "cuda")
    return settings


def _bind(host: str, port: int) -> socket.socket:
    # asyncio turns off Nagle's delay, which would hold tokens back, only where the protocol is named.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise LoadError(f"Cannot listen on {host} port {port} ({error}); choose another --port or --host.") from None
    return listener
