"""What `moonlet serve` prints once it is ready. It reports what was loaded, not what the flags asked for."""

import ipaddress
import json
import os
import shlex
import socket
import textwrap

from moonlet.engine.engine import Engine
from moonlet.entrypoints.api.options import ServerOptions
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.several_models import SeveralModels
from moonlet.entrypoints.cli.table import table
from moonlet.loading.sharing import Footprint
from moonlet.weights.units import size

_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_EXAMPLES: dict[str, tuple[str, dict[str, object]]] = {
    "generate": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 100}),
    "embed": ("/v1/embeddings", {"input": "Hello!"}),
    "score": ("/v1/rerank", {"query": "What causes tides?", "documents": ["The Moon does.", "Hello!"]}),
    "classify": ("/classify", {"input": "Hello!"}),
    "token_classify": ("/pooling", {"input": "Hello!"}),
}


def banner(service: Service, listener: socket.socket, tls: bool) -> str:
    engine = service.engine
    host, port = listener.getsockname()[:2]
    url = _url(host, port, tls)
    return f"""
moonlet is serving {engine.settings.model.model} at {url}/v1, with a playground at {url}

  device   {_device(engine)}
  kernels  {engine.info.kernels}
  weights  {_weights(engine)}
  cache    {_cache(engine)}
  context  {engine.memory.context_length:,} tokens
  access   {_access(host, bool(service.options.api_key))}

{_curl_line(service.options, url, service)}
"""


def banner_of_several(models: SeveralModels, listener: socket.socket, tls: bool) -> str:
    host, port = listener.getsockname()[:2]
    url = _url(host, port, tls)
    options = models.shared.options
    if models.offers_disk:
        what = "the models on this disk"
        listing = "  Each is loaded at its first request. `moonlet list` shows them, and `moonlet pull` adds one."
    else:
        what = f"{len(models.named)} models" if len(models.named) > 1 else models.named[0].name
        rows = [["Model", "Memory", "Context", ""]]
        for model in models.named:
            state = "loaded" if model.service else "loads on request"
            rows.append([model.name, memory_text(model.footprint), f"{model.context_length:,}", state])
        listing = textwrap.indent(table(rows), "  ")
    return f"""
moonlet is serving {what} at {url}/v1, with a playground at {url}

{listing}

  memory   {memory_text(models.pool.capacity)} for models
  access   {_access(host, bool(options.api_key))}

{_curl_line(options, url, next(iter(models.loaded), None))}
"""


def memory_text(footprint: Footprint) -> str:
    ram = size(footprint["ram"])
    return f"{size(footprint['gpu'])} of each GPU and {ram} of RAM" if footprint["gpu"] else ram


def _url(host: str, port: int, tls: bool) -> str:
    host = _LOOPBACK_OF_WILDCARD.get(host, host)
    if ":" in host:
        host = f"[{host}]"
    return f"{'https' if tls else 'http'}://{host}:{port}"


def _device(engine: Engine) -> str:
    ranks = engine.settings.parallel.all_ranks
    return f"{ranks} ranks; rank 0 has {engine.info.device}" if ranks > 1 else engine.info.device


def _weights(engine: Engine) -> str:
    memory = engine.memory
    model = engine.settings.model
    parts = [_size_on_a_rank(memory.weight_bytes, engine), memory.weight_formats]
    if model.load_format == "dummy":
        parts.append("random")
    if memory.expert_cache:
        parts.append("with experts read from disk")
    elif memory.cpu_layers:
        parts.append(f"with the experts of {memory.cpu_layers} layers on the CPU")
    return ", ".join(parts)


def _cache(engine: Engine) -> str:
    memory = engine.memory
    if not memory.pages:
        return "none, since an encoder needs none"
    text = f"up to {_size_on_a_rank(memory.cache_bytes, engine)}, for {memory.cache_tokens:,} tokens"
    engines = engine.settings.parallel.data_parallel_size
    return f"{text} in each of {engines} engines" if engines > 1 else text


def _size_on_a_rank(count: int, engine: Engine) -> str:
    return f"{size(count)} on rank 0" if engine.settings.parallel.all_ranks > 1 else size(count)


def _access(host: str, has_key: bool) -> str:
    if ipaddress.ip_address(host).is_loopback:
        where = "this machine only"
    elif host in _LOOPBACK_OF_WILDCARD:
        where = "every network that this machine is on"
    else:
        where = f"every machine that reaches {host}"
    return f"{where}, {'with a key' if has_key else 'without a key'}"


def _curl_line(options: ServerOptions, url: str, service: Service | None) -> str:
    """While no model is loaded, the line lists the models."""
    authorization = []
    if options.api_key:
        key = "$VLLM_API_KEY" if os.environ.get("VLLM_API_KEY") in options.api_key else "YOUR_KEY"
        authorization.append(f'-H "Authorization: Bearer {key}"')
    if service is None:
        return " ".join(["curl", shlex.quote(f"{url}/v1/models"), *authorization])
    path, fields = next(example for task, example in _EXAMPLES.items() if task in service.engine.tasks)
    body = {"model": service.names[0], **fields}
    headers = ["-H 'Content-Type: application/json'", *authorization]
    return " ".join(["curl", shlex.quote(url + path), *headers, "-d", shlex.quote(json.dumps(body))])
