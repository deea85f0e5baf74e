"""/v1/embeddings, /classify and /pooling, which give one array for each input."""

import asyncio
import base64
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from starlette.responses import Response

from moonlet.common.errors import RequestError
from moonlet.common.pooling import PooledOutput, PoolingParams, PoolingTask
from moonlet.engine.pooling.prompts import FOREIGN_TOKENS
from moonlet.entrypoints.api.memory import stop_if_abandoned
from moonlet.entrypoints.api.pooling.fields import InputFields, are_token_ids
from moonlet.entrypoints.api.pooling.run import pool
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.transport import Json, json_response, to_json

_NARROW_TYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
_SERIAL_VALUES = 2**14  # torch starts no threads for this many values, and its threads belong to the engine


class EmbeddingRequest(InputFields):
    dimensions: int | None = None
    encoding_format: Literal["float", "base64", "bytes", "bytes_only"] = "float"
    embed_dtype: Literal["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"

    def params(self, task: PoolingTask) -> PoolingParams:
        if self.encoding_format == "float" and self.embed_dtype != "float32":
            raise RequestError("applies only if encoding_format is base64, bytes or bytes_only", "embed_dtype")
        return replace(super().params(task), dimensions=self.dimensions)

    def binary(self, data: NDArray[Any]) -> bytes:
        values = data.ravel()
        if self.embed_dtype != "float32":
            dtype = _NARROW_TYPES[self.embed_dtype]
            pieces = torch.from_numpy(np.require(values, requirements="W")).split(_SERIAL_VALUES)
            narrowed = np.concatenate([piece.to(dtype).view(torch.uint8).numpy() for piece in pieces])
            values = narrowed.view(f"u{dtype.itemsize}")
        return (values if self.endianness in ("native", sys.byteorder) else values.byteswap()).tobytes()


class RawPoolingRequest(EmbeddingRequest):
    task: Literal["embed", "classify", "token_embed", "token_classify"] | None = None


class ClassifyRequest(InputFields):
    pass


async def embed(service: Service, request: EmbeddingRequest) -> Response:
    service.engine.require("embed")
    await asyncio.to_thread(_refuse_foreign_tokens, service, request)
    outputs = await _pooled(service, request, "embed")
    head = request.head(service, "embd-", outputs)
    return await asyncio.to_thread(_vectors_response, request, head, outputs, "embedding", "embedding")


async def pooling(service: Service, request: RawPoolingRequest) -> Response:
    """Without a task, a model does the one that it was made for."""
    model = service.engine.pooling
    outputs = await _pooled(service, request, request.task or (model.spec.task if model else "embed"))
    head = request.head(service, "pool-", outputs)
    return await asyncio.to_thread(_vectors_response, request, head, outputs, "pooling", "data")


async def classify(service: Service, request: ClassifyRequest) -> Response:
    outputs = await _pooled(service, request, "classify")
    assert service.engine.pooling
    labels = service.engine.pooling.spec.labels

    def respond() -> Response:
        data = [
            {
                "index": index,
                "label": labels[int(each.data.argmax())],
                "probs": each.data.tolist(),
                "num_classes": len(labels),
            }
            for index, each in enumerate(outputs)
        ]
        return json_response(request.head(service, "classify-", outputs) | {"data": data})

    return await asyncio.to_thread(respond)


def _refuse_foreign_tokens(service: Service, request: EmbeddingRequest) -> None:
    """By default LangChain sends lists of OpenAI's token ids and asks for base64, and would get meaningless vectors.

    Such ids lack the model's special tokens. vLLM takes any ids, so requests of other forms are not checked.
    """
    if request.encoding_format != "base64" or request.add_special_tokens is False:
        return
    assert service.engine.pooling
    special_tokens = service.engine.pooling.special_tokens
    for index, each in enumerate(request.input if isinstance(request.input, list) else ()):
        if each and are_token_ids(each) and special_tokens.are_missing_from(each):
            raise RequestError(
                f"has token ids without the special tokens that this model's tokenizer adds. {FOREIGN_TOKENS}. "
                "If they are meant as they are, set add_special_tokens to false",
                f"input[{index}]",
            )


async def _pooled(service: Service, request: InputFields, task: PoolingTask) -> list[PooledOutput]:
    service.engine.require(task)
    params = request.params(task)
    inputs, field = await asyncio.to_thread(request.inputs, service)
    return await pool(service, inputs, params, field, request.empty_conversation())


def _vectors_response(
    request: EmbeddingRequest, head: Json, outputs: Sequence[PooledOutput], kind: str, key: str
) -> Response:
    if request.encoding_format in ("bytes", "bytes_only"):
        return _bytes_response(request, head, outputs)
    items = []
    for index, output in enumerate(outputs):
        stop_if_abandoned()
        is_base64 = request.encoding_format == "base64"
        value = base64.b64encode(request.binary(output.data)).decode() if is_base64 else output.data.tolist()
        # msgspec writes floats about ten times as fast as the standard library.
        items.append(msgspec.json.encode({"index": index, "object": kind, key: value}))
    opening = to_json(head).removesuffix("}").encode()
    return Response(b"".join((opening, b',"data":[', b",".join(items), b"]}")), media_type="application/json")


def _bytes_response(request: EmbeddingRequest, head: Json, outputs: Sequence[PooledOutput]) -> Response:
    """The arrays follow each other in the body. With `bytes`, a header says where each one lies."""
    pieces = [request.binary(output.data) for output in outputs]
    headers = {}
    if request.encoding_format == "bytes":
        items = []
        start = 0
        for index, (output, piece) in enumerate(zip(outputs, pieces, strict=True)):
            form = {"embed_dtype": request.embed_dtype, "endianness": request.endianness, "shape": output.data.shape}
            items.append({"index": index, "start": start, "end": start + len(piece), **form})
            start += len(piece)
        headers["metadata"] = to_json(head | {"data": items})
    return Response(b"".join(pieces), headers=headers, media_type="application/octet-stream")
