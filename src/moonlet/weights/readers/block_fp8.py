"""FP8 with a scale for each block, as DeepSeek-V3 introduced it. It is read as floats."""

from functools import partial

import torch

from moonlet.kernels.formats import WeightFormat
from moonlet.kernels.matrix import Matrix
from moonlet.weights.checkpoint import Config
from moonlet.weights.source import Reader, Shape, Stored, StoredMatrix


def reader(config: Config) -> Reader | str:
    block = config.get("weight_block_size")
    return partial(_read, block) if block else "quantized as fp8 without blocks"


def _read(block: Shape, stored: Stored, module: str, shape: Shape) -> StoredMatrix | None:
    if f"{module}.weight_scale_inv" not in stored.entries:
        return None
    values = stored.tensor(f"{module}.weight", shape, [torch.float8_e4m3fn])
    blocks = tuple(-(-size // side) for size, side in zip(shape, block, strict=True))
    scales = stored.tensor(f"{module}.weight_scale_inv", blocks)  # despite the name, values are multiplied by them

    def read(rows: slice) -> Matrix:
        factors = scales.read().float().repeat_interleave(block[0], dim=0).repeat_interleave(block[1], dim=1)
        return Matrix.of(values.read()[rows].float() * factors[rows, : shape[1]])

    return StoredMatrix(WeightFormat.floats(torch.float32), read)
