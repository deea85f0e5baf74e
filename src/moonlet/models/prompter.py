"""Turns a conversation into a prompt. A family overrides the steps in which it differs."""

import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from moonlet.common.errors import LoadError, RequestError, prompt_too_long
from moonlet.config.requests import ContentFormat
from moonlet.inputs.account import UNLIMITED, Account
from moonlet.inputs.chat.conversation import THINKING_SWITCHES, Conversation, Media, Message, ToolCall
from moonlet.inputs.chat.fill_in import fill_format
from moonlet.inputs.chat.history import in_call_order, without_billing_line
from moonlet.inputs.chat.markers import Markers
from moonlet.inputs.chat.markup import Escaper, Markup, alternatives, well_formed
from moonlet.inputs.chat.messages import compact
from moonlet.inputs.chat.template import Template
from moonlet.inputs.chat.template_fit import fit_to_template
from moonlet.inputs.chat.tokenizer import JsonTokenizer, Tokenizer
from moonlet.inputs.media.reader import MediaReader
from moonlet.inputs.prompt import Prompt, Span
from moonlet.models.branch_points import find_branch_points
from moonlet.models.expansion import Expansion, Expansions, Run
from moonlet.models.options import Options
from moonlet.models.processor_files import advised_sampling, chat_template, eos_token_ids, token_names
from moonlet.weights.checkpoint import Checkpoint

_TOKENIZER_BYTES_PER_CHARACTER = 160
_BYTES_PER_TOKEN = 40  # in a list
# Templates write at least this many characters around each message. Counting them refuses a million empty messages,
# which would take long to render.
_CHARACTERS_PER_MESSAGE = 12


@dataclass(frozen=True, kw_only=True)
class Budget:
    """How large a prompt may be."""

    tokens: int
    characters: int  # of text, checked before it is tokenized
    video_tokens: int  # A video is sampled more sparsely to stay within this.


class Prompter:
    # What the template writes for a media part, by the part's kind.
    slots: ClassVar[Mapping[str, str]] = {}
    # The kinds that the template does not know. We write their slots as text.
    foreign_kinds: ClassVar[Collection[str]] = ()
    # The placeholder tokens, whose embeddings the encoders replace.
    pads: Collection[str] = ()
    # The keys that `mm_processor_kwargs` may have.
    media_options: ClassVar[Collection[str]] = ()
    # Tokens that end a reply, beyond those that the checkpoint names.
    end_tokens: ClassVar[Collection[str]] = ()
    # Control tokens that clients may write, because they make no role or slot.
    typeable: ClassVar[Collection[str]] = ()
    # Whether a template of this family that knows think blocks takes them out of a past turn's text.
    splits_reasoning: ClassVar[bool] = False
    # If sound is encoded in windows of this many seconds, each window can be read as soon as it is whole.
    audio_window = 0.0
    markers = Markers()
    budget: Budget  # The engine sets it, once it knows how long the context is.
    finds_branch_points = False  # The engine sets it if its cache cannot resume a prompt at just any page.

    def __init__(self, checkpoint: Checkpoint, reader: MediaReader) -> None:
        self.reader = reader
        self._lacks = checkpoint.lacks
        self.expansions = Expansions(reader)
        self.tokenizer = self.load_tokenizer(checkpoint)
        control = self.tokenizer.control
        self.escape = Escaper({*control, *self.slots.values()} - {*self.typeable})

        self.token_names = token_names(checkpoint)
        self._template: Template | None = None
        self.template_source: str | None = None
        source = chat_template(checkpoint)
        if source:
            self.use_template(source)

        self._generation_defaults = advised_sampling(checkpoint)
        end_names = self.token_names.get("eos_token", ""), *self.end_tokens
        named_ends = {control[name] for name in end_names if name in control}
        self.stop_tokens = frozenset(named_ends | eos_token_ids(checkpoint))

    def use_template(self, source: str) -> None:
        self._template = Template(source, self.token_names)
        self.template_source = source

    @property
    def takes_tools(self) -> bool:
        return bool(self._template and self._template.variables & {"tools", "tools_ts_str"})

    def load_tokenizer(self, checkpoint: Checkpoint) -> Tokenizer:
        if not checkpoint.has("tokenizer.json"):
            raise LoadError(f"{checkpoint.name} lacks tokenizer.json.")
        return JsonTokenizer.from_json(checkpoint.text("tokenizer.json"))

    def sampling_defaults(self, conversation: Conversation | None) -> Mapping[str, Any]:
        """The keys are fields of `SamplingParams`. The checkpoint's own values come before its model card's."""
        thinking = conversation is None or conversation.thinking is not False
        return {**self.makers_sampling(thinking), **self._generation_defaults}

    def makers_sampling(self, thinking: bool) -> Mapping[str, Any]:
        """Returns what the family's model cards advise."""
        return {}

    def prompt(self, conversation: Conversation) -> Prompt:
        conversation = replace(conversation, messages=in_call_order(conversation.messages))
        self._check_media(conversation)
        texts = (text for message in conversation.messages for text in (*message.parts, message.reasoning))
        characters = sum(len(text) for text in texts if isinstance(text, str))
        self._check_length(characters + _CHARACTERS_PER_MESSAGE * len(conversation.messages), "messages")
        markup = self.render(conversation)
        self._check_length(len(markup), "messages")
        prompt = self.filled(markup, conversation)
        if not self.finds_branch_points:
            return prompt
        return replace(
            prompt, branch_points=find_branch_points(conversation, prompt.tokens, self._tokens_without_media)
        )

    def filled(self, markup: str, conversation: Conversation) -> Prompt:
        """Puts the conversation's media into the slots of `markup`, in order, and tokenizes the result."""
        pieces = alternatives(self.slots.values()).split(markup)  # Text and slots alternate.
        media = list(conversation.media)
        if pieces[1::2] != [self.slots[part.kind] for part in media]:
            raise RequestError("the model's chat template has no place for media in one of these messages", "messages")

        runs: list[Run] = []
        media_tokens = 0
        for index, part in enumerate(media):
            try:
                expansion = self.expansions.get(part, conversation, self.expand, self.budget.tokens)
            except RequestError as error:
                raise error.at(part.field) from None
            pieces[2 * index + 1] = expansion.markup
            runs += expansion.runs
            media_tokens += expansion.tokens
            if media_tokens > self.budget.tokens:  # The remaining media need not be decoded.
                amount = f"at least {media_tokens} tokens of media"
                raise prompt_too_long(self.budget.tokens, amount, "messages", tokens=media_tokens)
        opening = self.tokenizer.opening if conversation.add_special_tokens else ()
        return self.assemble([*opening, *self._encode("".join(pieces), conversation.account)], runs)

    def encode_plain(self, text: str, opened: bool = True, account: Account = UNLIMITED) -> list[int]:
        """Tokenizes a prompt that no template has seen, whose author writes the control tokens.

        If `opened`, it starts with the tokens that the tokenizer adds, such as BOS.
        """
        self._check_length(len(text), "prompt")
        return [*(self.tokenizer.opening if opened else ()), *self._encode(well_formed(text), account)]

    def encode_gap(self, prefix: str, suffix: str, opened: bool = True, account: Account = UNLIMITED) -> list[int]:
        """Tokenizes a prompt that asks for what belongs between two texts, such as the halves of a file."""
        self._check_length(len(prefix) + len(suffix), "prompt")
        layout = fill_format(self.tokenizer.control).layout
        markup = layout.format(prefix=self.escape(prefix), suffix=self.escape(suffix))
        return [*(self.tokenizer.opening if opened else ()), *self._encode(markup, account)]

    def render(self, conversation: Conversation) -> str:
        if self._template is None:
            raise RequestError("this checkpoint has no chat template", "messages")
        if conversation.tools and not self.takes_tools:
            raise RequestError("this model's chat template has no place for tools", "tools")
        messages = without_billing_line(conversation.messages)
        conversation = replace(conversation, messages=messages, tools=conversation.shown_tools)
        if "messages" in self._template.variables:  # Otherwise it builds the prompt from its own variables.
            conversation = fit_to_template(conversation, self._apply_template)
        if not conversation.continue_final_message or not conversation.messages:
            return self._apply_template(conversation)
        # The prompt is cut where the last message's text ends, which a mark shows.
        *earlier, last = conversation.messages
        mark = uuid.uuid4().hex
        last = replace(last, content=last.content + mark if isinstance(last.content, str) else [*last.content, mark])
        whole = self._apply_template(replace(conversation, messages=[*earlier, last]))
        if not isinstance(last.content, str) and (not self.slots or conversation.content_format == "string"):
            mark = "\n" + mark  # The parts have been joined with line breaks.
        return whole.partition(mark)[0]

    def _apply_template(self, conversation: Conversation) -> str:
        assert self._template is not None
        variables = self.escape(self.variables(conversation))
        if conversation.content_format != "auto":
            for message in variables.get("messages", ()):
                message["content"] = self._in_format(message["content"], conversation.content_format)
        return self._template.render(self.amended(variables))

    def amended(self, variables: dict[str, Any]) -> dict[str, Any]:
        """A last step before the template. The variables are escaped by now, so a family may add its control tokens."""
        return variables

    def _in_format(self, content: str | list[dict[str, str]], format: ContentFormat) -> str | list[dict[str, str]]:
        """The content is already escaped, so joining its text with media slots lets no text pass for a slot."""
        if isinstance(content, str):
            return [{"type": "text", "text": content}] if format == "openai" else content
        if format == "openai":
            return content
        return "\n".join(part["text"] if part["type"] == "text" else self.slots[part["type"]] for part in content)

    def variables(self, conversation: Conversation) -> dict[str, Any]:
        switches = {} if conversation.thinking is None else dict.fromkeys(THINKING_SWITCHES, conversation.thinking)
        return {
            **conversation.template_variables,
            **switches,
            **({"documents": conversation.documents} if conversation.documents else {}),
            "messages": [self.message(message) for message in conversation.messages],
            "tools": conversation.tools or None,
            "add_generation_prompt": conversation.add_generation_prompt,
        }

    def message(self, message: Message) -> dict[str, Any]:
        """Returns a message as templates expect it. Absent fields are left out, because many would print None."""
        if self.splits_reasoning and "</think>" in (self.template_source or ""):
            message = _reasoning_split_off(message)
        fields = {
            "name": message.name,
            "reasoning": message.reasoning,
            "reasoning_content": message.reasoning,
            "tool_calls": [self.tool_call(call) for call in message.tool_calls],
            "tool_call_id": message.tool_call_id,
        }
        given = {key: value for key, value in fields.items() if value}
        return {"role": message.role, "content": self.content(message)} | given

    def content(self, message: Message) -> str | list[dict[str, str]]:
        """Most templates of text models take only strings, and most others take parts as well."""
        if self._template and self._template.needs_parts:
            return self.parts(message)
        if not self.slots:
            return "\n".join(part for part in message.parts if isinstance(part, str))
        return message.content if isinstance(message.content, str) else self.parts(message)

    def parts(self, message: Message) -> list[dict[str, str]]:
        def part(given: str | Media) -> dict[str, str]:
            if isinstance(given, Media) and given.kind not in self.foreign_kinds:
                return {"type": given.kind}
            return {"type": "text", "text": given if isinstance(given, str) else Markup(self.slots[given.kind])}

        return [part(given) for given in message.parts]

    def tool_call(self, call: ToolCall) -> dict[str, Any]:
        assert self._template is not None
        arguments = self._template.call_arguments(call.arguments)
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def expand(self, media: Media, options: Options, reader: MediaReader) -> Expansion:
        """Decodes and preprocesses a part whose kind is in `slots`."""
        raise NotImplementedError

    def assemble(self, tokens: Sequence[int], runs: Sequence[Run]) -> Prompt:
        """Repeats each pad token to the length of its run."""
        pads = {self.tokenizer.control[name] for name in self.pads}
        places = [index for index, token in enumerate(tokens) if token in pads]
        expanded: list[int] = []
        spans = []
        done = 0
        for place, run in zip(places, runs, strict=True):
            expanded += tokens[done:place]
            spans.append(Span(len(expanded), len(expanded) + run.count, run.item, run.row))
            expanded += [tokens[place]] * run.count
            done = place + 1
        return Prompt([*expanded, *tokens[done:]], spans)

    def _tokens_without_media(self, conversation: Conversation) -> list[int]:
        opening = self.tokenizer.opening if conversation.add_special_tokens else ()
        with conversation.account.scratch():
            return [*opening, *self._encode(self.render(conversation), conversation.account)]

    def _encode(self, markup: str, account: Account) -> list[int]:
        with account.scratch(_TOKENIZER_BYTES_PER_CHARACTER * len(markup)) as keep:
            tokens = self.tokenizer.encode(markup)
            keep(_BYTES_PER_TOKEN * len(tokens))
        return tokens

    def _check_length(self, characters: int, field: str) -> None:
        if characters > self.budget.characters:
            amount = f"{characters:,} characters, and at most {self.budget.characters:,} are read (--max-prompt-chars)"
            raise prompt_too_long(self.budget.tokens, amount, field, characters=characters)

    def _check_media(self, conversation: Conversation) -> None:
        for part in conversation.media:
            if part.kind not in self.slots:
                fault = f"this model takes {' and '.join(['text', *self.slots])}, not {part.kind}"
                raise RequestError(". ".join(filter(None, (fault, self._lacks))), part.field)
        self.check_options(conversation.media_options)

    def check_options(self, options: Options) -> None:
        for key in options:
            if key not in self.media_options:
                known = ", ".join(self.media_options) or "none"
                raise RequestError(f"unknown option {str(key)[:40]!r}; this model has {known}", "mm_processor_kwargs")


def _reasoning_split_off(message: Message) -> Message:
    """Moves a think block from the text to `reasoning`. The template cannot, since the markers are escaped."""
    text = compact(message.parts)
    if message.role != "assistant" or message.reasoning or not isinstance(text, str) or "</think>" not in text:
        return message
    reasoning = text.partition("</think>")[0].rpartition("<think>")[2].strip("\n")
    return replace(message, reasoning=reasoning, content=text.rpartition("</think>")[2].lstrip("\n"))
