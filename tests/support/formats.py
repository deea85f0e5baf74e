"""The format that each stored kind of weights is read into, and random matrices in them."""

from dataclasses import replace

import torch

from moonlet.kernels.formats import E2M1, ROW, Scatter, WeightFormat
from moonlet.kernels.matrix import Matrix

F16, F32, E4M3 = torch.float16, torch.float32, torch.float8_e4m3fn
IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
Q4_K = WeightFormat(4, torch.int8, offsets="minimum", super_size=256)

FORMATS = {
    "q4_0": WeightFormat(4, F16),
    "q4_1": WeightFormat(4, F16, offsets="minimum"),
    "q5_0": WeightFormat(5, F16),
    "q5_1": WeightFormat(5, F16, offsets="minimum"),
    "q8_0": WeightFormat(8, F16),
    "q2_k": replace(Q4_K, bits=2, dtype=torch.uint8, group_size=16, nibble_scales=True),
    "q3_k": WeightFormat(3, torch.int8, 16, super_size=256),
    "q4_k": Q4_K,
    "q5_k": replace(Q4_K, bits=5),
    "q6_k": WeightFormat(6, torch.int8, 16, super_size=256),
    "iq4_nl": WeightFormat(4, F16, table=IQ4),
    "iq4_xs": WeightFormat(4, torch.int8, table=IQ4, super_size=256),
    "iq2_xs": WeightFormat(3, torch.int8, 16, table=(-43, -25, -8, 8, 25, 43), super_size=256, super_dtype=F32),
    "tq2_0": WeightFormat(2, F16, 256),
    "gptq2": WeightFormat(2, F16, 32, offsets="zero"),
    "gptq3": WeightFormat(3, F16, 64, offsets="zero"),
    "gptq4": WeightFormat(4, F16, 128, offsets="zero"),
    "gptq8": WeightFormat(8, F16, ROW, offsets="zero"),
    "desc_act": WeightFormat(4, F16, 128, offsets="zero", scatter=Scatter(4, 16)),
    "int4_g128": WeightFormat(4, torch.bfloat16, 128),
    "w8a8": WeightFormat(8, torch.bfloat16, ROW),
    "fp8_row": WeightFormat(8, F32, ROW, fp8=True),
    "fp8_block": WeightFormat(8, F32, 128, fp8=True),
    "nvfp4": WeightFormat(4, E4M3, 16, table=E2M1, super_size=ROW, super_dtype=F32),
    "mxfp4": WeightFormat(4, torch.float8_e8m0fnu, table=E2M1),
}


def random_parts(format, outputs, inputs):
    """The arguments of `Matrix.from_codes`, for weights of about one in size."""
    shapes = {name: shape for name, (shape, _) in format.tensors(outputs, inputs).items()}
    codes = torch.randint(len(format.table or range(2**format.bits)), (outputs, inputs), dtype=torch.uint8)
    if format.fp8:
        codes = codes.masked_fill(codes & 127 == 127, 0).view(E4M3)  # those are NaN
    peak = 100 if format.fp8 else max(format.table or [2 ** (format.bits - 1)])

    def factors(shape, dtype, size):
        if not dtype.is_floating_point:
            return torch.randint(*((0, 16) if format.nibble_scales else (-128, 128)), shape).to(dtype)
        return ((torch.rand(shape) + 0.5 if dtype.itemsize == 1 else torch.randn(shape)) * size).to(dtype)

    parts = {"codes": codes, "scales": factors(shapes["scales"], format.dtype, 1 / peak)}
    if format.offsets == "zero":
        parts["offsets"] = torch.randint(2**format.bits, shapes["scales"], dtype=torch.uint8)
    if format.offsets == "minimum":
        parts["offsets"] = factors(shapes["scales"], format.dtype, 1)
    for name, part in ("super_scales", "scales"), ("super_minimums", "offsets"):
        if name in shapes:
            size = (1 / peak if part == "scales" else 1) / parts[part].float().abs().mean().nan_to_num(1)
            parts[name] = factors(shapes[name], format.super_dtype, size)
    if format.scatter:
        parts["g_idx"] = torch.randint(format.scatter.groups, shapes["g_idx"])
    return parts


def random_matrix(format, outputs, inputs):
    return Matrix.from_codes(format, **random_parts(format, outputs, inputs))
