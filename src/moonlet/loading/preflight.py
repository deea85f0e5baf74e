"""The checks and the download that come before loading, on the caller's thread."""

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
    """Refuses what cannot work before the long waits, and downloads here, where Ctrl-C can interrupt it.

    If the model turns out not to fit, here or in the block, the error says which flags would help.
    """
    device = device_of(spec.settings, process.slot, process.slots)
    layout = Layout(spec, Hardware.of(device))
    try:
        if spec.settings.parallel.all_ranks > 1:
            spec.estimate(Policy())  # this raises if the model cannot be split as asked
        layout.check_quantization()
        if not spec.has_dummy_weights:
            if spec.checkpoint.needs_download:
                layout.memory()  # this raises if the download would be in vain
                spec.checkpoint.shards()
            if spec.draft:
                spec.draft.shards()
        yield
    except DoesNotFit as error:
        raise layout.with_advice(error) from None
