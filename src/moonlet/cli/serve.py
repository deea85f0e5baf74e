"""`moonlet serve`."""

import gc
import json
import shlex
import socket

import uvicorn

from moonlet.api.app import create_app
from moonlet.api.service import Service
from moonlet.cli.launch import Launch
from moonlet.engine.engine import Engine
from moonlet.engine.memory import size
from moonlet.errors import LoadError


def serve(launch: Launch) -> None:
    options = launch.server
    # The port is taken before the long wait, but refuses connections until the model is ready.
    with _bind(options.host, options.port) as listener:
        engine = Engine(launch.settings)
        engine.intake.grammars.prepare()
        service = Service(engine, options)
        config = uvicorn.Config(
            create_app(service), log_level="warning", timeout_graceful_shutdown=options.shutdown_timeout
        )
        gc.freeze()  # so that collections, which pause every stream, skip all that was loaded
        listener.listen(config.backlog)
        print(_summary(service, _url(listener)), flush=True)
        try:
            uvicorn.Server(config).run([listener])
        finally:
            engine.close()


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


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _summary(service: Service, url: str) -> str:
    settings, loaded, memory = service.engine.settings, service.engine.core.loaded, service.engine.memory
    body = {"model": service.names[0], "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 100}
    precision = settings.quantization or ("16-bit" if settings.dtype == "auto" else settings.dtype)
    key = ' -H "Authorization: Bearer $VLLM_API_KEY"' if service.options.api_key else ""
    return f"""
moonlet is serving {settings.model} at {url}/v1

  device   CPU, {loaded.threads} threads
  kernels  {loaded.kernels}
  weights  {size(memory.weight_bytes)}, {precision}
  cache    up to {size(memory.cache_bytes)}, for {memory.cache_tokens:,} tokens
  context  {memory.context_length:,} tokens

curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} -d {shlex.quote(json.dumps(body))}
"""
