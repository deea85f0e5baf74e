"""Writes subtitles in the SubRip and WebVTT formats."""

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
    """The text goes on one line, since an empty line would end the cue."""
    return " ".join(cue.text.split())


def _times(cue: Cue, decimal_mark: str) -> str:
    return f"{_timestamp(cue.start, decimal_mark)} --> {_timestamp(cue.end, decimal_mark)}"


def _timestamp(time: float, decimal_mark: str) -> str:
    seconds, milliseconds = divmod(round(1000 * time), 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{decimal_mark}{milliseconds:03}"
