"""The request fields that decide how messages become a prompt. They work in every dialect."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from moonlet.common.errors import RequestError
from moonlet.engine.attachments import io_options
from moonlet.entrypoints.api.dialects.base import ApiObject, Harmless, Unsupported
from moonlet.entrypoints.api.dialects.tools import ToolChoice
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.conversation import THINKING_SWITCHES, Conversation, Message

Verbosity = Literal["low", "medium", "high"]

# No open model has a setting for OpenAI's verbosity, so it is asked for in words. Medium is the default.
_VERBOSITY_INSTRUCTIONS = {
    "low": "Keep your answers brief.",
    "high": "Give thorough and detailed answers.",
}
_NO_TEMPLATES = "a template from the client is never run; the server takes one with --chat-template"


class ThinkingOptions(ApiObject):
    """Anthropic's and Moonshot's `thinking` in one object."""

    type: Literal["enabled", "disabled", "adaptive"] | None = None
    budget_tokens: int | None = Field(default=None, ge=0)
    keep: Literal["all"] | None = None
    display: str = "summarized"  # any value but "omitted" shows the whole reasoning
    block_binding: Harmless = None  # it says what to do when a signature is wrong, and none is checked


class PromptFields(ApiObject):
    chat_template_kwargs: Json = {}
    mm_processor_kwargs: Json = {}
    media_io_kwargs: Json = {}
    documents: list[Json] = []
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None

    reasoning_effort: str | None = None
    thinking: ThinkingOptions = Field(default_factory=ThinkingOptions)
    enable_thinking: bool | None = None
    include_reasoning: bool = True

    chat_template: Annotated[Any, Unsupported(_NO_TEMPLATES)] = None

    @field_validator("thinking", mode="before")
    @classmethod
    def _read_switch(cls, given: object) -> object:
        if isinstance(given, bool):
            return {"type": "enabled" if given else "disabled"}
        return given

    def build_conversation(
        self,
        messages: Sequence[Message],
        tools: Sequence[Json],
        choice: ToolChoice,
        *,
        effort: str | None = None,
        keep_reasoning: bool = False,
        continues: bool = False,
    ) -> Conversation:
        """The keywords are the dialect's own spellings of `reasoning_effort`, `thinking.keep` and a prefill."""
        if self.continue_final_message and self.add_generation_prompt:
            raise RequestError("cannot be combined with add_generation_prompt", "continue_final_message")
        if self.continue_final_message is not None:
            continues = self.continue_final_message
        elif self.add_generation_prompt:
            continues = False

        variables = dict(self.chat_template_kwargs)
        if keep_reasoning or self.thinking.keep:
            variables.setdefault("preserve_thinking", True)
        effort = effort or self.reasoning_effort
        if effort and effort != "none":  # some templates have levels of their own
            variables.setdefault("reasoning_effort", effort)
        thinks = self._thinking_switch(effort)
        if thinks is not None:
            variables["thinking"] = thinks

        return Conversation(
            messages,
            tools,
            tool_choice=choice.mode,
            only_tool=choice.only,
            allowed_tools=choice.allowed,
            parallel_calls=choice.parallel,
            documents=self.documents,
            add_generation_prompt=self.add_generation_prompt is not False and not continues,
            continue_final_message=continues,
            add_special_tokens=bool(self.add_special_tokens),
            template_variables=variables,
            media_options=io_options(self.media_io_kwargs) | self.mm_processor_kwargs,
        )

    def _thinking_switch(self, effort: str | None) -> bool | None:
        """There are many ways to switch thinking. The first that is given decides, and None leaves it to the model."""
        for name in THINKING_SWITCHES:
            if isinstance(switch := self.chat_template_kwargs.get(name), bool):
                return switch
        if self.enable_thinking is not None:
            return self.enable_thinking
        if self.thinking.type:
            return self.thinking.type != "disabled"
        if effort:
            return effort != "none"
        return None


def with_verbosity(messages: list[Message], verbosity: Verbosity) -> list[Message]:
    """Add the instruction after the system messages that open the conversation."""
    if verbosity not in _VERBOSITY_INSTRUCTIONS:
        return messages
    place = 0
    while place < len(messages) and messages[place].role == "system":
        place += 1
    return [*messages[:place], Message("system", _VERBOSITY_INSTRUCTIONS[verbosity]), *messages[place:]]


def without_reasoning_before(messages: list[Message], end: int) -> list[Message]:
    return [replace(message, reasoning=None) for message in messages[:end]] + messages[end:]
