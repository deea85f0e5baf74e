"""From a media part's source to decoded content."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from moonlet.inputs.media.audio import decode_audio
from moonlet.inputs.media.fetch import Fetcher
from moonlet.inputs.media.frame_list import Frames, decode_frame_list, is_frame_list, sample_frames
from moonlet.inputs.media.image import as_seen, decode_image
from moonlet.inputs.media.pdf import Page, render
from moonlet.inputs.media.video import Clip, Sampling, T, Video, decode_video


@dataclass(frozen=True)
class MediaReader:
    fetch: Fetcher
    max_pixels: int
    max_frames: int
    max_seconds: int

    def image(self, source: object) -> Image.Image:
        if isinstance(source, Page):
            return render(source)
        return as_seen(source) if isinstance(source, Image.Image) else decode_image(self.fetch(source), self.max_pixels)

    def video(self, source: object, plan: Callable[[Clip], Sampling[T]]) -> Video[T]:
        if isinstance(source, Frames):
            return sample_frames(source, plan)
        decode = decode_frame_list if is_frame_list(data := self.fetch(source)) else decode_video
        return decode(data, plan, self.max_pixels, self.max_frames)

    def audio(self, source: object, rate: int) -> NDArray[np.float32] | None:
        if isinstance(source, Frames):
            return self.audio(source.sound, rate) if source.sound else None
        return None if is_frame_list(data := self.fetch(source)) else decode_audio(data, rate, self.max_seconds)
