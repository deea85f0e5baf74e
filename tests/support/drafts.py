"""Drafts as wide as they can be, whatever they cost."""

import pytest

from tests.support.oracle import greedy

NO_DRAFTS = {"method": "none"}


@pytest.fixture
def widest(monkeypatch):
    def widths(tuner, chances, streams, room):
        return [min(len(own), room // len(chances)) for own in chances]

    monkeypatch.setattr("moonlet.worker.spec_decode.tuner.Tuner.widths", widths)
    monkeypatch.setattr("moonlet.worker.spec_decode.speculator._HOPELESS", -1)


def speculator_of(llm):
    return llm._engine.client.core.text.runner.speculator


def settled_stats(llm):
    """A reply's last token comes just before its step is concluded, so this waits for one more."""
    llm.generate([40], greedy(1))
    return speculator_of(llm).stats
