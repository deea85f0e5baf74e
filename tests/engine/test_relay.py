"""Two fronts that both number their sequences from 0 share one core."""

import dataclasses
import queue
import typing

import numpy as np
import pytest

from fixtures.waiting import eventually
from moonlet.common.errors import EngineError
from moonlet.engine.messages import (
    NO_REPLY,
    Abort,
    AddPoolingRequest,
    AddRequest,
    AddSpeechText,
    Call,
    EngineCoreOutputs,
    SetAllowedTokens,
    SpeechOutput,
)
from moonlet.engine.operations import RemoveAdapter
from moonlet.engine.relay import Loans, Relay, RelayClient


class RecordingFront:
    def __init__(self, relay):
        self.received = queue.SimpleQueue()
        self.deliver = self.stop = self.received.put
        self.loans = Loans()
        self.client = RelayClient(relay, None, self, self.loans)

    def next(self):
        return self.received.get(timeout=60)


@pytest.fixture
def shared():
    """The core knows the first front's sequences 0 and 1 by those ids, and the second front's as 2 and 3."""
    relay = Relay()
    commands = []
    relay.send = commands.append
    first = RecordingFront(relay)
    second = RecordingFront(relay)
    first.client.send(AddRequest(range(2), None, [None] * 2))
    second.client.send(AddRequest(range(2), None, [None] * 2))
    assert [command.ids for command in commands] == [range(2), range(2, 4)]
    commands.clear()
    yield relay, commands, first, second
    first.client.close()
    second.client.close()
    relay.guides.close()


def test_every_field_that_names_sequences_reaches_only_their_front(shared):
    relay, _, first, second = shared
    for_first, for_second, together = (EngineCoreOutputs(weight_version="default") for _ in range(3))
    for field in dataclasses.fields(EngineCoreOutputs):
        kind = typing.get_origin(field.type)
        if kind is dict and field.name != "replies":
            value = SpeechOutput(None, False) if field.name == "sounds" else field.name
            setattr(together, field.name, {0: value, 3: value, 9: value})
            setattr(for_first, field.name, {0: value})
            setattr(for_second, field.name, {1: value})
        elif kind in (set, list):
            setattr(together, field.name, kind([0, 3, 9]))
            setattr(for_first, field.name, kind([0]))
            setattr(for_second, field.name, kind([1]))
    relay.deliver(together)
    assert (first.next(), second.next()) == (for_first, for_second)


def test_commands_get_the_cores_ids_and_those_for_ended_sequences_are_dropped(shared):
    _, commands, _, second = shared
    for command in SetAllowedTokens(0, None), AddSpeechText(1, [5], True), Abort([0]), SetAllowedTokens(0, None):
        second.client.send(command)
    assert commands == [SetAllowedTokens(2, None), AddSpeechText(3, [5], True), Abort([2])]


def test_a_sequence_whose_guide_is_late_is_paused_until_its_front_answers(shared):
    relay, commands, _, second = shared
    second.client.send(AddRequest(range(2, 3), None, ["first tokens"]))
    commands.clear()
    relay.deliver(EngineCoreOutputs(tokens={0: 7, 4: 7}))
    eventually(lambda: commands, 120)
    second.client.send(SetAllowedTokens(2, "next tokens"))
    assert commands == [SetAllowedTokens(4, None), SetAllowedTokens(4, "next tokens")]


def test_nothing_is_kept_of_a_sequence_that_has_ended(shared):
    relay, _, first, second = shared
    first.client.send(AddPoolingRequest(range(2**32, 2**32 + 3, 2), [], "", 0, ""))
    relay.deliver(EngineCoreOutputs(pooled={4: np.zeros(1), 5: np.ones(1)}))
    assert list(first.next().pooled) == [2**32, 2**32 + 2]
    relay.deliver(EngineCoreOutputs(failures={0: EngineError()}, sounds={1: SpeechOutput(None, last=True)}))
    second.client.send(Abort([0, 1]))
    assert not relay.routes


def test_a_front_that_leaves_takes_only_its_own_sequences_and_loans(shared):
    relay, commands, first, second = shared
    returned = second.loans.lend("returned")
    second.loans.lend("kept")
    second.client.send(Call(NO_REPLY, RemoveAdapter(returned)))
    assert list(second.loans.objects.values()) == ["kept"]
    second.client.close()
    assert commands == [Abort([2, 3])] and not second.loans.objects

    reason = EngineError("It has died.")
    relay.stop(reason)
    late = RecordingFront(relay)
    assert first.next() is late.next() is reason
    late.client.close()
