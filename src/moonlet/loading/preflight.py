"""What comes before loading, on the caller's thread."""

from collections.abc import Iterator
from contextlib import contextmanager

from moonlet.distributed.process_rank import ProcessRank
from moonlet.loading.hardware import Hardware, device_of
from moonlet.loading.memory_plan import DoesNotFit
from moonlet.loading.model_spec import ModelSpec
from moonlet.loading.planner import Layout
from moonlet.weights.policy import Policy


@contextmanager
def preflight(spec: ModelSpec, process: ProcessRank) -> Iterator[None]:
    """Refuse what cannot work before the long waits, and download here, where Ctrl-C can interrupt it.

    If the model does not fit, now or in the block, the error says what would.
    """
    layout = Layout(spec, Hardware.of(device_of(spec.settings, process.slot, process.slots)))
    try:
        if spec.settings.parallel.all_ranks > 1:
            spec.estimate(Policy())  # raises if the model cannot be split so
        if spec.settings.model.load_format != "dummy" and spec.checkpoint.lacks_download:
            layout.memory()
            spec.checkpoint.shards()
        yield
    except DoesNotFit as error:
        raise layout.advised(error) from None
