"""Brings a model onto this disk in full, so that it can later be loaded without the Hub."""

from moonlet.inputs.media.reader import MediaReader
from moonlet.loading.model_spec import ModelSpec
from moonlet.weights.lora.opening import open_adapter
from moonlet.weights.policy import Policy


def download(spec: ModelSpec) -> None:
    """What moonlet could not run is refused before any weight is fetched."""
    config = spec.settings.model
    for path in spec.settings.lora.modules.values():
        open_adapter(path, None, config.download_dir, config.local_files_only)
    if spec.has_dummy_weights:
        return
    checkpoints = [checkpoint for checkpoint in (spec.checkpoint, spec.draft) if checkpoint]
    if any(checkpoint.needs_download for checkpoint in checkpoints):
        spec.estimate(Policy())
        spec.prompter(MediaReader(spec.settings.media, trusted=False))
    for checkpoint in checkpoints:
        checkpoint.shards()
        checkpoint.files.mark_served()
