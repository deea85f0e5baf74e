"""SubRip and WebVTT."""

import html
from collections.abc import Sequence
from typing import NamedTuple


class Cue(NamedTuple):
    start: float  # seconds
    end: float
    text: str


def srt(cues: Sequence[Cue]) -> str:
    return "".join(f"{number}\n{_times(cue, ',')}\n{_line(cue)}\n\n" for number, cue in enumerate(cues, 1))


def vtt(cues: Sequence[Cue]) -> str:
    return "WEBVTT\n\n" + "".join(f"{_times(cue, '.')}\n{html.escape(_line(cue), quote=False)}\n\n" for cue in cues)


def _line(cue: Cue) -> str:
    """An empty line would end the cue."""
    return " ".join(cue.text.split())


def _times(cue: Cue, point: str) -> str:
    def stamp(ms: int) -> str:
        return f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02}{point}{ms % 1000:03}"

    return f"{stamp(round(1000 * cue.start))} --> {stamp(round(1000 * cue.end))}"
