"""Ollama's /api/embed, and the older /api/embeddings."""

import asyncio
import time

import numpy as np
from pydantic import Field
from starlette.responses import Response

from moonlet.common.pooling import PoolingParams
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


async def embed(service: Service, request: OllamaEmbedRequest) -> Response:
    """As in Ollama, the vectors have unit length, and a request with no input only loads the model."""
    arrived = current_record().arrived
    model_ready = time.monotonic()
    texts = [request.input] if request.input and isinstance(request.input, str) else list(request.input)
    params = PoolingParams(
        task="embed", dimensions=request.dimensions or None, truncate_prompt_tokens=-1 if request.truncate else None
    )
    outputs = await pool(service, texts, params) if texts else []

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
    [output] = await pool(service, [request.prompt], PoolingParams(task="embed"))
    return json_response({"embedding": output.data.tolist()})
