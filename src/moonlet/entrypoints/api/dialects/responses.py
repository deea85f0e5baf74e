"""OpenAI's Responses API. A client replays the items of earlier turns, or names the stored ones."""

import asyncio
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field
from starlette.responses import Response

from moonlet.common.errors import RequestError
from moonlet.engine.request import Request
from moonlet.entrypoints.api.dialects.fields import GenerationRequest, TemplateFields, output_format
from moonlet.entrypoints.api.dialects.responses_input import Declared, gathered, read_items, read_tools
from moonlet.entrypoints.api.dialects.responses_output import Output
from moonlet.entrypoints.api.dialects.tools import chosen, flat_name
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.response_store import Shelf, size_of
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.transport import Json, json_response
from moonlet.inputs.budget import take_async
from moonlet.inputs.chat.conversation import Conversation, Message
from moonlet.inputs.chat.messages import optional

_REFUSED = {
    "conversation": "conversations are not kept; continue a response with previous_response_id",
    "prompt": "prompts are not kept; send instructions",
    "background": "a response is made only while its client waits",
}
_ECHOED = {
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id"),
    *("temperature", "tool_choice", "tools", "top_logprobs", "top_p"),
}


class ResponsesRequest(GenerationRequest, TemplateFields):
    input: str | list[Any] = []
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[Any] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: Json = {}
    text: Json = {}
    metadata: Json = {}
    previous_response_id: str | None = None
    store: bool = True
    include: list[Any] = []
    top_logprobs: int = Field(0, ge=0)
    background: bool = False
    conversation: Any = None
    prompt: Any = None
    prompt_cache_key: Any = None
    client_metadata: Any = None

    def declared(self) -> dict[str, Declared]:
        return {flat_name(tool.name, tool.namespace): tool for tool in read_tools(self.tools)}

    def items(self, shelf: Shelf) -> list[tuple[Json, str]]:
        for name, reason in _REFUSED.items():
            if getattr(self, name):
                raise RequestError(reason, name)
        return gathered(self.input, self.previous_response_id, shelf)

    def asked(self, items: Sequence[tuple[Json, str]], tools: Mapping[str, Declared]) -> Conversation:
        if not (messages := read_items(items)):
            raise RequestError("must hold at least one message", "input")
        return Conversation(
            [Message("system", self.instructions), *messages] if self.instructions else messages,
            [tool.function for tool in tools.values()],
            **chosen(self.tool_choice),
            parallel_calls=self.parallel_tool_calls,
            **self.template_fields(optional(self.reasoning, "effort", str, "reasoning")),
        )


async def create(service: Service, request: ResponsesRequest) -> Response:
    scores = request.top_logprobs or "message.output_text.logprobs" in request.include
    params = request.sampling(
        max_tokens=request.max_output_tokens,
        structured_outputs=output_format(request.text.get("format"), "text.format"),
        logprobs=request.top_logprobs if scores else None,
    )
    if request.store and request.request_id:  # the id opens the response, so no client may choose all of it
        request.request_id += f"-{uuid.uuid4().hex}"
    head = {"id": request.new_id("resp_"), "object": "response", "created_at": int(time.time()), "store": False}
    head |= {"model": service.names[0]} | request.model_dump(include=_ECHOED)
    tools, shelf = request.declared(), service.responses.shelf(request.cache_salt)
    output = Output(head, tools, service.engine)

    def requests() -> list[Request]:
        items = request.items(shelf)
        prepared = service.request(request.asked(items, tools), params, request.cache_salt)
        input = [item for item, _ in items]
        if request.store and (size := size_of(input)) + size_of(head) <= shelf.largest:
            output.store_with(lambda response: shelf.put(response, input, size))
        return [prepared]

    return await service.respond(requests, output, request.stream)


async def count_tokens(service: Service, request: ResponsesRequest) -> Response:
    shelf = service.responses.shelf(request.cache_salt)
    prompt = await asyncio.to_thread(lambda: service.prompt(request.asked(request.items(shelf), request.declared())))
    return json_response({"object": "response.input_tokens", "input_tokens": len(prompt.tokens)})


async def retrieve(service: Service, id: str, query: Mapping[str, str]) -> Response:
    if query.get("stream") == "true":
        raise ApiError(400, "A stored response is not streamed again.", "stream")
    response = service.responses.shelf(query.get("cache_salt", "")).get(id).response
    await take_async(await asyncio.to_thread(size_of, response))
    return await asyncio.to_thread(json_response, response)


def delete(service: Service, id: str, query: Mapping[str, str]) -> Response:
    service.responses.shelf(query.get("cache_salt", "")).delete(id)
    return json_response({"id": id, "object": "response.deleted", "deleted": True})
