"""`moonlet serve`."""

import asyncio
import gc
import json
import math
import os
import shlex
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
from moonlet.entrypoints.api.app import create_app
from moonlet.entrypoints.api.options import ServerOptions
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.traces import exporter_module
from moonlet.entrypoints.cli.interrupts import leaving_on_interrupt
from moonlet.entrypoints.cli.launch import Launch
from moonlet.loading.follower import follow
from moonlet.loading.hardware import device_of
from moonlet.weights.units import size

_FAILING_SECONDS = 3  # for which /health tells of a dead engine, before the process exits


def run(launch: Launch[ServerOptions]) -> None:
    if launch.options.dry_run:
        from moonlet.entrypoints.cli.dry_run import dry_run  # a real start need not wait for its imports

        dry_run(launch)
    else:
        with leaving_on_interrupt():
            _serve(launch)


def _serve(launch: Launch[ServerOptions]) -> None:
    options, process = launch.options, ProcessRank.of(launch.settings, os.environ)
    logs.configure(options)
    if process.rank:
        follow(launch.settings, process)
    if launch.settings.parallel.data_parallel_size > 1 and (options.headless or launch.settings.parallel.node_rank):
        return serve_headless(launch.settings)
    tls = _tls(options)
    if options.otlp_traces_endpoint:
        exporter_module()  # if it is missing, that shows now
    # The port is taken before the long wait, but refuses connections until the model is ready.
    with _bind(options.host, options.port) as listener:
        gc.disable()  # loading makes many objects, and little garbage
        engine = Engine(for_serving(launch.settings, process))
        service = Service(engine, options)
        # Sound hardly compresses, and trying would take the model's cores.
        config = uvicorn.Config(
            create_app(service),
            log_config=None,
            log_level=options.uvicorn_log_level or "warning",
            access_log=False,
            timeout_graceful_shutdown=None,
            ws_per_message_deflate=False,
        )
        config.load()
        config.ssl = tls
        gc.freeze()  # so that collections, which pause every stream, skip all that was loaded
        gc.enable()
        listener.listen(config.backlog)
        print(_summary(service, _url("https" if tls else "http", listener)), flush=True)
        server = _Server(config, engine, options.shutdown_timeout)
        try:
            server.run([listener])
        finally:
            engine.close()
    if server.fault:
        raise server.fault
    return None


def for_serving(settings: EngineConfig, process: ProcessRank) -> EngineConfig:
    """A GPU waits for the host's Python. A CPU's steps do not need the GIL, and have no core to spare."""
    if settings.device.engine_process is None and settings.parallel.data_parallel_size == 1:
        return settings.with_flags(engine_process=device_of(settings, 0, process.local_size).type == "cuda")
    return settings


class _Server(uvicorn.Server):
    """SIGTERM gives running requests some `patience`. After that they end with an error, as they do on Ctrl-C."""

    def __init__(self, config: uvicorn.Config, engine: Engine, patience: float) -> None:
        super().__init__(config)
        self._patience = patience
        self._engine, self._interrupted, self._leave_at = engine, False, math.inf
        self.fault: EngineError | None = None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._interrupted |= sig == signal.SIGINT
        super().handle_exit(sig, frame)

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 5 and not self.server_state.tasks:  # ticks are 0.1 s apart
            self._engine.intake.grammars.prepare()
        if not self.fault and self._engine.stopped:
            self.fault, self._leave_at = self._engine.stopped, time.monotonic() + _FAILING_SECONDS
        return await super().on_tick(counter) or time.monotonic() > self._leave_at

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining, deadline = asyncio.ensure_future(super().shutdown(sockets)), time.monotonic() + self._patience
        while not (draining.done() or self._interrupted or self._engine.stopped) and time.monotonic() < deadline:
            await asyncio.wait([draining], timeout=0.1)
        if not draining.done():
            reason = "The server was interrupted." if self._interrupted else "The server is shutting down."
            await asyncio.to_thread(self._engine.abort, reason)
            await asyncio.wait([draining], timeout=_FAILING_SECONDS)
            for connection in [*self.server_state.connections]:  # they do not read their error, or are still sending
                connection.transport.abort()
            await asyncio.wait([draining], timeout=_FAILING_SECONDS)
        await asyncio.to_thread(self._engine.close)  # here, since uvicorn goes on to raise its signal again


def _tls(options: ServerOptions) -> ssl.SSLContext | None:
    """Made here, since uvicorn would find a wrong file only after the model has loaded."""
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


def _url(scheme: str, listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _summary(service: Service, url: str) -> str:
    settings, info, memory = service.engine.settings, service.engine.info, service.engine.memory
    body = {"model": service.names[0], "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 100}
    precision = settings.model.quantization or ("16-bit" if settings.model.dtype == "auto" else settings.model.dtype)
    each = " on rank 0" if settings.parallel.all_ranks > 1 else ""
    engines = f" in each of {settings.parallel.data_parallel_size} engines" * (settings.parallel.data_parallel_size > 1)
    key = ' -H "Authorization: Bearer $VLLM_API_KEY"' if service.options.api_key else ""
    return f"""
moonlet is serving {settings.model.model} at {url}/v1, with a playground at {url}

  device   {f"{settings.parallel.all_ranks} ranks, each " * (settings.parallel.all_ranks > 1)}{info.device}
  kernels  {info.kernels}
  weights  {size(memory.weight_bytes)}{each}, {precision}
  cache    up to {size(memory.cache_bytes)}{each}, for {memory.cache_tokens:,} tokens{engines}
  context  {memory.context_length:,} tokens

curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} -d {shlex.quote(json.dumps(body))}
"""
