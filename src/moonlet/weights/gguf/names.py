"""Maps the names of a GGUF file's tensors to those in the original checkpoint."""

from collections.abc import Mapping

from gguf import GGMLQuantizationType

from moonlet.common.errors import LoadError
from moonlet.weights.gguf.header import Header
from moonlet.weights.gguf.tensors import GgufTensor, View

Views = dict[str, View]
Names = dict[str, str]  # from GGUF's name to the original one, for a single tensor or for a module


def views_of(header: Header) -> Views:
    """NVFP4 keeps a second scale in a tensor of its own, which is folded into its matrix here."""
    views = {name: View.of(record) for name, record in header.records.items()}
    for name, record in header.records.items():
        if record.type == GGMLQuantizationType.NVFP4:
            module = name.removesuffix(".weight")
            if scale := views.pop(f"{module}.scale", None):
                views[name] = views[name].scaled(scale)
            views.pop(f"{module}.input_scale", None)  # this is for quantized activations
    return views


def numbered(gguf_prefix: str, original_prefix: str, count: int, block: Names) -> Names:
    """Repeats one block's names for `count` layers."""
    return {
        f"{gguf_prefix}.{layer}.{gguf_name}": f"{original_prefix}.{layer}.{original_name}"
        for layer in range(count)
        for gguf_name, original_name in block.items()
    }


def under(prefix: str, names: Names) -> Names:
    return {gguf_name: f"{prefix}.{original_name}" for gguf_name, original_name in names.items()}


def renamed(tensors: Mapping[str, GgufTensor], names: Names) -> dict[str, GgufTensor]:
    return {_original_name(name, names): tensor for name, tensor in tensors.items()}


def _original_name(name: str, names: Names) -> str:
    if name in names:
        return names[name]
    module, _, kind = name.rpartition(".")
    if module in names and kind in ("weight", "bias"):
        return f"{names[module]}.{kind}"
    raise LoadError(f"The GGUF file holds {name}, for which moonlet knows no place in this architecture.")
