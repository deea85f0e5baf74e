"""Drafts as wide as they can be, whatever they cost."""

import pytest

NO_DRAFTS = {"method": "none"}


@pytest.fixture
def widest(monkeypatch):
    def widths(tuner, probabilities, streams, room):
        return [min(len(own), room // len(probabilities)) for own in probabilities]

    monkeypatch.setattr("moonlet.scheduler.tuner.Tuner.widths", widths)
    monkeypatch.setattr("moonlet.scheduler.speculation._MIN_PROBABILITY", -1)


def draft_planner_of(llm):
    return llm._engine.client.core.text.scheduler.draft_planner
