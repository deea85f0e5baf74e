"""Cuts an uploaded recording into the segments that the model is asked about."""

from dataclasses import dataclass

import numpy as np

from moonlet.common.errors import RequestError
from moonlet.entrypoints.api.memory import scratch, stop_if_abandoned
from moonlet.inputs.media.pauses import cut_at_pauses
from moonlet.inputs.media.reader import MediaReader
from moonlet.inputs.media.silence import is_silent
from moonlet.inputs.media.sound_files import wav_file
from moonlet.inputs.media.vad import SAMPLE_RATE, VoiceDetector

_MAX_SECONDS = 30
# Where times are asked for, segments are as short as subtitles.
_TIMED_MAX_SECONDS = 10
_TIMED_PAUSE_SECONDS = 0.5


@dataclass(frozen=True)
class AudioSegment:
    file: bytes
    seconds: float  # of the file
    start: float  # of the sound in it, in seconds of the whole recording
    end: float
    speech_probability: float | None = None  # the highest of any frame, if it was asked for


@dataclass(frozen=True)
class SegmentedAudio:
    seconds: float
    segments: list[AudioSegment]  # the silent ones are left out


def segment_audio(reader: MediaReader, file: bytes, timed: bool, with_probabilities: bool) -> SegmentedAudio:
    with scratch() as keep:
        try:
            samples = reader.audio(file, SAMPLE_RATE)
        except RequestError as error:
            raise error.at("file") from None
        if samples is None:
            raise RequestError("the file has no sound track", "file")
        seconds = len(samples) / SAMPLE_RATE
        if seconds <= _MAX_SECONDS and not timed:
            return SegmentedAudio(seconds, [] if is_silent(samples) else [AudioSegment(file, seconds, 0, seconds)])

        if timed:
            pieces = cut_at_pauses(samples, SAMPLE_RATE, _TIMED_MAX_SECONDS, _TIMED_PAUSE_SECONDS)
        else:
            pieces = cut_at_pauses(samples, SAMPLE_RATE, _MAX_SECONDS)
        segments = []
        for piece in pieces:
            stop_if_abandoned()
            audio = samples[piece.span]
            if is_silent(audio):
                continue
            pcm = np.rint(audio * 32768).clip(-32768, 32767).astype("<i2")
            segment = AudioSegment(
                file=wav_file(pcm.tobytes(), SAMPLE_RATE),
                seconds=len(audio) / SAMPLE_RATE,
                start=piece.sound.start / SAMPLE_RATE,
                end=piece.sound.stop / SAMPLE_RATE,
                speech_probability=max(VoiceDetector().probabilities(audio), default=0) if with_probabilities else None,
            )
            keep(len(segment.file))
            segments.append(segment)
        return SegmentedAudio(seconds, segments)
