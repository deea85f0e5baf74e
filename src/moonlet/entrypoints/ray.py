"""A stage for Ray Data, which spreads a job over many machines. It needs `pip install 'moonlet[ray]'`."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from moonlet.common.errors import MoonletError
from moonlet.common.sampling import SamplingParams
from moonlet.entrypoints.offline.arguments import settings_of
from moonlet.entrypoints.offline.llm import LLM
from moonlet.entrypoints.offline.prompts import ChatOptions, Messages

if TYPE_CHECKING:
    from ray.data import Dataset

__all__ = ["chat"]

Row = dict[str, Any]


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
    """Adds the model's answer to each row, in the columns of `_columns`. `messages` makes a row's conversation.

    Each of the `workers` loads the model with `settings`, as `LLM` does, and takes a GPU for each rank.
    With `device="cpu"` it takes `threads` cores for each instead, by default one.
    """
    from ray.data import ActorPoolStrategy

    resolved = settings_of({"model": model, **settings})  # a mistake shows here, and not in every worker
    if sampling_params and sampling_params.n > 1:
        raise MoonletError("A row has one answer; for more, repeat the rows.")
    if resolved.device.device == "cpu":
        settings["threads"] = resolved.device.threads or 1  # or else every worker would take all of its machine's cores
        resources = {"num_cpus": settings["threads"] * resolved.parallel.all_ranks}
    else:
        resources = {"num_gpus": resolved.parallel.all_ranks}
    return dataset.map_batches(
        _Worker,
        fn_constructor_args=(model, settings, messages, sampling_params, chat_options or {}),
        batch_size=batch_size or resolved.all_seqs,
        # Two batches at a time, so that the engine stays full while the last rows of one end.
        compute=ActorPoolStrategy(size=workers, max_concurrent_calls_per_actor=2, enable_true_multi_threading=True),
        **resources,
    )


class _Worker:
    def __init__(
        self,
        model: str,
        settings: Mapping[str, Any],
        messages: Callable[[Row], Messages],
        params: SamplingParams | None,
        options: ChatOptions,
    ) -> None:
        self._llm, self._messages, self._params, self._options = LLM(model, **settings), messages, params, options

    def __call__(self, batch: Mapping[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
        rows = [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
        conversations = [*map(self._messages, rows)]
        outputs = self._llm.chat(conversations, self._params, False, return_exceptions=True, **self._options)
        added = [*map(_columns, outputs)]
        return {**batch, **{name: [row[name] for row in added] for name in added[0]}}


def _columns(output: Any) -> Row:
    """None is avoided: a block with nothing else in a column would have another schema than the rest."""
    reply = None if isinstance(output, MoonletError) else output.outputs[0].reply
    return {
        "generated_text": reply.text if reply else "",
        "reasoning": reply.reasoning if reply else "",
        "finish_reason": reply.finish_reason if reply else "error",
        "num_input_tokens": reply.usage.prompt_tokens if reply else 0,
        "num_generated_tokens": reply.usage.completion_tokens if reply else 0,
        "error": "" if reply else str(output),
    }
