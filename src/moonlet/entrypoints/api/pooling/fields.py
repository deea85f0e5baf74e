"""The fields that the pooling routes share, and the reading of their inputs."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from moonlet.common.errors import RequestError
from moonlet.common.pooling import PooledOutput, PoolingParams, PoolingTask
from moonlet.engine.attachments import io_options
from moonlet.engine.pooling.intake import PoolingInput
from moonlet.entrypoints.api.dialects.base import Harmless, Unsupported
from moonlet.entrypoints.api.dialects.fields import ModelRequest
from moonlet.entrypoints.api.dialects.object_count import check_object_count
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.conversation import Conversation
from moonlet.inputs.chat.messages import read_messages

_NO_TEMPLATES = "a template from the client is never run; the server takes one with --chat-template"
_FORMS = "must be a string, a list of strings, a list of token ids, or a list of such lists"
# Cohere, Voyage and NVIDIA say in `input_type` which side of a search a text is on.
_PROMPT_OF_INPUT_TYPE = {"search_query": "query", "search_document": "document"}


class PoolingFields(ModelRequest):
    use_activation: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool | None = None
    prompt_name: str | None = None
    instruction: str | None = None
    chat_template_kwargs: Json = {}
    mm_processor_kwargs: Json = {}
    media_io_kwargs: Json = {}
    cache_salt: str = ""
    priority: int = 0

    # These are the spellings of `use_activation` that clients of older vLLM releases send.
    normalize: bool | None = None
    activation: bool | None = None
    softmax: bool | None = None

    user: Harmless = None
    chat_template: Annotated[Any, Unsupported(_NO_TEMPLATES)] = None
    padding: Annotated[Any, Unsupported("inputs are never padded", False, "do_not_pad")] = None
    stream: Annotated[Any, Unsupported("this route answers in one piece")] = None

    def params(self, task: PoolingTask) -> PoolingParams:
        switches = (self.use_activation, self.normalize, self.activation, self.softmax)
        return PoolingParams(
            task=task,
            use_activation=next((switch for switch in switches if switch is not None), None),
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            add_special_tokens=self.add_special_tokens,
            prompt_name=self.prompt_name,
            instruction=self.instruction,
            priority=self.priority,
            cache_salt=self.cache_salt,
        )

    def empty_conversation(self) -> Conversation:
        """Returns one that has only the request's template variables and media options."""
        media_options = io_options(self.media_io_kwargs) | self.mm_processor_kwargs
        return Conversation([], template_variables=self.chat_template_kwargs, media_options=media_options)

    def head(self, service: Service, id_prefix: str, outputs: Sequence[PooledOutput]) -> Json:
        """Returns the fields of a reply that stand beside its `data`."""
        tokens = sum(output.tokens for output in outputs)
        return {
            "id": self.new_id(id_prefix),
            "object": "list",
            "created": int(time.time()),
            "model": service.names[0],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0},
        }


class InputFields(PoolingFields):
    """A request has either `input` or `messages`."""

    input: Any = None
    messages: list[Any] | None = None
    input_type: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def params(self, task: PoolingTask) -> PoolingParams:
        params = super().params(task)
        if self.input_type is None:
            return params
        if self.prompt_name is not None or self.instruction is not None:
            raise RequestError("cannot be combined with prompt_name or instruction", "input_type")
        return replace(params, prompt_name=_PROMPT_OF_INPUT_TYPE.get(self.input_type, self.input_type))

    def inputs(self, service: Service) -> tuple[Sequence[PoolingInput], Callable[[int], str]]:
        """Returns the inputs, and what an error calls each of them."""
        if self.messages is not None:
            if self.input is not None:
                raise RequestError("cannot be combined with input", "messages")
            return self._conversations(service, self.messages, "messages")
        given = self.input
        if given is None:
            raise RequestError("is required, unless there are messages", "input")
        if isinstance(given, str):
            return [given], lambda index: "input"
        if not isinstance(given, list):
            raise RequestError(_FORMS, "input")
        if not given:
            raise RequestError("is empty", "input")
        if are_token_ids(given):
            return [given], lambda index: "input"
        first = given[0]
        if isinstance(first, dict) or (isinstance(first, list) and first and isinstance(first[0], dict)):
            return self._conversations(service, given, "input")
        for index, each in enumerate(given):
            if not isinstance(each, str) and not are_token_ids(each):
                raise RequestError("must be a string or a list of token ids", f"input[{index}]")
        return given, "input[{}]".format

    def _conversations(
        self, service: Service, given: list[Any], field: str
    ) -> tuple[list[Conversation], Callable[[int], str]]:
        """`given` is one list of messages, or a list of such lists."""
        if self.continue_final_message and self.add_generation_prompt:
            raise RequestError("cannot be combined with add_generation_prompt", "continue_final_message")
        is_batch = bool(given) and all(isinstance(each, list) for each in given)
        listed = given if is_batch else [given]
        check_object_count(service, (message for messages in listed for message in messages), field)

        assert service.engine.pooling
        add_generation_prompt = self.add_generation_prompt
        if add_generation_prompt is None:
            add_generation_prompt = service.engine.pooling.spec.add_generation_prompt
        empty = replace(
            self.empty_conversation(),
            add_generation_prompt=add_generation_prompt and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
        )
        conversations = [replace(empty, messages=read_messages(messages)) for messages in listed]
        return conversations, lambda index: f"{field}[{index}]" if is_batch else field


def are_token_ids(given: object) -> bool:
    return isinstance(given, list) and all(type(token) is int for token in given)
