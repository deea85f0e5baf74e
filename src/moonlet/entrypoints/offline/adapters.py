"""vLLM's way to name a LoRA adapter for a request."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from moonlet.common.errors import LoadError, RequestError
from moonlet.engine.adapters import NamedAdapter
from moonlet.engine.engine import Engine


@dataclass(frozen=True)
class LoRARequest:
    """An adapter is loaded when it is first named, and again when its name comes with another id or path."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]  # a folder, or a name on the Hub
    load_inplace: bool = False  # Each call reads the adapter's files again.


LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None  # one for all prompts, or one for each


def adapters_for(engine: Engine, requests: LoRARequests, count: int) -> list[NamedAdapter | None]:
    """Returns the adapter for each of `count` prompts."""
    each = list(requests) if isinstance(requests, list | tuple) else [requests] * count
    if not all(request is None or isinstance(request, LoRARequest) for request in each):
        raise TypeError("lora_request must be moonlet's LoRARequest, or a list of them")
    if len(each) != count:
        raise RequestError(f"has {len(each)} entries for {count} prompts", "lora_request")
    loaded = {request: _load(engine, request) for request in dict.fromkeys(each) if isinstance(request, LoRARequest)}
    return [loaded[request] if isinstance(request, LoRARequest) else None for request in each]


def _load(engine: Engine, request: LoRARequest) -> NamedAdapter:
    path = os.fspath(request.lora_path)
    try:
        if request.load_inplace:
            return engine.adapters.load(request.lora_name, path, replace=True, version=request.lora_int_id)
        return engine.adapters.load_once(request.lora_name, path, request.lora_int_id)
    except LoadError as error:
        raise RequestError(str(error), "lora_request") from None
