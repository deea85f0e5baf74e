"""Quantized copies of matrices and of checkpoints, each with the weights that it stands for.

compressed-tensors packs and unpacks its own formats. The others are packed here bit by bit, from their descriptions.
"""

import json
import shutil
from collections.abc import Callable
from typing import NamedTuple

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

from moonlet.config.engine import EngineConfig
from moonlet.kernels.interface import EXACT
from moonlet.kernels.reference import Reference
from moonlet.loading.model_spec import ModelSpec
from moonlet.weights.loader import Loader
from moonlet.weights.opening import open_checkpoint
from moonlet.weights.policy import Policy

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


class Format(NamedTuple):
    config: dict
    quantize: Callable  # a float32 matrix -> its tensors by their last names, and the weights that they stand for


def _by_group(weight, groups, reduce):
    """`groups` has the group of each input."""
    return torch.stack([reduce(weight[:, groups == group], 1) for group in range(groups.max() + 1)], 1)


def _groups(weight, size):
    return torch.arange(weight.shape[1]) // (size if size > 0 else weight.shape[1])


def _words(codes, bits):
    stream = (codes.long()[..., None] >> torch.arange(bits) & 1).flatten(1)
    stream = torch.nn.functional.pad(stream, (0, -stream.shape[1] % 32))
    return (stream.unflatten(1, (-1, 32)) << torch.arange(32)).sum(-1).to(torch.uint32).view(torch.int32)


def _integers(weight, bits, groups, symmetric):
    """Like AutoRound's, about half the symmetric scales are negative."""
    low, high = _by_group(weight, groups, torch.amin), _by_group(weight, groups, torch.amax)
    middle, top = 2 ** (bits - 1), 2**bits - 1
    scales = (torch.where(-low > high, -low, -high) / middle if symmetric else (high - low) / top).half()
    zeros = torch.full_like(low, middle) if symmetric else (-low / scales).round().clamp(0, top)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups].float()


def gptq(bits=4, size=32, sym=False, desc_act=False, version=1, g_idx=True):
    def quantize(weight):
        groups = _groups(weight, size)[torch.randperm(weight.shape[1]) if desc_act else ...]
        codes, scales, zeros, exact = _integers(weight, bits, groups, sym)
        tensors = {
            "qweight": _words(codes, bits).T,
            "qzeros": _words(zeros.T - int(version == 1), bits),
            "scales": scales.T,
        }
        return tensors | ({"g_idx": groups.int()} if g_idx else {}), exact

    config = {"quant_method": "gptq", "bits": bits, "group_size": size, "sym": sym, "desc_act": desc_act}
    return Format(config | {"checkpoint_format": "gptq" if version == 1 else "gptq_v2"}, quantize)


def awq(size=32, sym=False):
    def shuffled(codes):
        return _words(codes.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def quantize(weight):
        codes, scales, zeros, exact = _integers(weight, 4, _groups(weight, size), sym)
        return {"qweight": shuffled(codes), "qzeros": shuffled(zeros), "scales": scales.T}, exact

    return Format({"quant_method": "awq", "bits": 4, "group_size": size, "version": "GEMM"}, quantize)


def auto_round(packing, layout, sym):
    config = {"quant_method": "auto-round", "packing_format": packing, "bits": 4, "group_size": 32, "sym": sym}
    return Format(config, layout.quantize)


def compressed(format, **weights):
    group = {"targets": ["Linear"], "weights": weights}
    scheme, compressor = QuantizationScheme(**group), BaseCompressor.get_value_from_registry(format)

    def quantize(weight):
        rows, size = weights.get("block_structure") or (1, weights.get("group_size") or weight.shape[1])
        blocks = weight.unflatten(1, (-1, size)).unflatten(0, (-1, rows))
        low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
        if weights["strategy"] == "tensor":
            low, high = low.min()[None], high.max()[None]
        state = {"weight": weight}
        if weights["strategy"] == "tensor_group":
            state["weight_global_scale"] = generate_gparam(low.min(), high.max())
        scales, zeros = calculate_qparams(low, high, scheme.weights, state.get("weight_global_scale"))
        tensors = compressor.compress(state | {"weight_scale": scales, "weight_zero_point": zeros}, scheme)
        return tensors, compressor.decompress(tensors, scheme)["weight"].float()

    return Format({"quant_method": "compressed-tensors", "format": format, "config_groups": {"g": group}}, quantize)


def _fp4(scaled):
    sizes = (scaled.abs()[..., None] - E2M1).abs().argmin(-1)
    codes = (sizes + 8 * (scaled < 0)).to(torch.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4, E2M1[sizes] * scaled.sign()


def _nvfp4(weight):
    groups, overall = _groups(weight, 16), weight.abs().max() / (6 * 448)
    scales = (_by_group(weight.abs(), groups, torch.amax) / 6 / overall).to(FP8)
    packed, levels = _fp4(weight / (factors := scales.float()[:, groups] * overall))
    tensors = {"weight": packed, "weight_scale": scales, "weight_scale_2": overall, "input_scale": torch.tensor(0.1)}
    return tensors, levels * factors


def _mxfp4(weight):
    groups = _groups(weight, 32)
    powers = _by_group(weight.abs(), groups, torch.amax).log2().floor() - 2
    packed, levels = _fp4(weight / 2 ** powers[:, groups])
    return {"weight": packed, "weight_scale": (powers + 127).to(torch.uint8)}, levels * 2 ** powers[:, groups]


def fp8_blocks(weight, rows, columns):
    """The values, the scales and the weights. Blocks at the edges may be short."""
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0] / 448
    factors = scales[torch.arange(len(weight)) // rows][:, torch.arange(weight.shape[1]) // columns]
    values = (weight / factors).to(FP8)
    return values, scales, values.float() * factors


def fp8(config, block=None, store=lambda scales: {"weight_scale_inv": scales}):
    def quantize(weight):
        values, scales, exact = fp8_blocks(weight, *(block or weight.shape))
        return {"weight": values} | store(scales), exact

    return Format(config, quantize)


def _modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


_QUARK = {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4", "scale_format": "e8m0"}}}
_BLOCKS = {"quant_method": "fp8", "weight_block_size": [64, 64]}
_FLOAT8 = {"num_bits": 8, "type": "float"}
_FLOAT4 = {"num_bits": 4, "type": "float"}

FORMATS = {
    "gptq": gptq(sym=True),
    "gptq 64": gptq(size=64),
    "gptq row": gptq(size=-1, desc_act=True),
    "gptq v2": gptq(version=2),
    "gptq desc_act": gptq(desc_act=True),
    **{f"gptq {bits} bits": gptq(bits, 64) for bits in (2, 3, 8)},
    "gptq 3 bits desc_act": gptq(3, 64, sym=True, desc_act=True),
    "awq": awq(),
    "awq 64": awq(64),
    "auto_gptq": auto_round("auto_round:auto_gptq", gptq(sym=True, g_idx=False), True),
    "auto_awq": auto_round("auto_round:auto_awq", awq(sym=True), True),
    "auto_round": auto_round("auto_round", gptq(version=2, g_idx=False), False),
    "gptqmodel": auto_round("auto_round:gptqmodel", gptq(version=2), False),
    "pack int4": compressed("pack-quantized", num_bits=4, strategy="group", group_size=32),
    "pack asymmetric": compressed("pack-quantized", num_bits=4, strategy="group", group_size=32, symmetric=False),
    "pack channel": compressed("pack-quantized", num_bits=4, strategy="channel"),
    "pack 16": compressed("pack-quantized", num_bits=4, strategy="group", group_size=16),
    **{
        f"pack int{n}": compressed("pack-quantized", num_bits=n, strategy="channel", symmetric=False) for n in (3, 5, 8)
    },
    "bytes w8a8": compressed("int-quantized", num_bits=8, strategy="channel"),
    "bytes asymmetric": compressed("int-quantized", num_bits=8, strategy="channel", symmetric=False),
    "bytes fp8": compressed("float-quantized", **_FLOAT8, strategy="channel"),
    "bytes fp8 tensor": compressed("float-quantized", **_FLOAT8, strategy="tensor"),
    "bytes fp8 block": compressed("float-quantized", **_FLOAT8, strategy="block", block_structure=[16, 32]),
    "bytes deepseek": fp8(_BLOCKS, (64, 64)),
    "bytes inverted": fp8(_BLOCKS, (64, 64), lambda scales: {"weight_scale_inv": 1 / scales}),
    "bytes modelopt": fp8(_modelopt("FP8"), None, lambda scales: {"weight_scale": scales[0, 0]}),
    "bytes modelopt block": fp8(_modelopt("FP8_PB_WO"), (128, 128), lambda s: {"weight_scale": s[:, None, :, None]}),
    "fp4 modelopt": Format(_modelopt("NVFP4"), _nvfp4),
    "fp4 quark": Format(_QUARK, _mxfp4),
    "fp4 nvfp4": compressed(
        "nvfp4-pack-quantized", **_FLOAT4, strategy="tensor_group", group_size=16, scale_dtype=str(FP8)
    ),
    "fp4 mxfp4": compressed(
        "mxfp4-pack-quantized", **_FLOAT4, strategy="group", group_size=32, scale_dtype="torch.uint8"
    ),
}


def formats(*kinds):
    return [name for name in FORMATS if name.startswith(kinds)]


def tensors_of(folder):
    return {name: tensor for shard in folder.glob("*.safetensors") for name, tensor in load_file(shard).items()}


def resaved(source, folder, tensors, **changes):
    """A checkpoint like `source`, with these tensors in one file and these changes to config.json."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*", "oracle"), dirs_exist_ok=True)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return folder


def quantized(source, folder, format, format_of=None):
    """A copy with the decoder's projections quantized, and its twin of the same weights in float32."""
    tensors, exact = tensors_of(source), tensors_of(source)
    for name in sorted(name for name in exact if ".layers." in name and "_proj" in name and name.endswith(".weight")):
        if own := format_of(name) if format_of else format:
            stored, exact[name] = own.quantize(tensors.pop(name).float())
            tensors |= {name.removesuffix("weight") + last: tensor for last, tensor in stored.items()}
    copy = resaved(source, folder / "copy", tensors, quantization_config=format.config)
    return copy, resaved(source, folder / "twin", exact)


def weights_of(folder, **settings):
    """All that the ranks load under --dtype float32, in the order of loading."""
    found = []

    class Recording(Reference):
        def pack(self, matrices, count, gated=False):
            found.extend(matrix.float() for matrix in matrices)

    class Noting(Loader):
        def tensor(self, *arguments):
            found.append(super().tensor(*arguments))
            return found[-1]

        def table(self, *arguments, **options):
            found.append(super().table(*arguments, **options))
            return found[-1]

    spec = ModelSpec.of(EngineConfig.from_flags(model=str(folder), dtype="float32", **settings))
    for rank in range(spec.settings.parallel.ranks):
        source = spec.source()
        spec.build(Noting(source, Policy.of(spec.settings, False), {"cpu": Recording(EXACT)}, spec.rank(rank)))
        source.check_all_used()
    return torch.cat([each.flatten().float() for each in found])


def assert_alike(one, other, ranks=2):
    """On a single rank, and with each layer split among these in both ways."""
    split = {"tensor_parallel_size": ranks}
    for layout in {}, split, split | {"enable_expert_parallel": True}:
        assert torch.equal(weights_of(one, **layout), weights_of(other, **layout))


def source_of(folder, tensors, quantization=None):
    """Of a checkpoint that has nothing but these."""
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantization}))
    return open_checkpoint(EngineConfig.from_flags(model=str(folder))).source()


def stored_matrix(folder, format, shape=(96, 192), change=lambda tensors: tensors, **config):
    """A random matrix as a checkpoint's source finds it, and the weights that it stands for."""
    tensors, exact = format.quantize(torch.randn(shape) * 0.05)
    source = source_of(folder, {f"m.{name}": t for name, t in change(tensors).items()}, format.config | config)
    matrix = source.matrix("m", shape)
    source.check_all_used()
    return matrix, exact


def assert_reads(matrix, exact, error=0.0):
    """Whole, and some rows that start and end inside a word."""
    for rows in slice(0, len(exact)), slice(13, 70):
        assert matrix.format.quantized
        torch.testing.assert_close(matrix.read(rows).float(), exact[rows], rtol=error, atol=0)
    assert matrix.read(slice(0, len(exact))).format == matrix.format
