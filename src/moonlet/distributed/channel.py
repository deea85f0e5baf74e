"""Carries the messages of an RPC connection between two ranks of one engine."""

import torch

from moonlet.distributed.group import Group


class RankChannel:
    """Messages arrive in order, and the sender does not wait for them. Only the engine's thread may use it."""

    def __init__(self, group: Group, other_rank: int) -> None:
        self._group = group
        self._other_rank = other_rank

    def send(self, data: bytearray) -> None:
        self._group.send(torch.tensor([len(data)]), self._other_rank)
        self._group.send(torch.frombuffer(data, dtype=torch.uint8), self._other_rank)

    def receive(self) -> bytearray:
        length = torch.zeros(1, dtype=torch.int64)
        self._group.receive(length, self._other_rank)()
        data = bytearray(int(length))
        self._group.receive(torch.frombuffer(data, dtype=torch.uint8), self._other_rank)()
        return data
