"""What a request to a pooling model asks for, and what it gets. Such a model gives vectors and scores, not text."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from moonlet.common.errors import RequestError

if TYPE_CHECKING:
    from numpy.typing import NDArray

PoolingTask = Literal["embed", "classify", "score", "token_embed", "token_classify"]
Task = Literal["generate"] | PoolingTask

_MINIMUMS = {"dimensions": 1, "truncate_prompt_tokens": -1, "max_tokens_per_query": 0, "max_tokens_per_doc": 0}


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """A field that is None takes its value from the checkpoint."""

    task: PoolingTask | None = None
    dimensions: int | None = None  # An embedding is cut to this many values before it is normalized.
    use_activation: bool | None = None  # Whether embeddings are normalized, and logits go through their activation.

    truncate_prompt_tokens: int | None = None  # With -1, an input is cut to the model's limit.
    truncation_side: Literal["left", "right"] | None = None  # By default the end is cut off.
    max_tokens_per_query: int = 0  # These two cut the halves of a pair. With 0 they do not.
    max_tokens_per_doc: int = 0
    add_special_tokens: bool | None = None

    prompt_name: str | None = None  # One of the checkpoint's prompts, such as "query".
    instruction: str | None = None  # A prompt of the caller's own.
    priority: int = 0
    cache_salt: str = ""

    def __post_init__(self) -> None:
        if self.task is not None and self.task not in get_args(PoolingTask):
            raise RequestError(f"must be one of {', '.join(get_args(PoolingTask))}", "task")
        for name, minimum in _MINIMUMS.items():
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < minimum):
                raise RequestError(f"must be a whole number of at least {minimum}", name)
        if self.truncation_side not in (None, "left", "right"):
            raise RequestError("must be left or right", "truncation_side")
        if self.prompt_name is not None and self.instruction is not None:
            raise RequestError("cannot be combined with prompt_name", "instruction")


class PooledOutput(NamedTuple):
    """The result for one input."""

    data: "NDArray[Any]"  # float32 [values], or [tokens, values] for the two token tasks. A score is one value.
    token_ids: list[int]
    cached_tokens: int

    @property
    def tokens(self) -> int:
        return len(self.token_ids)
