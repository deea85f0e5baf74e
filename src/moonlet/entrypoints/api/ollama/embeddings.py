"""Ollama's /api/embed, and the older /api/embeddings."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from pydantic import Field
from starlette.responses import Response

from moonlet.common.errors import ContextLengthError, RequestError, prompt_too_long
from moonlet.common.pooling import PooledOutput, PoolingParams
from moonlet.entrypoints.api.dialects.base import ApiObject, parse
from moonlet.entrypoints.api.ollama.fields import OllamaRunRequest
from moonlet.entrypoints.api.ollama.output import nanoseconds
from moonlet.entrypoints.api.pooling.run import pool
from moonlet.entrypoints.api.record import current_record
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.transport import json_response


class OllamaEmbedRequest(OllamaRunRequest):
    input: str | list[str] = []
    truncate: bool = False  # Ollama's default is to cut, and here a text is cut only on request
    dimensions: int = Field(0, ge=0)


class OllamaEmbeddingsRequest(OllamaRunRequest):
    prompt: str = ""


class _EmbeddingOptions(ApiObject):
    num_ctx: int = Field(0, ge=0)


async def embed(service: Service, request: OllamaEmbedRequest) -> Response:
    """As in Ollama, the vectors have unit length, and a request with no input only loads the model."""
    arrived = current_record().arrived
    model_ready = time.monotonic()
    texts = [request.input] if request.input and isinstance(request.input, str) else list(request.input)
    params = PoolingParams(task="embed", dimensions=request.dimensions or None)
    outputs = await _pool(service, request, texts, params, request.truncate, "input[{}]".format) if texts else []

    def write() -> Response:
        vectors = [output.data / (np.linalg.norm(output.data) or 1) for output in outputs]
        body = {
            "model": request.model or service.names[0],
            "embeddings": [vector.tolist() for vector in vectors],
            "total_duration": nanoseconds(time.monotonic() - arrived),
            "load_duration": nanoseconds(model_ready - arrived),
            "prompt_eval_count": sum(output.tokens for output in outputs),
        }
        return json_response(body)

    return await asyncio.to_thread(write)


async def embeddings(service: Service, request: OllamaEmbeddingsRequest) -> Response:
    if not request.prompt:
        return json_response({"embedding": []})
    [output] = await _pool(service, request, [request.prompt], PoolingParams(task="embed"), False, lambda _: "prompt")
    return json_response({"embedding": output.data.tolist()})


async def _pool(
    service: Service,
    request: OllamaRunRequest,
    texts: list[str],
    params: PoolingParams,
    truncate: bool,
    field: Callable[[int], str],
) -> list[PooledOutput]:
    """Of the options, only `num_ctx` bears on an embedding. Errors name Ollama's fields in place of vLLM's."""
    served = service.engine.memory.context_length
    num_ctx = parse(_EmbeddingOptions, request.options, "options").num_ctx
    length = min(served, num_ctx or served)

    def too_long(tokens: int, place: str) -> RequestError:
        cause = ", which is too many for options.num_ctx" if length < served else ""
        advice = 'Shorten it, or send "truncate": true to /api/embed to have it cut'
        return prompt_too_long(length, f"{tokens} tokens{cause}. {advice}", place, tokens=tokens)

    if truncate:
        params = replace(params, truncate_prompt_tokens=length if length < served else -1)
    try:
        outputs = await pool(service, texts, params, field)
    except RequestError as error:
        if error.field == "truncate_prompt_tokens":
            raise error.with_field("options.num_ctx" if length < served else "truncate") from None
        if isinstance(error, ContextLengthError) and "truncate_prompt_tokens" in error.reason:
            raise too_long(error.prompt_tokens, error.field or "") from None
        raise
    for index, output in enumerate(outputs):
        if output.tokens > length:
            raise too_long(output.tokens, field(index))
    return outputs
