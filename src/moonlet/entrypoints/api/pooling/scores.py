"""/score, and the reranking routes of Jina's and Cohere's APIs. They give a number for each query and document."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field
from starlette.responses import Response

from moonlet.common.errors import RequestError
from moonlet.common.pooling import PooledOutput, PoolingParams, PoolingTask
from moonlet.engine.pooling.pairs import read_pairs
from moonlet.engine.pooling.prompts import Pair
from moonlet.entrypoints.api.dialects.base import Unsupported
from moonlet.entrypoints.api.dialects.object_count import check_object_count
from moonlet.entrypoints.api.pooling.fields import PoolingFields
from moonlet.entrypoints.api.pooling.run import pool
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.transport import Json, json_response

_SPELLINGS = [("queries", "documents"), ("queries", "items"), ("data_1", "data_2"), ("text_1", "text_2")]


class PairFields(PoolingFields):
    max_tokens_per_query: int = 0
    max_tokens_per_doc: int = 0

    def params(self, task: PoolingTask) -> PoolingParams:
        return replace(
            super().params(task),
            max_tokens_per_query=self.max_tokens_per_query,
            max_tokens_per_doc=self.max_tokens_per_doc,
        )


class ScoreRequest(PairFields):
    """vLLM has four spellings of the two sides."""

    queries: Any = None
    documents: Any = None
    items: Any = None
    data_1: Any = None
    data_2: Any = None
    text_1: Any = None
    text_2: Any = None

    def sides(self) -> tuple[str, str]:
        given = {name for pair in _SPELLINGS for name in pair if getattr(self, name) is not None}
        for first, second in _SPELLINGS:
            if given == {first, second}:
                return first, second
        known = "; ".join(" and ".join(pair) for pair in _SPELLINGS)
        raise RequestError(f"the request must have exactly one of these pairs of fields: {known}")


class RerankRequest(PairFields):
    query: Any
    documents: Any
    top_n: int = Field(default=0, ge=0)  # With 0, all documents are returned.
    return_documents: bool = True

    rank_fields: Annotated[Any, Unsupported("only a document's text is ranked", [], ["text"])] = None
    max_chunks_per_doc: Annotated[Any, Unsupported("documents are not split; use max_tokens_per_doc")] = None


async def score(service: Service, request: ScoreRequest) -> Response:
    outputs = await _scores(service, request, *request.sides())

    def respond() -> Response:
        data = [{"index": index, "object": "score", "score": each.data.item()} for index, each in enumerate(outputs)]
        return json_response(request.head(service, "score-", outputs) | {"data": data})

    return await asyncio.to_thread(respond)


async def rerank(service: Service, request: RerankRequest) -> Response:
    if isinstance(request.query, list):
        raise RequestError("must be one query; /score takes several", "query")
    outputs = await _scores(service, request, "query", "documents")
    return await asyncio.to_thread(_ranking, service, request, outputs)


async def _scores(service: Service, request: PairFields, first: str, second: str) -> list[PooledOutput]:
    service.engine.require("score")
    params = request.params("score")
    queries = getattr(request, first)
    documents = getattr(request, second)

    def read() -> list[Pair]:
        for side, field in (queries, first), (documents, second):
            check_object_count(service, side if isinstance(side, list) else [side], field)
        return read_pairs(queries, documents, first, second)

    pairs = await asyncio.to_thread(read)
    return await pool(service, pairs, params, f"{second}[{{}}]".format, request.empty_conversation())


def _ranking(service: Service, request: RerankRequest, outputs: Sequence[PooledOutput]) -> Response:
    documents = request.documents if isinstance(request.documents, list) else [request.documents]
    scores = [output.data.item() for output in outputs]
    results = []
    for index in sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: request.top_n or None]:
        result: Json = {"index": index, "relevance_score": scores[index]}
        if request.return_documents:
            result["document"] = _returned(documents[index])
        results.append(result)
    head = request.head(service, "rerank-", outputs)
    usage = {name: head["usage"][name] for name in ("prompt_tokens", "total_tokens")}
    return json_response({"id": head["id"], "model": head["model"], "usage": usage, "results": results})


def _returned(document: str | Json) -> Json:
    if isinstance(document, str):
        return {"text": document, "multi_modal": None}
    if "content" in document:
        return {"text": None, "multi_modal": document["content"]}
    return {"multi_modal": None} | document
