"""The configs of the quantizing tools. A format that we lack is refused here by name, before its download."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch

from moonlet.common.errors import LoadError
from moonlet.kernels.formats import ROW, WeightFormat
from moonlet.weights.checkpoint import Config
from moonlet.weights.readers.fp4 import MXFP4, NVFP4
from moonlet.weights.readers.scheme import Scheme

_BITS = 2, 3, 4, 5, 6, 8
_FP8 = WeightFormat(8, torch.float32, ROW, fp8=True)
_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision", "dense"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_MODELOPT_FORMATS = {
    **dict.fromkeys(("NVFP4", "NVFP4_AWQ", "W4A16_NVFP4"), NVFP4),
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), _FP8),
    "FP8_PB_WO": replace(_FP8, group_size=128),
}


def scheme_of(quantization: Config) -> Scheme:
    if not quantization:
        return Scheme()
    method = str(quantization.get("quant_method") or "modelopt" * ("quant_algo" in quantization)).lower()
    method = {"intel/auto-round": "auto-round", "auto_round": "auto-round"}.get(method, method)
    _require(method in _METHODS, f"quantized as {method or 'an unnamed format'}")
    return replace(_METHODS[method](quantization), method=method)


def _require(supported: object, otherwise: str) -> None:
    if not supported:
        raise LoadError(
            f"This checkpoint is {otherwise}, which moonlet does not read. It reads GGUF, GPTQ, AWQ, AutoRound, "
            "and the integer, FP8, NVFP4 and MXFP4 formats of compressed-tensors, ModelOpt and Quark."
        )


def _integers(config: Config, overrides: Iterable[object] = ()) -> Scheme:
    """The keys that GPTQ, AWQ and AutoRound share. `overrides` hold them again, for some modules."""
    bits, size = (
        config.get("bits") or config.get("w_bit", 4),
        config.get("group_size") or config.get("q_group_size", 128),
    )
    _require(bits in _BITS, f"quantized to {bits} bits")
    every = [config | {"group_size": size} | each for each in ({}, *overrides) if isinstance(each, dict)]
    symmetric = all(each.get("sym") for each in every)
    return Scheme(
        group_sizes=_sizes(each["group_size"] for each in every),
        symmetric=symmetric,
        format=WeightFormat(bits, torch.float16, max(size, ROW), offsets=None if symmetric else "zero"),
        left_alone=_containing(config.get("modules_to_not_convert")),
    )


def _gptq(config: Config) -> Scheme:
    format = "marlin" if config.get("is_marlin_format") else config.get("checkpoint_format") or config.get("format")
    version = {"gptq": 1, "gptq_v2": 2}.get(str(format or "gptq").lower())
    _require(version, f"GPTQ in the format {format}")
    dynamic = config.get("dynamic") or {}
    every = [config | each for each in dynamic.values() if isinstance(each, dict)] + [config]
    return replace(
        _integers(config, dynamic.values()),
        gptq_version=version,
        desc_act=any(each.get("desc_act", True) and not each.get("static_groups") for each in every),
        left_alone=tuple(pattern[2:] for pattern in dynamic if pattern.startswith("-:")),
    )


def _awq(config: Config) -> Scheme:
    version = str(config.get("version") or config.get("format") or "gemm").lower()
    _require(version == "gemm", f"AWQ in the layout {version}")
    scheme = _integers(config)
    _require(scheme.format and scheme.format.bits == 4, "AWQ of other than 4 bits")
    return scheme


def _auto_round(config: Config) -> Scheme:
    packing = config.get("packing_format") or config.get("backend") or "auto_round:auto_gptq"
    _require("mlx" not in packing, f"AutoRound in the packing {packing}")
    _require(not (config.get("rotation_config") or config.get("hadamard_config")), "AutoRound with rotations")
    scheme = _integers(config, (config.get("extra_config") or {}).values())
    blocks = config.get("block_name_to_quantize") or ""
    names = blocks.split(",") if isinstance(blocks, str) else map(str, blocks)
    return replace(
        scheme,
        gptq_version=1 if "gptq" in packing and "gptqmodel" not in packing else 2,
        format={"mx_fp": MXFP4, "nv_fp": NVFP4}.get(str(config.get("data_type"))[:5], scheme.format),
        left_alone=(f"(?!{'|'.join(map(re.escape, names))})",),
    )


def _compressed_tensors(config: Config) -> Scheme:
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    _require(sparsity == "dense", f"compressed-tensors with the sparse format {sparsity}")
    # A rotation that has been folded into the weights needs nothing more.
    for transform in ((config.get("transform_config") or {}).get("config_groups") or {}).values():
        places = {each.get("location") for each in transform.get("apply", ())}
        _require(places <= {"weight_input", "weight_output"}, "compressed-tensors with transforms of activations")
    groups = [group for group in (config.get("config_groups") or {}).values() if group.get("weights")]
    for format in (group.get("format") or config.get("format") for group in groups):
        _require(format in _COMPRESSED_FORMATS, f"compressed-tensors in the format {format}")
    every = [group["weights"] for group in groups]
    formats = [_compressed_format(weights) for weights in every]
    return Scheme(
        group_sizes=_sizes(format.group_size for format in formats),
        block_rows=next((each["block_structure"][0] for each in every if each.get("block_structure")), 128),
        format=min(formats, key=lambda format: format.bits, default=None),  # that of the experts, if they differ
        left_alone=tuple(n[3:] if n.startswith("re:") else f"{re.escape(n)}$" for n in config.get("ignore") or ()),
    )


def _compressed_format(weights: Config) -> WeightFormat:
    kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
    _require(bits in {"int": _BITS, "float": (4, 8)}.get(kind, ()), f"compressed-tensors with {kind}{bits} weights")
    size = max((weights.get("block_structure") or [weights.get("group_size") or ROW])[-1], ROW)
    if kind == "float":
        return replace(_FP8, group_size=size) if bits == 8 else NVFP4 if size == 16 else MXFP4
    return WeightFormat(bits, group_size=size, offsets=None if weights.get("symmetric", True) else "zero")


def _fp8(config: Config) -> Scheme:
    rows, size = config.get("weight_block_size") or (1, ROW)
    return Scheme(
        group_sizes=_sizes([size]),
        block_rows=rows,
        format=replace(_FP8, group_size=size),
        left_alone=_containing(config.get("modules_to_not_convert") or config.get("ignored_layers")),
    )


def _modelopt(config: Config) -> Scheme:
    layers = (config.get("quantized_layers") or {}).values() or [config]
    algorithms = sorted({str(layer["quant_algo"]).upper() for layer in layers if layer.get("quant_algo")})
    for algorithm in algorithms:
        _require(algorithm in _MODELOPT_FORMATS, f"ModelOpt's {algorithm}")
    return Scheme(
        group_sizes=_sizes([128]),
        format=min((_MODELOPT_FORMATS[name] for name in algorithms), key=lambda format: format.bits, default=None),
        left_alone=_globs(config.get("ignore") or config.get("exclude_modules")),
    )


def _quark(config: Config) -> Scheme:
    formats = []
    for layer in (config.get("global_quant_config") or {}, *(config.get("layer_quant_config") or {}).values()):
        if weight := layer.get("weight"):
            kind = weight.get("dtype") if isinstance(weight, dict) else "quantization in stages"
            _require(kind in ("fp4", "fp8_e4m3"), f"Quark's {kind}")
            formats.append(MXFP4 if kind == "fp4" else _FP8)
    return Scheme(group_sizes=_sizes([128]), format=next(iter(formats), None), left_alone=_globs(config.get("exclude")))


def _sizes(sizes: Iterable[object]) -> frozenset[int]:
    return frozenset(size for size in sizes if isinstance(size, int) and size > 0)


def _containing(names: Iterable[str] | None) -> tuple[str, ...]:
    return tuple(rf"(.*\.)?{re.escape(name)}(\.|$)" for name in names or ())


def _globs(globs: Iterable[str] | None) -> tuple[str, ...]:
    return tuple(map(fnmatch.translate, globs or ()))


_METHODS: dict[str, Callable[[Config], Scheme]] = {
    "auto-round": _auto_round,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "quark": _quark,
}
