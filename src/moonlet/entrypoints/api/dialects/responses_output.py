"""Writes a reply as the items and events of OpenAI's Responses API. Each block of the reply is one output item."""

import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from moonlet.engine.engine import Engine
from moonlet.entrypoints.api.dialects.blocks import BlockTranslator, ReplyBlock
from moonlet.entrypoints.api.dialects.logprobs import LogprobWriter
from moonlet.entrypoints.api.dialects.replay import pack_reasoning
from moonlet.entrypoints.api.dialects.responses_builtins import BUILT_IN_TOOLS
from moonlet.entrypoints.api.dialects.responses_tools import NAMED_BY_TYPE, DeclaredTool, ResponsesToolset
from moonlet.entrypoints.api.dialects.tools import custom_input
from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.events import CallStart, Finish, Start, Token, Usage

_ID_PREFIXES = {
    "reasoning": "rs",
    "message": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "shell_call": "sh",
    "local_shell_call": "lsh",
    "apply_patch_call": "apc",
    "tool_search_call": "tsc",
}


@dataclass(frozen=True)
class ReasoningOutput:
    """Where a response has the model's reasoning."""

    included: bool  # as the `content` of a reasoning item
    summary: bool  # also as its summary, which is all that some clients show
    encrypted_content: bool  # also in the field that some clients need to send the item back


class ResponseTranslator(BlockTranslator):
    def __init__(self, head: Json, tools: ResponsesToolset, reasoning: ReasoningOutput, engine: Engine) -> None:
        super().__init__(reasoning.included)
        self._head: Json = head | {"error": None, "incomplete_details": None, "usage": None}
        self._tools = tools
        self._reasoning = reasoning
        self._engine = engine
        self._sequence_numbers = itertools.count()
        self._created = False
        self._store: Callable[[Json], None] | None = None
        self._logprob_writer = LogprobWriter(engine.tokenizer)
        self._pending_logprobs: list[Json] = []  # of the tokens since the last piece of text
        self._logprobs = defaultdict[int, list[Json]](list)  # by block

    def store_with(self, store: Callable[[Json], None]) -> None:
        """`store` gets the finished response before the client does."""
        self._store = store
        self._head["store"] = True

    def frame(self, data: Json) -> str:
        numbered = {"type": f"response.{data['type']}", "sequence_number": next(self._sequence_numbers)}
        return super().frame(data | numbered)

    def on_start(self, start: Start) -> Iterator[Json]:
        if not self._created:
            yield from self.on_silence()

    def on_silence(self) -> Iterator[Json]:
        """Some SDKs replace their copy of the response with this event's, so it has all that was streamed so far."""
        yield from self._create()
        streamed = [block for block in self.blocks if block.status != "in_progress" or not self._is_sent_whole(block)]
        output = [self._item(block) for block in streamed]
        yield {"type": "in_progress", "response": self._head | {"status": "in_progress", "output": output}}

    def on_token(self, token: Token) -> None:
        if token.logprobs and token.id not in self._control_tokens:
            self._pending_logprobs.append(self._logprob_writer.entry(token.id, token.logprobs))

    def on_hidden_reasoning(self) -> None:
        self._pending_logprobs = []

    def on_open(self, block: ReplyBlock) -> Iterator[Json]:
        if self._is_sent_whole(block):
            return
        item = self._item(block)
        if block.call:
            yield _item_event("added", block, item)
        else:
            yield _item_event("added", block, item | {"content": []})
            yield {"type": "content_part.added", **_place(block, item["id"]), "part": item["content"][0]}

    def on_delta(self, block: ReplyBlock, text: str) -> Iterator[Json]:
        logprobs = self._pending_logprobs
        self._pending_logprobs = []
        if block.kind == "text":
            self._logprobs[block.index] += logprobs
            place = _place(block, self._item_id("message", block))
            yield {"type": "output_text.delta", **place, "delta": text, "logprobs": logprobs}
        elif block.kind == "reasoning":
            yield {"type": "reasoning_text.delta", **_place(block, self._item_id("reasoning", block)), "delta": text}
        elif self._tool_type(block) == "function":
            place = _place(block, self._item_id("function_call", block))
            yield {"type": "function_call_arguments.delta", **place, "delta": text}

    def on_close(self, block: ReplyBlock) -> Iterator[Json]:
        item = self._item(block)
        place = _place(block, item["id"])
        if self._is_sent_whole(block):
            yield from _whole_call_events(block, item)
        elif item["type"] == "function_call":
            yield {"type": "function_call_arguments.done", **place, "name": item["name"], "arguments": block.text}
        elif item["type"] == "custom_tool_call":
            # The input was inside the JSON that was being written, so it is sent only now.
            yield {"type": "custom_tool_call_input.delta", **place, "delta": item["input"]}
            yield {"type": "custom_tool_call_input.done", **place, "input": item["input"]}
        elif item["type"] == "message":
            yield {"type": "output_text.done", **place, "text": block.text, "logprobs": self._logprobs[block.index]}
            yield {"type": "content_part.done", **place, "part": item["content"][0]}
        else:
            yield {"type": "reasoning_text.done", **place, "text": block.text}
            yield {"type": "content_part.done", **place, "part": item["content"][0]}
            yield from _summary_events(block, item)
        yield _item_event("done", block, item)

    def on_finish(self, finish: Finish) -> Iterator[Json]:
        response = self.result(finish)
        yield {"type": response["status"], "response": response}

    def on_error(self, error: ApiError) -> Iterator[Json]:
        yield from self._create()
        failure = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": error.message}
        yield {"type": "failed", "response": self._head | {"status": "failed", "output": [], "error": failure}}

    def result(self, finish: Finish) -> Json:
        response = self._head | {"status": "completed", "usage": self._usage(finish.usage)}
        response["output"] = [self._item(block) for block in self.blocks]
        if finish.reason in ("length", "abort"):
            response["status"] = "incomplete"
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if self._store:
            self._store(response)
        return response

    def _create(self) -> Iterator[Json]:
        """The SDKs accept no other event before this one."""
        if not self._created:
            self._created = True
            yield {"type": "created", "response": self._head | {"status": "in_progress", "output": []}}

    def _usage(self, usage: Usage) -> Json:
        limits = self._engine.info.limits
        cache_write_tokens = 0
        if limits.prefix_caching:
            in_whole_pages = usage.prompt_tokens - usage.prompt_tokens % limits.page_size
            cache_write_tokens = in_whole_pages - usage.cached_tokens
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": cache_write_tokens},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }

    @cached_property
    def _control_tokens(self) -> set[int]:
        return set(self._engine.tokenizer.control.values())

    def _tool_type(self, block: ReplyBlock) -> str:
        tool = self._tools.by_name.get(block.call.name) if block.call else None
        return tool.type if tool else "function"

    def _is_sent_whole(self, block: ReplyBlock) -> bool:
        """The item of a built-in tool holds parsed arguments, so it cannot be announced before they are complete."""
        return self._tool_type(block) in NAMED_BY_TYPE

    def _item_id(self, item_type: str, block: ReplyBlock) -> str:
        """The store finds an item by the response's id inside this one."""
        return f"{_ID_PREFIXES[item_type]}_{self._head['id'].removeprefix('resp_')}_{block.index}"

    def _item(self, block: ReplyBlock) -> Json:
        if block.call:
            item = _call_item(block, block.call, self._tools.by_name.get(block.call.name))
        elif block.kind == "reasoning":
            item = self._reasoning_item(block)
        else:
            logprobs = self._logprobs[block.index]
            part = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}
            item = {"type": "message", "role": "assistant", "content": [part]}
        return item | {"id": self._item_id(item["type"], block), "status": block.status}

    def _reasoning_item(self, block: ReplyBlock) -> Json:
        item: Json = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": block.text}]}
        if block.status != "in_progress":
            if self._reasoning.summary:
                item["summary"] = [{"type": "summary_text", "text": block.text}]
            if self._reasoning.encrypted_content:
                item["encrypted_content"] = pack_reasoning(block.text)
        return item


def _call_item(block: ReplyBlock, call: CallStart, tool: DeclaredTool | None) -> Json:
    """A built-in tool's call that is cut off or malformed stays a function call, so that no client runs half of it."""
    if tool and tool.type in NAMED_BY_TYPE and block.status == "completed":
        fields = _built_in_fields(tool.type, block.text)
        if fields is not None:
            return {"type": f"{tool.type}_call", "call_id": call.id, **fields}

    item = {"call_id": call.id, "name": tool.name if tool else call.name}
    if tool and tool.namespace:
        item["namespace"] = tool.namespace
    if tool and tool.type == "custom":
        text = "" if block.status == "in_progress" else custom_input(block.text)
        return {"type": "custom_tool_call", **item, "input": text}
    return {"type": "function_call", **item, "arguments": block.text}


def _built_in_fields(tool_type: str, arguments: str) -> Json | None:
    if tool_type in BUILT_IN_TOOLS:
        return BUILT_IN_TOOLS[tool_type].read_call(arguments)
    try:
        return {"execution": "client", "arguments": json.loads(arguments)}
    except ValueError:
        return None


def _place(block: ReplyBlock, item_id: str) -> Json:
    """The fields with which an event says what it belongs to."""
    place = {"item_id": item_id, "output_index": block.index}
    return place if block.call else place | {"content_index": 0}


def _item_event(moment: str, block: ReplyBlock, item: Json) -> Json:
    return {"type": f"output_item.{moment}", "output_index": block.index, "item": item}


def _whole_call_events(block: ReplyBlock, item: Json) -> Iterator[Json]:
    opened = item | {"status": "in_progress"}
    if item["type"] != "shell_call":
        yield _item_event("added", block, opened)
        return
    yield _item_event("added", block, opened | {"action": item["action"] | {"commands": []}})
    for index, command in enumerate(item["action"]["commands"]):
        place = {"output_index": block.index, "command_index": index}
        yield {"type": "shell_call_command.added", **place, "command": ""}
        yield {"type": "shell_call_command.delta", **place, "delta": command}
        yield {"type": "shell_call_command.done", **place, "command": command}


def _summary_events(block: ReplyBlock, item: Json) -> Iterator[Json]:
    """The summary follows the reasoning in one piece. A client that shows both would otherwise mix their words."""
    for index, part in enumerate(item["summary"]):
        place = {"item_id": item["id"], "output_index": block.index, "summary_index": index}
        yield {"type": "reasoning_summary_part.added", **place, "part": part | {"text": ""}}
        yield {"type": "reasoning_summary_text.delta", **place, "delta": part["text"]}
        yield {"type": "reasoning_summary_text.done", **place, "text": part["text"]}
        yield {"type": "reasoning_summary_part.done", **place, "part": part}
