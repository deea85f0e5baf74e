"""The part of `moonlet serve` that needs the web stack, which is imported while a model loads."""

import gc
import socket
import ssl
from contextlib import closing

from moonlet.config.engine import EngineConfig
from moonlet.engine.engine import Engine
from moonlet.entrypoints.api.http_server import BACKLOG, DrainingServer, start_collecting_garbage
from moonlet.entrypoints.api.options import ServerOptions
from moonlet.entrypoints.api.served_models import ServedModels, SingleModel
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.cli.banner import banner, banner_of_several
from moonlet.entrypoints.cli.launch import LaunchLine
from moonlet.entrypoints.cli.several import start_models


def serve_one(engine: Engine, options: ServerOptions, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
    service = Service(engine, options)
    _listen(SingleModel(service), listener, tls, banner(service, listener, tls is not None))


def serve_several(launch: LaunchLine[ServerOptions], listener: socket.socket, tls: ssl.SSLContext | None) -> None:
    gc.freeze()  # now, since what a model leaves in this process must be collected when it is unloaded
    gc.enable()
    models = start_models(launch)
    _listen(models, listener, tls, banner_of_several(models, listener, tls is not None))


def serve_from_processes(settings: EngineConfig, options: ServerOptions, listener: socket.socket, tls: bool) -> None:
    from moonlet.entrypoints.api.processes.coordinator import Coordinator  # other starts are spared its imports

    with closing(Coordinator(settings, options)) as coordinator:
        start_collecting_garbage(freeze=True)
        listener.listen(BACKLOG)
        coordinator.run(listener, on_ready=lambda: print(banner(coordinator.service, listener, tls), flush=True))


def _listen(models: ServedModels, listener: socket.socket, tls: ssl.SSLContext | None, ready: str) -> None:
    server = DrainingServer(models, tls, models.shared.options.shutdown_timeout)
    start_collecting_garbage(freeze=not models.unloads)
    listener.listen(BACKLOG)
    print(ready, flush=True)
    try:
        server.run([listener])
    finally:
        models.close()
    if server.fault:
        raise server.fault
