"""vLLM's /tokenize and /detokenize."""

import asyncio
from collections.abc import Sequence
from typing import Annotated, Any

from starlette.responses import Response

from moonlet.common.errors import RequestError
from moonlet.entrypoints.api.dialects.base import Unsupported
from moonlet.entrypoints.api.dialects.chat_input import ChatPromptFields
from moonlet.entrypoints.api.dialects.fields import ModelRequest
from moonlet.entrypoints.api.memory import take
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.transport import json_response

_TEXT_BYTES = 256  # a long token's text, with its copies on the way out
_NEED_A_TEMPLATE = ("messages", "tools", "functions", "documents")


class TokenizeRequest(ModelRequest, ChatPromptFields):
    prompt: str | None = None
    messages: list[Any] | None = None
    return_token_strs: bool = False

    truncate_prompt_tokens: Annotated[Any, Unsupported("this route returns all of the tokens")] = None


class DetokenizeRequest(ModelRequest):
    tokens: list[int]

    skip_special_tokens: Annotated[Any, Unsupported("this route decodes all of the tokens")] = None


async def tokenize(service: Service, request: TokenizeRequest) -> Response:
    def respond() -> Response:
        tokens = _encode(service, request)
        texts = None
        if request.return_token_strs:
            take(_TEXT_BYTES * len(tokens))
            texts = [service.engine.tokenizer.decode([token]) for token in tokens]
        limit = service.engine.memory.context_length
        return json_response({"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": texts})

    return await asyncio.to_thread(respond)


def _encode(service: Service, request: TokenizeRequest) -> Sequence[int]:
    if request.prompt is None:
        if request.messages is None:
            raise RequestError("is required, unless there is a prompt", "messages")
        return service.prompt(request.conversation(service, request.messages)).tokens
    for name in _NEED_A_TEMPLATE:
        if getattr(request, name):
            raise RequestError("cannot be combined with prompt", name)
    return service.encode_plain(request.prompt, request.add_special_tokens is not False)


async def detokenize(service: Service, request: DetokenizeRequest) -> Response:
    def respond() -> Response:
        service.engine.intake.check_tokens(request.tokens, "tokens")
        take(_TEXT_BYTES * len(request.tokens))
        return json_response({"prompt": service.engine.tokenizer.decode(request.tokens)})

    return await asyncio.to_thread(respond)
