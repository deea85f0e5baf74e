"""What ranks tell each other: JSON and arrays of numbers. Nothing is ever pickled."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from moonlet.distributed.group import Group


class Message(NamedTuple):
    kind: str
    values: Sequence[Any] = ()
    arrays: Mapping[str, NDArray[Any]] = {}

    def encode(self) -> bytearray:
        """A line of JSON, and then the arrays."""
        layout = [(name, array.dtype.str, array.shape) for name, array in self.arrays.items()]
        head = json.dumps([self.kind, self.values, layout]).encode() + b"\n"
        return bytearray().join([head, *(array.tobytes() for array in self.arrays.values())])

    @classmethod
    def decode(cls, data: bytearray) -> "Message":
        offset, arrays = data.index(b"\n") + 1, {}
        kind, values, layout = json.loads(data[:offset])
        for name, dtype, shape in layout:
            arrays[name] = np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape).copy()
            offset += arrays[name].nbytes
        return cls(kind, values, arrays)


class Mail:
    """Messages from one rank to another arrive in order, and the sender does not wait for them."""

    def __init__(self, group: Group) -> None:
        self.group = group

    def post(self, message: Message, ranks: Sequence[int]) -> None:
        if ranks:
            data = torch.frombuffer(message.encode(), dtype=torch.uint8)
            length = torch.tensor([len(data)])
            for rank in ranks:
                self.group.send(length, rank)
                self.group.send(data, rank)

    def take(self, rank: int) -> Message:
        self.group.receive(length := torch.zeros(1, dtype=torch.int64), rank)()
        data = bytearray(int(length))
        self.group.receive(torch.frombuffer(data, dtype=torch.uint8), rank)()
        return Message.decode(data)
