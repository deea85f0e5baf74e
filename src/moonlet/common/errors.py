"""The errors that moonlet raises on purpose. Each message is written for the person who reads it."""

import copy

# English text has about four characters to a token.
_CHARACTERS_PER_TOKEN = 4


class MoonletError(Exception):
    """The base of every error below."""


class LoadError(MoonletError):
    """The model cannot be started with these files, settings or hardware."""


class RequestError(MoonletError, ValueError):
    """The request is at fault. `field` names where, as in `messages[0].content[1]`.

    `detail` is for text that may quote the prompt, such as a template's or a parser's own message. The client is shown
    it after the `reason`, and the server's log is not.
    """

    def __init__(self, reason: str, field: str | None = None, detail: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.field = field
        self.detail = detail

    def __str__(self) -> str:
        return ": ".join(part for part in (self.field, self.reason, self.detail) if part)

    def at(self, field: str) -> "RequestError":
        """Return this error with a field, unless it has one. It is for code that knows where the value came from."""
        return self if self.field else self.with_field(field)

    def with_field(self, field: str | None) -> "RequestError":
        error = copy.copy(self)
        error.field = field
        return error


class PromptTooLarge(RequestError):
    """The prompt is past a limit, and might be within it without its oldest turns."""


class ContextLengthError(PromptTooLarge):
    """The prompt does not fit the model's context. Agents shorten their history when they recognise this error."""

    context_length = 0
    prompt_tokens = 0  # a lower bound or an estimate, if the prompt was refused before all of it was tokenized


class EngineError(MoonletError):
    """A valid request could not be completed."""


class RankError(EngineError):
    """A process of a split model died, hung or lost step. No request can be completed after that."""


def prompt_too_long(context: int, amount: str, field: str, *, tokens: int = 0, characters: int = 0) -> RequestError:
    """`amount` says in words how long the prompt is. Give its `tokens`, or its `characters` if it was not tokenized."""
    reason = f"This model's maximum context length is {context} tokens. However, the prompt has {amount}."
    error = ContextLengthError(reason, field)
    error.context_length = context
    error.prompt_tokens = tokens or max(context + 1, characters // _CHARACTERS_PER_TOKEN)
    return error
