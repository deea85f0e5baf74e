"""Turns the Hub client's errors into one sentence that has the Hub's reason and a remedy."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from huggingface_hub import errors

from moonlet.common.errors import LoadError
from moonlet.weights.hub.cache import Repository

_LONGEST_REASON = 300


class HubRefusal(LoadError):
    """The Hub was reached, and answered with an error."""


@contextmanager
def explained(repository: Repository) -> Iterator[None]:
    try:
        yield
    except LoadError:
        raise
    except Exception as error:  # the client passes on the errors of its HTTP and Xet libraries as they are
        refusal = http_error_behind(error)
        if refusal:
            raise HubRefusal(_describe_refusal(refusal, repository)) from None
        raise LoadError(_describe_failure(error, repository)) from None


def http_error_behind(error: BaseException | None) -> errors.HfHubHTTPError | None:
    """The client reports some of the Hub's answers as a file that is missing from its cache, with the real cause."""
    while error is not None and not isinstance(error, errors.HfHubHTTPError):
        error = error.__cause__
    return error


def _describe_refusal(error: errors.HfHubHTTPError, repository: Repository) -> str:
    name = repository.name
    status = error.response.status_code
    reason = " ".join((error.server_message or "").split())[:_LONGEST_REASON].rstrip(".")
    hub_says = f" The Hub says: {reason}." if reason else ""

    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated: accept its terms on huggingface.co, then set HF_TOKEN.{hub_says}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {repository.revision or 'main'}.{hub_says}"
    if status == HTTPStatus.UNAUTHORIZED and "authorization" in error.response.request.headers:
        return f"The Hub refused the token for {name}; renew or unset HF_TOKEN, or run `hf auth login`.{hub_says}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return _not_found(name) + hub_says

    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        remedy = "; set HF_TOKEN to a token that may read it"
    elif status == HTTPStatus.TOO_MANY_REQUESTS:
        remedy = "; try again later, or set HF_TOKEN for a higher limit"
    elif status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        remedy = "; try again later"
    else:
        remedy = ""
    answer = f"{status} {error.response.reason_phrase}".strip()
    return f"Cannot download {name}: the Hub answered {answer}{remedy}.{hub_says}"


def _describe_failure(error: Exception, repository: Repository) -> str:
    name = repository.name
    folder = repository.folder.parent
    code = getattr(error, "errno", None)
    cause = getattr(error, "strerror", None) or str(error.__cause__ or error).strip().partition("\n")[0]

    if isinstance(error, errors.HFValidationError):
        return _not_found(name)
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{name} is not on this disk in full, and HF_HUB_OFFLINE forbids downloading it."
    if code in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
        return f"The disk of {folder} is too full for {name} ({cause}); free some, or set --download-dir."
    if code in (errno.EACCES, errno.EROFS):
        return f"Cannot download {name} to {folder} ({cause}); set --download-dir."
    return f"Cannot download {name} ({cause.rstrip('.')}); check the name and the network."


def _not_found(name: str) -> str:
    return f"{name} is neither a folder nor a model on the Hugging Face Hub; if it is private, set HF_TOKEN."
