"""vLLM's /tokenize and /detokenize."""

import asyncio
from collections.abc import Sequence
from typing import Any

from starlette.responses import Response

from moonlet.entrypoints.api.dialects.chat import ChatFields
from moonlet.entrypoints.api.dialects.fields import ModelRequest
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.transport import json_response
from moonlet.inputs.budget import take

_TEXT_BYTES = 256  # a long token's text, with its copies on the way out


class TokenizeRequest(ModelRequest, ChatFields):
    prompt: str | None = None
    messages: list[Any] | None = None
    return_token_strs: bool = False


class DetokenizeRequest(ModelRequest):
    tokens: list[int]


async def tokenize(service: Service, request: TokenizeRequest) -> Response:
    engine = service.engine

    def encode() -> Sequence[int]:
        if request.prompt is not None:
            return engine.prompter.encode_plain(request.prompt, request.add_special_tokens is not False)
        return service.prompt(request.conversation(request.messages)).tokens

    def respond() -> Response:
        tokens, limit = encode(), engine.memory.context_length
        take(_TEXT_BYTES * len(tokens) * request.return_token_strs)
        texts = [engine.tokenizer.decode([token]) for token in tokens] if request.return_token_strs else None
        return json_response({"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": texts})

    return await asyncio.to_thread(respond)


async def detokenize(service: Service, request: DetokenizeRequest) -> Response:
    def respond() -> Response:
        service.engine.intake.check_tokens(request.tokens, "tokens")
        take(_TEXT_BYTES * len(request.tokens))
        return json_response({"prompt": service.engine.tokenizer.decode(request.tokens)})

    return await asyncio.to_thread(respond)
