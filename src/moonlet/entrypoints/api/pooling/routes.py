"""The paths of the pooling routes, each with its body and its endpoint."""

from collections.abc import Awaitable, Callable
from typing import Any

from starlette.responses import Response

from moonlet.entrypoints.api.dialects.fields import ModelRequest
from moonlet.entrypoints.api.pooling import scores, vectors
from moonlet.entrypoints.api.service import Service

POSTS: dict[str, tuple[type[ModelRequest], Callable[[Service, Any], Awaitable[Response]]]] = {
    "/v1/embeddings": (vectors.EmbeddingRequest, vectors.embed),
    "/classify": (vectors.ClassifyRequest, vectors.classify),
    "/pooling": (vectors.RawPoolingRequest, vectors.pooling),
    "/score": (scores.ScoreRequest, scores.score),
    "/v1/score": (scores.ScoreRequest, scores.score),
    "/rerank": (scores.RerankRequest, scores.rerank),
    "/v1/rerank": (scores.RerankRequest, scores.rerank),
    "/v2/rerank": (scores.RerankRequest, scores.rerank),
}
