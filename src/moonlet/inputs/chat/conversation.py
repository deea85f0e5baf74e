"""The one form of a chat request. Every HTTP dialect and the Python API build this."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from moonlet.common.errors import RequestError
from moonlet.common.sampling import StructuredOutputsParams
from moonlet.config.requests import ContentFormat
from moonlet.inputs.account import UNLIMITED, Account

THINKING_SWITCHES = ("thinking", "enable_thinking")  # Kimi's templates read the first, Qwen's the second
EFFORT_NAMES = ("thinking_effort", "reasoning_effort")  # The first is Kimi-K3's own name for the second.

# A tool in the shape of chat completions, which is what templates expect. The function of a custom tool has one string
# parameter, `input`, and may have an `input_grammar` with a `syntax` (lark or regex) and a `definition`.
Tool = Mapping[str, Any]


@dataclass(frozen=True)
class Media:
    kind: str  # image, video, audio or file
    source: object  # a URL, a path, bytes or a Pillow image
    field: str  # where it stood in the request, for errors
    low_detail: bool = False


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text


@dataclass(frozen=True)
class Message:
    role: str  # system, user, assistant or tool
    content: str | Sequence[str | Media] = ""
    name: str | None = None
    reasoning: str | None = None
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None

    @property
    def parts(self) -> Sequence[str | Media]:
        return [self.content] if isinstance(self.content, str) else self.content


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: str = "auto"  # or none, or required
    only_tool: str | None = None  # the one tool that must be called, once
    parallel_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False  # templates write their own
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    media_options: Mapping[str, Any] = field(default_factory=dict)
    voice: str | None = None  # speak the answer; "" for the model's default voice
    allowed_tools: Collection[str] = ()  # if any, only these may be called. The prompt shows all, and so stays cached
    content_format: ContentFormat = "auto"  # the form in which the template gets each message's content
    tenant: str = ""  # who asks, as in `Request.tenant`. Tenants share no cache of media or grammars
    account: Account = UNLIMITED  # charged for the memory that making the prompt takes
    documents: Sequence[Mapping[str, Any]] = ()  # for templates that do retrieval, each with a `title` and a `text`
    answer_format: StructuredOutputsParams | None = None  # what the reply is held to, for prompts that state it

    def __post_init__(self) -> None:
        names = {tool["function"]["name"] for tool in self.tools}
        if self.tool_choice == "required":
            can_be_called = self.only_tool in names if self.only_tool else bool(names)
            if not can_be_called:
                raise RequestError("asks for a tool that is not among the tools", "tool_choice")
        if not names.issuperset(self.allowed_tools):
            raise RequestError("allows a tool that is not among the tools", "tool_choice")

    @property
    def callable_tools(self) -> Sequence[Tool]:
        names = {self.only_tool} if self.only_tool else set(self.allowed_tools)
        return [tool for tool in self.tools if not names or tool["function"]["name"] in names]

    @property
    def shown_tools(self) -> Sequence[Tool]:
        """The tools as the template gets them."""
        return [_with_grammar_described(tool) for tool in self.tools]

    @property
    def thinking(self) -> bool | None:
        """The one switch that drives template and parser alike. None leaves it to the model."""
        for name in THINKING_SWITCHES:
            if self.template_variables.get(name) is not None:
                return bool(self.template_variables[name])
        return None

    @property
    def media(self) -> Iterator[Media]:
        return (part for message in self.messages for part in message.parts if isinstance(part, Media))


def _with_grammar_described(tool: Tool) -> Tool:
    """No model was trained on the key `input_grammar`, so the grammar moves into the tool's description."""
    function = dict(tool["function"])
    grammar = function.pop("input_grammar", None)
    if grammar is None:
        return tool
    noun = "regular expression" if grammar["syntax"] == "regex" else "grammar"
    note = f"The input must follow this {noun}:\n{grammar['definition']}"
    function["description"] = f"{function['description']}\n{note}" if function.get("description") else note
    return {**tool, "function": function}
