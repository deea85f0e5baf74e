"""Writes a reply as the items and events of OpenAI's Responses API."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

from moonlet.engine.engine import Engine
from moonlet.entrypoints.api.dialects.blocks import Block, Blocks
from moonlet.entrypoints.api.dialects.fields import scored
from moonlet.entrypoints.api.dialects.responses_input import Declared
from moonlet.entrypoints.api.dialects.tools import free_text
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.events import Finish, Start, Token

# For each kind of output item: its id's prefix, the name in its delta events, and the key of its text.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


class Output(Blocks):
    def __init__(self, head: Json, tools: Mapping[str, Declared], engine: Engine) -> None:
        super().__init__()
        self._tools, self._numbers, self._id = tools, itertools.count(), head["id"].removeprefix("resp_")
        self._tokenizer, self._limits = engine.tokenizer, engine.info.limits
        self._head = head | {"status": "in_progress", "output": []}
        self._head |= dict.fromkeys(("error", "incomplete_details", "usage"))
        self._keep: Callable[[Json], None] | None = None
        self._unplaced: list[Json] = []  # log-probabilities of the tokens since the last text
        self._logprobs = defaultdict[int, list[Json]](list)  # by block

    def store_with(self, keep: Callable[[Json], None]) -> None:
        """It gets the finished response, before the client does."""
        self._keep, self._head["store"] = keep, True

    def drew(self, token: Token) -> None:
        if token.logprobs and token.id not in self._markers:
            self._unplaced.append(scored(token, self._tokenizer, lambda id: self._tokenizer.decode([id])))

    @cached_property
    def _markers(self) -> set[int]:
        return {*self._tokenizer.control.values()}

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
        kind, logprobs, self._unplaced = self._kind(block), self._unplaced, []
        if kind == "message":
            self._logprobs[block.index] += logprobs
        # A custom tool's input is inside the JSON being written, and is sent once that is complete.
        if kind != "custom_tool_call":
            yield self._text_event(block, "delta", {"delta": text}, logprobs)

    def closed(self, block: Block) -> Iterator[Json]:
        item, kind = self._item(block), self._kind(block)
        key = _ITEMS[kind][2]
        if kind == "custom_tool_call":
            yield self._text_event(block, "delta", {"delta": item[key]}, [])
        done = {key: item[key], "name": item["name"]} if block.call else {key: block.text}
        yield self._text_event(block, "done", done, self._logprobs[block.index])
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
        whole_pages = usage.prompt_tokens - usage.prompt_tokens % self._limits.page_size
        written = whole_pages - usage.cached_tokens if self._limits.prefix_caching else 0
        response = self._head | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": written},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
        if self._keep:
            self._keep(response)
        return response

    def _kind(self, block: Block) -> str:
        if block.call is None:
            return "message" if block.kind == "text" else "reasoning"
        tool = self._tools.get(block.call.name)
        return "custom_tool_call" if tool and tool.custom else "function_call"

    def _place(self, block: Block) -> Json:
        place = {"item_id": f"{_ITEMS[self._kind(block)][0]}_{self._id}_{block.index}", "output_index": block.index}
        return place if block.call else place | {"content_index": 0}

    def _text_event(self, block: Block, moment: str, fields: Json, logprobs: list[Json]) -> Json:
        extra: Json = {"logprobs": logprobs} if (kind := self._kind(block)) == "message" else {}
        return {"type": f"{_ITEMS[kind][1]}.{moment}"} | self._place(block) | fields | extra

    def _item(self, block: Block) -> Json:
        kind = self._kind(block)
        item = {"type": kind, "id": self._place(block)["item_id"], "status": "incomplete" if block.cut else "completed"}
        if block.call is None:
            part: Json = {"type": _ITEMS[kind][1], "text": block.text}
            if kind == "reasoning":
                return item | {"summary": [], "content": [part]}
            part |= {"annotations": [], "logprobs": self._logprobs[block.index]}
            return item | {"role": "assistant", "content": [part]}
        tool = self._tools.get(block.call.name)
        item |= {"call_id": block.call.id, "name": tool.name if tool else block.call.name}
        item |= {"namespace": tool.namespace} if tool and tool.namespace else {}
        return item | ({"input": free_text(block.text)} if kind == "custom_tool_call" else {"arguments": block.text})
