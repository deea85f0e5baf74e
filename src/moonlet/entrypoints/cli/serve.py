"""`moonlet serve`."""

import asyncio
import gc
import math
import os
import signal
import socket
import ssl
import time
from types import FrameType

import uvicorn

from moonlet.common.errors import EngineError, LoadError
from moonlet.config.engine import EngineConfig
from moonlet.distributed.process_rank import ProcessRank
from moonlet.engine.data_parallel.headless import serve_headless
from moonlet.engine.engine import Engine
from moonlet.entrypoints.api import logs
from moonlet.entrypoints.api.app import build_app
from moonlet.entrypoints.api.http_protocol import HttpProtocol
from moonlet.entrypoints.api.options import ServerOptions
from moonlet.entrypoints.api.served_models import ServedModels, SingleModel
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.traces import exporter_module
from moonlet.entrypoints.cli.banner import banner, banner_of_several
from moonlet.entrypoints.cli.interrupts import leaving_on_interrupt
from moonlet.entrypoints.cli.launch import LaunchLine
from moonlet.entrypoints.cli.several import dry_run_several, start_models
from moonlet.loading.follower import follow
from moonlet.loading.hardware import device_of

# How long /health reports a dead engine before the process exits, and how long clients get to read their errors.
_FAILING_SECONDS = 3
# The collector runs after this many new objects. A step makes some for each stream, and should not set it off.
_YOUNG_OBJECTS = 5000


def run(launch: LaunchLine[ServerOptions]) -> None:
    if launch.options.dry_run and launch.models:
        dry_run_several(launch)
    elif launch.options.dry_run:
        from moonlet.entrypoints.cli.dry_run import dry_run  # a real start need not wait for its imports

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
    tls = _tls(options)
    if options.otlp_traces_endpoint:
        exporter_module()  # raises now if the package is missing, and not after the model has loaded
    # The port is taken before the long wait, but refuses connections until the model is ready.
    with _bind(options.host, options.port) as listener:
        models: ServedModels
        if launch.models:
            gc.freeze()  # now, since what a model leaves in this process must be collected when it is unloaded
            models = start_models(launch)
            ready = banner_of_several(models, listener, tls is not None)
        else:
            gc.disable()  # loading makes many objects, and little garbage
            service = Service(Engine(for_serving(launch.settings, process)), options)
            models = SingleModel(service)
            ready = banner(service, listener, tls is not None)
        config = uvicorn.Config(
            build_app(models),
            http=HttpProtocol,
            log_config=None,
            log_level=options.uvicorn_log_level or "warning",
            access_log=False,
            timeout_graceful_shutdown=None,
            ws_per_message_deflate=False,  # sound hardly compresses, and trying would take the model's cores
        )
        config.load()
        config.ssl = tls
        if not models.unloads:
            gc.freeze()  # so that collections, which pause every stream, skip all that was loaded
        gc.set_threshold(_YOUNG_OBJECTS)
        gc.enable()
        listener.listen(config.backlog)
        print(ready, flush=True)
        server = _DrainingServer(config, models, options.shutdown_timeout)
        try:
            server.run([listener])
        finally:
            models.close()
    if server.fault:
        raise server.fault


def for_serving(settings: EngineConfig, process: ProcessRank) -> EngineConfig:
    """Gives an engine on a GPU its own process, because the GPU would wait whenever the server held the GIL.

    A CPU's kernels run without the GIL, and have no core to spare for another process.
    """
    if settings.device.engine_process is None and settings.parallel.data_parallel_size == 1:
        return settings.with_flags(engine_process=device_of(settings, 0, process.local_size).type == "cuda")
    return settings


class _DrainingServer(uvicorn.Server):
    """After SIGTERM, running requests get `shutdown_timeout` seconds. Then, or on Ctrl-C, they end with an error."""

    def __init__(self, config: uvicorn.Config, models: ServedModels, shutdown_timeout: float) -> None:
        super().__init__(config)
        self._models = models
        self._shutdown_timeout = shutdown_timeout
        self._interrupted = False
        self._exit_at = math.inf
        self.fault: EngineError | None = None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGINT:
            self._interrupted = True
        super().handle_exit(sig, frame)

    async def on_tick(self, counter: int) -> bool:
        """uvicorn calls this ten times a second, and exits when it returns True."""
        if counter % 10 == 5 and not self.server_state.tasks:
            for service in self._models.loaded:
                if "generate" in service.engine.tasks:
                    service.engine.intake.grammars.prepare()  # an idle server gets ready for its first grammar
        if not self.fault and self._models.stopped:
            self.fault = self._models.stopped
            self._exit_at = time.monotonic() + _FAILING_SECONDS
        return await super().on_tick(counter) or time.monotonic() > self._exit_at

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = asyncio.ensure_future(super().shutdown(sockets))
        deadline = time.monotonic() + self._shutdown_timeout
        while not (draining.done() or self._interrupted or self._models.stopped) and time.monotonic() < deadline:
            await asyncio.wait([draining], timeout=0.1)
        if not draining.done():
            reason = "The server was interrupted." if self._interrupted else "The server is shutting down."
            await self._models.abort(reason)
            await asyncio.wait([draining], timeout=_FAILING_SECONDS)
            # The clients that remain do not read their error, or are still sending.
            for connection in list(self.server_state.connections):
                connection.transport.abort()
            await asyncio.wait([draining], timeout=_FAILING_SECONDS)
        # The engines are closed here, because uvicorn goes on to raise its signal again.
        await asyncio.to_thread(self._models.close)


def _tls(options: ServerOptions) -> ssl.SSLContext | None:
    """The context is made here, because uvicorn would find a wrong file only after the model has loaded."""
    if not options.ssl_certfile:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(options.ssl_cert_reqs)
    try:
        context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile)
        if options.ssl_ca_certs:
            context.load_verify_locations(options.ssl_ca_certs)
        if options.ssl_ciphers:
            context.set_ciphers(options.ssl_ciphers)
    except OSError as error:
        raise LoadError(f"Cannot serve HTTPS with {options.ssl_certfile} and the other --ssl flags: {error}") from None
    return context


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
