"""Turns the inputs of one pooling request into prompts, in the way that the model was trained to read them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from moonlet.common.errors import RequestError, prompt_too_long
from moonlet.common.pooling import PoolingParams
from moonlet.engine.intake import Intake
from moonlet.inputs.account import Account
from moonlet.inputs.chat.conversation import Conversation, Media, Message
from moonlet.inputs.chat.markup import well_formed
from moonlet.inputs.pooling_prompt import PoolingPrompt
from moonlet.inputs.prompt import Prompt
from moonlet.models.pooling.spec import PoolingSpec
from moonlet.models.pooling.special_tokens import SpecialTokens
from moonlet.models.pooling.tokenizer import EncoderTokenizer
from moonlet.models.prompter import Prompter

Content = str | Sequence[str | Media]

_TOKENIZER_BYTES_PER_CHARACTER = 160
_BYTES_PER_TOKEN = 48  # in a text's list, and again in its prompt's
_CHARACTERS_AT_ONCE = 2**16
LACKS_PAIR_TEMPLATE = (
    'has no template for messages with the roles "query" and "document", without which its scores would mean nothing. '
    "Give its reranking template with --chat-template"
)
FOREIGN_TOKENS = (
    "These may come from another model's tokenizer: LangChain's OpenAIEmbeddings sends OpenAI's ids, unless it is "
    "given check_embedding_ctx_length=False"
)


class Pair(NamedTuple):
    query: Content
    document: Content


class PoolingModel(NamedTuple):
    """What all requests share."""

    spec: PoolingSpec
    prompter: Prompter
    intake: Intake
    special_tokens: SpecialTokens
    pairs_use_template: bool

    @property
    def max_length(self) -> int:
        return self.prompter.budget.tokens


class PoolingPromptWriter:
    """Text is cut between its special tokens, or inside its template, since the model needs those to be whole."""

    def __init__(
        self, model: PoolingModel, params: PoolingParams, tenant: str, account: Account, like: Conversation | None
    ) -> None:
        """`like` has the template variables and the media options for inputs that are no conversations."""
        self._like = like or Conversation([])
        self._model = model
        self._params = params
        self._tenant = tenant
        self._account = account
        self._tokens: dict[str, list[int]] = {}  # of the texts that were tokenized ahead
        self._last_query: Content | None = None
        self._last_shortened_query: Content = ""
        self._adds_special_tokens = params.add_special_tokens is not False
        self._truncates = params.truncate_prompt_tokens is not None
        self._limit = model.max_length
        if params.truncate_prompt_tokens is not None and params.truncate_prompt_tokens >= 0:
            self._limit = min(params.truncate_prompt_tokens, model.max_length)

    def tokenize_ahead(self, texts: Sequence[str], start: int, prompt: str) -> None:
        """An encoder's tokenizer is quicker on many texts at once, so this takes some from `start` on."""
        tokenizer = self._model.prompter.tokenizer
        if not isinstance(tokenizer, EncoderTokenizer) or prompt + texts[start] in self._tokens:
            return
        group = []
        characters = 0
        for index in range(start, len(texts)):
            characters += len(prompt) + len(texts[index]) + 1
            if characters > min(_CHARACTERS_AT_ONCE, self._model.prompter.budget.characters):
                break
            group.append(prompt + texts[index])
        with self._account.scratch(_TOKENIZER_BYTES_PER_CHARACTER * sum(map(len, group))):
            encoded = tokenizer.encode_all([well_formed(self._cased(text)) for text in group])
        self._tokens = dict(zip(group, encoded, strict=True))

    def content(self, content: Content, prompt: str) -> PoolingPrompt:
        """`prompt` is the checkpoint's or the caller's instruction, and may be empty."""
        model = self._model
        if (model.spec.uses_template and not model.pairs_use_template) or _has_media(content):
            return self.conversation(self._conversation_of([Message("user", content)]), prompt)
        opening = model.special_tokens.opening if self._adds_special_tokens else ()
        closing = model.special_tokens.closing if self._adds_special_tokens else ()
        [text] = self._fitted([self._encode(prompt + _joined(content))], len(opening) + len(closing))
        tokens = [*opening, *text, *closing]
        first_pooled = 0
        if prompt and not model.spec.pools_prompt:
            first_pooled = min(len(opening) + len(self._encode(prompt)), len(tokens) - 1)
        return self._checked(PoolingPrompt(Prompt(tokens), first_pooled=first_pooled))

    def token_ids(self, prompt: Prompt) -> PoolingPrompt:
        """They are taken as they are. If they have the model's special tokens around them, a cut keeps those."""
        tokens = list(prompt.tokens)
        try:
            self._model.intake.check_tokens(tokens, "")
        except RequestError as error:
            raise RequestError(f"{error.reason}. {FOREIGN_TOKENS}") from None
        if len(tokens) <= self._limit:
            return self._checked(PoolingPrompt(prompt))
        if prompt.spans and self._truncates:
            raise RequestError("a prompt with media cannot be truncated", "truncate_prompt_tokens")
        special = self._model.special_tokens
        start = len(special.opening) if tokens[: len(special.opening)] == special.opening else 0
        stop = len(tokens) - len(special.closing)
        if tokens[stop:] != special.closing:
            stop = len(tokens)
        [text] = self._fitted([tokens[start:stop]], len(tokens) - (stop - start))
        return self._checked(PoolingPrompt(Prompt([*tokens[:start], *text, *tokens[stop:]])))

    def pair(self, pair: Pair, prompt: str) -> PoolingPrompt:
        """Makes a cross-encoder's input."""
        model = self._model
        if self._is_written_out(pair):
            return self._written_pair(pair)
        if model.spec.answer_tokens and not model.pairs_use_template:
            raise RequestError(f"this model {LACKS_PAIR_TEMPLATE}", "model")
        if model.pairs_use_template:
            document = self.shortened(pair.document, self._params.max_tokens_per_doc)
            messages = [Message("query", self._shortened_query(pair.query)), Message("document", document)]
            return self.conversation(self._conversation_of(messages), prompt, default_special_tokens=False)

        media = next(Conversation([Message("user", content) for content in pair]).media, None)
        if media:
            raise RequestError(f"this model scores only text, not {media.kind}", media.field)
        special = model.special_tokens if self._adds_special_tokens else SpecialTokens()
        query = prompt + _joined(pair.query)
        self._tokens = {query: self._encode(query)}  # The next pair most likely has the same query.
        texts = [self._tokens[query], self._encode(_joined(pair.document))]
        limits = self._params.max_tokens_per_query, self._params.max_tokens_per_doc
        texts = [self._cut(tokens, limit or len(tokens)) for tokens, limit in zip(texts, limits, strict=True)]
        added = len(special.pair_opening) + len(special.pair_middle) + len(special.pair_closing)
        first, second = self._fitted(texts, added)
        second_start = None
        if special.middle_of_first_type is not None:
            second_start = len(special.pair_opening) + len(first) + special.middle_of_first_type
        tokens = [*special.pair_opening, *first, *special.pair_middle, *second, *special.pair_closing]
        return self._checked(PoolingPrompt(Prompt(tokens), second_start))

    def conversation(
        self, conversation: Conversation, prompt: str, default_special_tokens: bool = True
    ) -> PoolingPrompt:
        """The prompt is the system message, unless there is one."""
        adds_special_tokens = self._params.add_special_tokens
        if adds_special_tokens is None:
            adds_special_tokens = default_special_tokens
        messages = list(conversation.messages)
        if messages and messages[0].role == "system":
            if self._params.instruction or self._params.prompt_name:
                field = "instruction" if self._params.instruction else "prompt_name"
                raise RequestError("cannot be combined with a system message", field)
        elif prompt:
            messages.insert(0, Message("system", prompt))
        conversation = replace(
            conversation,
            messages=messages,
            add_special_tokens=adds_special_tokens,
            tenant=self._tenant,
            account=self._account,
        )
        conversation = self._model.intake.resolve(conversation)
        closing = self._model.special_tokens.closing if adds_special_tokens else ()
        while True:
            rendered = _followed_by(self._model.prompter.prompt(conversation), closing)
            excess = len(rendered.tokens) - self._limit
            if excess <= 0:
                return self._checked(PoolingPrompt(rendered))
            if not self._truncates:
                raise self._too_long(len(rendered.tokens))
            conversation = replace(conversation, messages=self._with_less_text(conversation.messages, excess))

    def shortened(self, content: Content, limit: int) -> Content:
        """Cuts the content's text to `limit` tokens in all, unless that is 0."""
        if not limit:
            return content
        [message] = self._with_text_cut([Message("user", content)], limit)
        return message.content

    def _shortened_query(self, query: Content) -> Content:
        """A long query is cut once, and not again for each of its documents."""
        if query is not self._last_query:
            self._last_query = query
            limit = self._params.max_tokens_per_query
            self._last_shortened_query = self.shortened(query, limit or (self._limit if self._truncates else 0))
        return self._last_shortened_query

    def _is_written_out(self, pair: Pair) -> bool:
        if not self._model.spec.takes_written_pairs or not all(isinstance(content, str) for content in pair):
            return False
        return _joined(pair.query).startswith(tuple(self._model.prompter.tokenizer.control))

    def _written_pair(self, pair: Pair) -> PoolingPrompt:
        """Nothing says where the caller's template ends and its texts begin, so they cannot be cut or added to."""
        for name in "instruction", "prompt_name", "max_tokens_per_query", "max_tokens_per_doc":
            if getattr(self._params, name):
                raise RequestError("cannot be combined with a query that has the template written out", name)
        tokens = self._encode(_joined(pair.query) + _joined(pair.document))
        if len(tokens) > self._limit:
            amount = f"{len(tokens)} tokens, and cannot be cut, since it has the template written out"
            raise prompt_too_long(self._limit, amount, "", tokens=len(tokens))
        return self._checked(PoolingPrompt(Prompt(tokens)))

    def _conversation_of(self, messages: list[Message]) -> Conversation:
        add_generation_prompt = self._model.spec.add_generation_prompt or bool(self._model.spec.answer_tokens)
        return replace(self._like, messages=messages, add_generation_prompt=add_generation_prompt)

    def _with_less_text(self, messages: Sequence[Message], excess: int) -> list[Message]:
        room = sum(len(tokens) for tokens in self._texts(messages)) - excess
        if room <= 0:
            field = "truncate_prompt_tokens"
            raise RequestError(f"cannot be met, since the template and the media fill the {self._limit} tokens", field)
        return self._with_text_cut(messages, room)

    def _texts(self, messages: Sequence[Message]) -> list[list[int]]:
        """Returns the tokens of every text that may be cut, which an instruction may not."""
        parts = (part for message in messages if message.role != "system" for part in message.parts)
        return [
            self._encode(self._model.prompter.escape(part), escaped=True) for part in parts if isinstance(part, str)
        ]

    def _with_text_cut(self, messages: Sequence[Message], room: int) -> list[Message]:
        texts = self._texts(messages)
        cuts = iter(zip(texts, _shares([len(tokens) for tokens in texts], room), strict=True))

        def cut(part: str | Media) -> str | Media:
            if isinstance(part, Media):
                return part
            tokens, share = next(cuts)
            if share == len(tokens):
                return part
            # A token may hold only a part of a character.
            return self._model.prompter.tokenizer.decode(self._cut(tokens, share)).strip("\ufffd")

        def cut_message(message: Message) -> Message:
            parts = [cut(part) for part in message.parts]
            return replace(message, content=_joined(parts) if isinstance(message.content, str) else parts)

        return [message if message.role == "system" else cut_message(message) for message in messages]

    def _encode(self, text: str, escaped: bool = False) -> list[int]:
        prompter = self._model.prompter
        if text in self._tokens:
            return self._tokens[text]
        budget = prompter.budget
        if len(text) > budget.characters:
            amount = f"{len(text):,} characters, and at most {budget.characters:,} are read (--max-prompt-chars)"
            raise prompt_too_long(budget.tokens, amount, "", characters=len(text))
        with self._account.scratch(_TOKENIZER_BYTES_PER_CHARACTER * len(text)):
            if isinstance(prompter.tokenizer, EncoderTokenizer) and not escaped:
                tokens = prompter.tokenizer.encode_text(well_formed(self._cased(text)))
            else:
                tokens = prompter.tokenizer.encode(text if escaped else well_formed(self._cased(text)))
        return tokens

    def _cased(self, text: str) -> str:
        return text.lower() if self._model.spec.lower_case else text

    def _fitted(self, texts: list[list[int]], added: int) -> list[list[int]]:
        """Cuts the texts, if the request allows it, so that they fit with `added` special tokens."""
        total = added + sum(map(len, texts))
        if total <= self._limit:
            return texts
        if not self._truncates:
            raise self._too_long(total)
        if self._limit <= added:
            raise RequestError("would leave nothing of the text", "truncate_prompt_tokens")
        return list(map(self._cut, texts, _shares([len(tokens) for tokens in texts], self._limit - added)))

    def _cut(self, tokens: list[int], count: int) -> list[int]:
        if self._params.truncation_side == "left":
            return tokens[max(0, len(tokens) - count) :]
        return tokens[:count]

    def _checked(self, pooling_prompt: PoolingPrompt) -> PoolingPrompt:
        tokens = pooling_prompt.prompt.tokens
        if not tokens:
            raise RequestError("is empty")
        self._model.intake.check_tokens(tokens, "")
        self._account.take(_BYTES_PER_TOKEN * len(tokens))
        return pooling_prompt

    def _too_long(self, tokens: int) -> RequestError:
        amount = f"{tokens} tokens. Shorten it, or set truncate_prompt_tokens to -1 to have it cut"
        return prompt_too_long(self._model.max_length, amount, "", tokens=tokens)


def _shares(lengths: Sequence[int], room: int) -> list[int]:
    """Divides `room` among texts of these lengths. The longest lose tokens first, as in the `tokenizers` library."""
    shares = list(lengths)
    shortest_first = sorted(range(len(lengths)), key=lengths.__getitem__)
    for done, index in enumerate(shortest_first):
        shares[index] = min(lengths[index], room // (len(lengths) - done))
        room -= shares[index]
    return shares


def _followed_by(prompt: Prompt, closing: Sequence[int]) -> Prompt:
    positions = prompt.positions
    if positions is not None and closing:
        following = positions.max() + 1 + np.arange(len(closing), dtype=positions.dtype)
        positions = np.concatenate((positions, np.repeat(following[:, None], positions.shape[1], axis=1)))
    return replace(prompt, tokens=[*prompt.tokens, *closing], positions=positions)


def _has_media(content: Content) -> bool:
    return not isinstance(content, str) and any(isinstance(part, Media) for part in content)


def _joined(content: Content) -> str:
    return content if isinstance(content, str) else "\n".join(part for part in content if isinstance(part, str))
