"""A stage for Ray Data, which spreads a job over many machines. It needs `pip install 'ray[data]>=2.61'`."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from moonlet.common.errors import MoonletError
from moonlet.common.sampling import SamplingParams
from moonlet.entrypoints.offline.arguments import settings_of
from moonlet.entrypoints.offline.conversations import ChatOptions, Messages, check_chat_options
from moonlet.entrypoints.offline.llm import LLM

if TYPE_CHECKING:
    from ray.data import Dataset

__all__ = ["chat"]

Row = dict[str, Any]

# These are the values of a row that has failed. None is avoided, because a block with only None in a column would have
# another schema than the others.
_ADDED_COLUMNS: Row = {
    "generated_text": "",
    "reasoning": "",
    "finish_reason": "error",
    "num_input_tokens": 0,
    "num_generated_tokens": 0,
    "error": "",
}


def chat(
    dataset: "Dataset",
    model: str,
    messages: Callable[[Row], Messages],
    sampling_params: SamplingParams | None = None,
    *,
    workers: int = 1,
    batch_size: int | None = None,
    chat_options: ChatOptions | None = None,
    **settings: Any,
) -> "Dataset":
    """Adds the model's answer to each row, in the `_ADDED_COLUMNS`. `messages` makes a row's conversation.

    Each of the `workers` loads the model with `settings`, as `LLM` does, and takes a GPU for each rank.
    With `device="cpu"` it takes `threads` cores for each instead, by default one.
    """
    from ray.data import ActorPoolStrategy

    resolved = settings_of({"model": model, **settings})  # a mistake shows here, and not in every worker
    if sampling_params and sampling_params.n > 1:
        raise MoonletError("A row has one answer; for more, repeat the rows.")
    chat_options = chat_options or {}
    check_chat_options(chat_options)
    if chat_options.get("voice") is not None:
        raise MoonletError("A row has no column for speech, so chat_options cannot have a voice.")
    if resolved.device.device == "cpu":
        settings["threads"] = resolved.device.threads or 1  # or else every worker would take all of its machine's cores
        resources = {"num_cpus": settings["threads"] * resolved.parallel.all_ranks}
    else:
        resources = {"num_gpus": resolved.parallel.all_ranks}
    return dataset.map_batches(
        _ChatActor,
        fn_constructor_args=(model, settings, messages, sampling_params, chat_options),
        batch_size=batch_size or resolved.all_seqs,
        # An actor runs two batches at a time, so that the engine stays full while the last rows of one end.
        compute=ActorPoolStrategy(size=workers, max_concurrent_calls_per_actor=2, enable_true_multi_threading=True),
        **resources,
    )


class _ChatActor:
    def __init__(
        self,
        model: str,
        settings: Mapping[str, Any],
        messages: Callable[[Row], Messages],
        params: SamplingParams | None,
        options: ChatOptions,
    ) -> None:
        self._llm = LLM(model, **settings)
        self._messages = messages
        self._params = params
        self._options = options

    def __call__(self, batch: Mapping[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
        taken = batch.keys() & _ADDED_COLUMNS
        if taken:
            raise MoonletError(f"The dataset has a column {min(taken)!r}, which the answers would replace. Rename it.")
        rows = [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
        conversations = [self._messages(row) for row in rows]
        outputs = self._llm.chat(conversations, self._params, use_tqdm=False, return_exceptions=True, **self._options)
        added = [_columns(output) for output in outputs]
        return {**batch, **{name: [row[name] for row in added] for name in _ADDED_COLUMNS}}


def _columns(output: Any) -> Row:
    if isinstance(output, MoonletError):
        return _ADDED_COLUMNS | {"error": str(output)}
    reply = output.outputs[0].reply
    return {
        "generated_text": reply.text,
        "reasoning": reply.reasoning,
        "finish_reason": reply.finish_reason,
        "num_input_tokens": reply.usage.prompt_tokens,
        "num_generated_tokens": reply.usage.completion_tokens,
        "error": "",
    }
