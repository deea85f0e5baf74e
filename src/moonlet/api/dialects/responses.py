"""OpenAI's Responses API, without storage: a client replays the items of earlier turns."""

import itertools
import json
import time
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import Field
from starlette.responses import Response

from moonlet.api.dialects.blocks import Block, Blocks
from moonlet.api.dialects.fields import GenerationRequest, TemplateFields, output_format
from moonlet.api.dialects.responses_input import Declared, flat_name, read_items, read_tools
from moonlet.api.errors import ApiError
from moonlet.api.service import Service
from moonlet.api.transport import Json
from moonlet.chat.conversation import Conversation, Message
from moonlet.chat.events import Finish, Start
from moonlet.chat.messages import expect, optional, read_tool_choice
from moonlet.engine.request import Request
from moonlet.errors import RequestError

# For each kind of output item: its id's prefix, the name in its delta events, and the key of its text.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


class ResponsesRequest(GenerationRequest, TemplateFields):
    input: str | list[Any]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[Any] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: Json = {}
    text: Json = {}
    metadata: Json = {}
    previous_response_id: str | None = None
    background: bool = False
    store: Any = None
    include: Any = None
    prompt_cache_key: Any = None
    client_metadata: Any = None

    def conversation(self, tools: Mapping[str, Declared]) -> Conversation:
        if not (messages := read_items(self.input)):
            raise RequestError("must hold at least one message", "input")
        choice = self.tool_choice
        if isinstance(choice, dict) and choice.get("type") in ("function", "custom"):
            name = flat_name(expect(choice.get("name"), str, "tool_choice.name"), choice.get("namespace"))
            choice = {"type": "function", "function": {"name": name}}
        return Conversation(
            [Message("system", self.instructions), *messages] if self.instructions else messages,
            [tool.function for tool in tools.values()],
            *read_tool_choice(choice),
            parallel_calls=self.parallel_tool_calls,
            **self.template_fields(optional(self.reasoning, "effort", str, "reasoning")),
        )


async def create(service: Service, request: ResponsesRequest) -> Response:
    for name in "previous_response_id", "background":
        if getattr(request, name):
            raise RequestError("this server stores no responses; send the earlier items in the input", name)
    wanted = output_format(request.text.get("format"), "text.format")
    params = request.sampling(max_tokens=request.max_output_tokens, structured_outputs=wanted)
    tools = {flat_name(tool.name, tool.namespace): tool for tool in read_tools(request.tools)}

    def requests() -> list[Request]:
        return [service.engine.request(request.conversation(tools), params, request.cache_salt)]

    return await service.respond(requests, _Reply(request, service.names[0], tools), request.stream)


class _Reply(Blocks):
    def __init__(self, request: ResponsesRequest, model: str, tools: Mapping[str, Declared]) -> None:
        super().__init__()
        self._tools, self._numbers, self._id = tools, itertools.count(), request.new_id("")
        echoed = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p"}
        self._head: Json = request.model_dump(include=echoed | {"tools", "tool_choice"}) | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "store": False,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def frame(self, data: Json) -> str:
        return super().frame(data | {"type": f"response.{data['type']}", "sequence_number": next(self._numbers)})

    def started(self, start: Start) -> Iterator[Json]:
        return ({"type": kind, "response": self._head} for kind in ("created", "in_progress"))

    def opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block) | {"status": "in_progress"}
        yield {
            "type": "output_item.added",
            "output_index": block.index,
            "item": item | ({} if block.call else {"content": []}),
        }
        if not block.call:
            yield {"type": "content_part.added", **self._place(block), "part": item["content"][0]}

    def grew(self, block: Block, text: str) -> Iterator[Json]:
        # A custom tool's input is inside the JSON being written, and is sent once that is complete.
        if (kind := self._kind(block)) != "custom_tool_call":
            yield self._text_event(block, "delta", {"delta": text}, kind)

    def closed(self, block: Block) -> Iterator[Json]:
        item, kind = self._item(block), self._kind(block)
        key = _ITEMS[kind][2]
        if kind == "custom_tool_call":
            yield self._text_event(block, "delta", {"delta": item[key]}, kind)
        done = {key: item[key], "name": item["name"]} if block.call else {key: block.text}
        yield self._text_event(block, "done", done, kind)
        if not block.call:
            yield {"type": "content_part.done", **self._place(block), "part": item["content"][0]}
        yield {"type": "output_item.done", "output_index": block.index, "item": item}

    def finished(self, finish: Finish) -> Iterator[Json]:
        result = self.result(finish)
        yield {"type": result["status"], "response": result}

    def failed(self, error: ApiError) -> Iterator[Json]:
        failure = {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        yield {"type": "failed", "response": self._head | failure}

    def result(self, finish: Finish) -> Json:
        usage, cut = finish.usage, finish.reason == "length"
        return self._head | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def _kind(self, block: Block) -> str:
        if block.call is None:
            return "message" if block.kind == "text" else "reasoning"
        tool = self._tools.get(block.call.name)
        return "custom_tool_call" if tool and tool.custom else "function_call"

    def _place(self, block: Block) -> Json:
        place = {"item_id": f"{_ITEMS[self._kind(block)][0]}_{self._id}_{block.index}", "output_index": block.index}
        return place if block.call else place | {"content_index": 0}

    def _text_event(self, block: Block, moment: str, fields: Json, kind: str) -> Json:
        extra: Json = {"logprobs": []} if kind == "message" else {}
        return {"type": f"{_ITEMS[kind][1]}.{moment}"} | self._place(block) | fields | extra

    def _item(self, block: Block) -> Json:
        kind = self._kind(block)
        item = {"type": kind, "id": self._place(block)["item_id"], "status": "completed"}
        if block.call is None:
            part: Json = {"type": _ITEMS[kind][1], "text": block.text}
            if kind == "reasoning":
                return item | {"summary": [], "content": [part]}
            return item | {"role": "assistant", "content": [part | {"annotations": []}]}
        tool = self._tools.get(block.call.name)
        item |= {"call_id": block.call.id, "name": tool.name if tool else block.call.name}
        item |= {"namespace": tool.namespace} if tool and tool.namespace else {}
        return item | ({"input": _free_text(block.text)} if kind == "custom_tool_call" else {"arguments": block.text})


def _free_text(arguments: str) -> str:
    try:
        return str(json.loads(arguments)["input"])
    except (LookupError, TypeError, ValueError):
        return arguments
