"""The program of a media worker process. `pool.py` starts it, and lends it to one job at a time.

A picture or a video is opened by one call and resized by the next, so that the model's own code, which runs in the
parent, can choose sizes and frames in between. PyAV is imported late, since most images need none of it.
"""

import contextlib
import resource
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from moonlet.common.heap import trim_heap
from moonlet.inputs.media import pdf
from moonlet.inputs.media.clip import Clip, Sampling
from moonlet.inputs.media.image import decode_image
from moonlet.inputs.media.mel import Mel
from moonlet.inputs.media.resize import Pixels, Resize, Size, resized_pixels
from moonlet.ipc.rpc import Connection, remote

if TYPE_CHECKING:
    from moonlet.inputs.media.video import VideoFile

_UNTOUCHED_BYTES = 2 * 2**30  # The kernel also counts what is reserved and never used, such as threads' stacks.


class MediaWorker:
    def __init__(self, connection: Connection) -> None:
        self._image: Image.Image | None = None
        self._video: VideoFile | None = None

    @remote
    def set_limits(self, max_memory: int) -> None:
        """The parent measures our memory and enforces the limit. The kernel's limit is for when the parent is late."""
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core dump would hold a client's file.
        with contextlib.suppress(ValueError, OverflowError):  # A lower limit is already set.
            resource.setrlimit(resource.RLIMIT_DATA, (max_memory + _UNTOUCHED_BYTES,) * 2)
        with contextlib.suppress(OSError):  # When Linux runs out of memory, it should end us and not the model.
            Path("/proc/self/oom_score_adj").write_text("1000")

    @remote
    def open_image(self, data: bytes, max_pixels: int) -> Size:
        self._image = decode_image(data, max_pixels)
        return self._image.size

    @remote
    def count_pages(self, data: bytes) -> int:
        return pdf.count_pages(data)

    @remote
    def open_page(self, data: bytes, number: int) -> Size:
        self._image = pdf.render_page(data, number)
        return self._image.size

    @remote
    def resize_image(self, resizes: list[Resize]) -> Pixels:
        assert self._image
        return resized_pixels(self._image, resizes)

    @remote
    def open_video(self, data: bytes, max_pixels: int, max_frames: int) -> tuple[Clip, int]:
        """Also returns how many pixels there are to decode."""
        from moonlet.inputs.media.video import VideoFile

        self._video = VideoFile(data, max_pixels, max_frames)
        return self._video.clip, self._video.coded_pixels

    @remote
    def sample_video(self, sampling: Sampling) -> tuple[Clip, list[Pixels] | None]:
        """Returns no frames if the clip has turned out to be shorter."""
        assert self._video
        frames = self._video.sample(sampling)
        return self._video.clip, frames

    @remote
    def decode_audio(self, data: bytes, rate: int, max_seconds: int) -> list[NDArray[np.float32]]:
        """The list is empty if the file has no sound track."""
        from moonlet.inputs.media.audio import decode_audio

        samples = decode_audio(data, rate, max_seconds)
        return [] if samples is None else [samples]

    @remote
    def decode_spectrogram(self, data: bytes, mel: Mel, max_seconds: int) -> list[NDArray[np.float32]]:
        return [mel(samples) for samples in self.decode_audio(data, mel.rate, max_seconds)]

    @remote
    def end_job(self) -> None:
        self._image = None
        self._video = None
        trim_heap()
