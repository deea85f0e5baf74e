"""Rounds the weights of a layer, and puts their rows back together as the checkpoint's modules."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from moonlet.calibration.observer import Product
from moonlet.calibration.rounding import round_with_feedback
from moonlet.common.errors import LoadError
from moonlet.kernels.interface import Ops
from moonlet.kernels.matrix import Matrix
from moonlet.weights.part import ALL, Part, Shape, flattened
from moonlet.weights.source import Source
from moonlet.weights.super_weights import round_plainly


class ModuleRounder:
    def __init__(self, ops: Ops, source: Source) -> None:
        self._ops = ops
        self._source = source
        self.num_calibrated = 0
        self.num_rare = 0  # the matrices that too few tokens reached

    def round_layer(self, products: Sequence[Product]) -> Iterator[tuple[str, Shape, Matrix]]:
        """Yields the modules whose rows all have one format. Any other stays as it is, and is rounded when loaded."""
        pieces: defaultdict[tuple[str, Shape], dict[int, Matrix]] = defaultdict(dict)  # by their first row
        for product in products:
            for index, parts in enumerate(product.stack):
                for part, matrix in zip(parts, self._round_matrix(product, index), strict=True):
                    pieces[part.module, part.shape][part.rows.start] = matrix

        while pieces:
            (module, shape), by_row = pieces.popitem()
            starts = sorted(by_row)
            matrices = [by_row[start] for start in starts]
            borders = list(accumulate((len(matrix.values) for matrix in matrices), initial=0))
            if borders == [*starts, flattened(shape)[0]] and len({matrix.format for matrix in matrices}) == 1:
                yield module, shape, Matrix.join(matrices)

    def _round_matrix(self, product: Product, index: int) -> list[Matrix]:
        """Returns a matrix for each of its parts."""
        parts = product.stack[index]
        weights = [self._read(part) for part in parts]
        hessian = product.inputs.hessian(index) if product.inputs else None
        if hessian is None:
            self.num_rare += product.inputs is not None
            return [round_plainly(self._ops, each, product.format, not product.gated) for each in weights]
        if not hessian.isfinite().all():
            raise LoadError(f"The inputs of {parts[0].module} are not finite, so the checkpoint's weights are damaged.")

        self.num_calibrated += 1
        rounded = round_with_feedback(self._ops, torch.cat(weights), hessian, product.format)
        stops = accumulate(map(len, weights))
        return [rounded.cut(slice(stop - len(each), stop), ALL) for each, stop in zip(weights, stops, strict=True)]

    def _read(self, part: Part) -> Tensor:
        stored = self._source.matrix(part.module, part.shape).read(part.rows)
        weights = stored.float() if stored.format.quantized else stored.values
        if not all(extreme.isfinite() for extreme in weights.aminmax()):
            raise LoadError(f"{part.module} holds numbers that are not finite; download the checkpoint again.")
        return weights
