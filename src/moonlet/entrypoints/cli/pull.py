"""`moonlet pull`."""

from moonlet.common.errors import LoadError
from moonlet.entrypoints.cli.commands import PullOptions
from moonlet.entrypoints.cli.launch import LaunchLine
from moonlet.loading.download import download
from moonlet.loading.model_spec import ModelSpec
from moonlet.weights.other_apps.ollama import find_ollama_model, without_ollama_affixes
from moonlet.weights.units import size


def run(launch: LaunchLine[PullOptions]) -> None:
    name = launch.settings.model.model
    if not find_ollama_model(name):
        name = without_ollama_affixes(name)
    try:
        spec = ModelSpec.of(launch.settings.with_flags(model=name))
    except LoadError as error:
        if "/" in name:
            raise
        raise LoadError(f"{error} moonlet downloads from the Hugging Face Hub, not from Ollama's library.") from None
    download(spec)
    weight_bytes = sum(path.stat().st_size for path in spec.checkpoint.shards())
    print(f"{name} is on this disk, with {size(weight_bytes)} of weights.")
