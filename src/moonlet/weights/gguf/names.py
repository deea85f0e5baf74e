"""From the names of tensors in a GGUF file to the makers'."""

from collections.abc import Mapping

from gguf import GGMLQuantizationType

from moonlet.common.errors import LoadError
from moonlet.weights.gguf.header import Header
from moonlet.weights.gguf.tensors import View, Weights

Views = dict[str, View]
Names = dict[str, str]  # of modules, whose `.weight` and `.bias` follow them, or of single tensors


def views_of(header: Header) -> Views:
    views = {name: View.of(record) for name, record in header.records.items()}
    for name, record in header.records.items():
        if record.type == GGMLQuantizationType.NVFP4:
            module = name.removesuffix(".weight")
            if scale := views.pop(f"{module}.scale", None):
                views[name] = views[name].scaled(scale)
            views.pop(f"{module}.input_scale", None)  # for quantized activations
    return views


def numbered(stored: str, makers: str, count: int, block: Names) -> Names:
    return {f"{stored}.{n}.{own}": f"{makers}.{n}.{name}" for n in range(count) for own, name in block.items()}


def under(prefix: str, names: Names) -> Names:
    return {own: f"{prefix}.{name}" for own, name in names.items()}


def renamed(tensors: Mapping[str, Weights], names: Names) -> dict[str, Weights]:
    def makers(name: str) -> str:
        module, _, kind = name.rpartition(".")
        if name not in names and not (module in names and kind in ("weight", "bias")):
            raise LoadError(f"The GGUF file holds {name}, for which moonlet knows no place in this architecture.")
        return names.get(name) or f"{names[module]}.{kind}"

    return {makers(name): tensor for name, tensor in tensors.items()}
