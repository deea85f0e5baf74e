"""The errors that moonlet raises on purpose. Each message is written for the person who reads it."""


class MoonletError(Exception):
    """Base of every error below."""


class LoadError(MoonletError):
    """The model cannot be started with these files, settings or hardware."""


class RequestError(MoonletError, ValueError):
    """The request is at fault. `field` names where, as in `messages[0].content[1]`."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.field = field

    def at(self, field: str) -> "RequestError":
        """This error with a field, for code that knows where the faulty value came from."""
        return self if self.field else type(self)(str(self), field)


class PromptTooLarge(RequestError):
    """A conversation might fit without its oldest turns."""


class EngineError(MoonletError):
    """A valid request could not be completed."""


class RankError(EngineError):
    """A process of a split model died, hung or lost step. No request can be completed after that."""


def prompt_too_long(context: int, amount: str, field: str) -> RequestError:
    """Agents recognise this wording, and shorten their history when they see it."""
    return PromptTooLarge(
        f"This model's maximum context length is {context} tokens. However, the prompt has {amount}.", field
    )
