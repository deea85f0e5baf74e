"""What `moonlet serve` prints once it is ready. It reports what was loaded, not what the flags asked for."""

import ipaddress
import json
import os
import shlex
import socket

from moonlet.engine.engine import Engine
from moonlet.entrypoints.api.service import Service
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

{_curl_line(service, url)}
"""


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


def _curl_line(service: Service, url: str) -> str:
    path, fields = next(example for task, example in _EXAMPLES.items() if task in service.engine.tasks)
    words = ["curl", shlex.quote(url + path), "-H 'Content-Type: application/json'"]
    if service.options.api_key:
        key = "$VLLM_API_KEY" if os.environ.get("VLLM_API_KEY") in service.options.api_key else "YOUR_KEY"
        words.append(f'-H "Authorization: Bearer {key}"')
    body = {"model": service.names[0], **fields}
    return " ".join([*words, "-d", shlex.quote(json.dumps(body))])
