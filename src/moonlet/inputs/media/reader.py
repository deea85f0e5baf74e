"""Turns the source of a media part into pixels or sound. Files are decoded in worker processes."""

import copy
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from moonlet.common.errors import RequestError
from moonlet.config.requests import MediaConfig
from moonlet.inputs.account import UNLIMITED, Account
from moonlet.inputs.media.clip import Clip, SamplingPlan, Video
from moonlet.inputs.media.fetch import Fetcher
from moonlet.inputs.media.frame_list import Frames, FrameTiming
from moonlet.inputs.media.image import as_seen
from moonlet.inputs.media.mel import Mel
from moonlet.inputs.media.pdf import Page, is_pdf
from moonlet.inputs.media.pool import MediaJob, MediaWorkerPool
from moonlet.inputs.media.resize import Pixels, Resize, Size, resized_pixels
from moonlet.inputs.media.worker import MediaWorker

_SLOWEST_PIXELS_PER_SECOND = 10**7  # A video gets more time by its size, at a rate that a busy core exceeds.
_EVERY_FRAME_RATE = 1e-6  # At this many frames a second, a model asks for every frame that it can afford.


class MediaReader:
    def __init__(self, config: MediaConfig, trusted: bool = False) -> None:
        """If `trusted`, requests come from the operator, and their media may be any file or address."""
        self._config = config
        self._fetcher = Fetcher(
            allowed_domains=config.allowed_media_domains,
            allowed_folder=config.allowed_local_media_path,
            trusted=trusted,
            max_bytes=config.max_media_bytes,
            seconds=config.media_fetch_timeout,
        )
        self._workers = MediaWorkerPool(config.max_media_memory_bytes, config.media_decode_timeout)
        self.account = UNLIMITED

    def for_account(self, account: Account) -> "MediaReader":
        """Returns a reader with the same workers that charges this account, and stops when its client leaves."""
        reader = copy.copy(self)
        reader.account = account
        return reader

    def close(self) -> None:
        self._workers.close()

    def fetch(self, source: object) -> bytes:
        return self._fetcher(source, self.account)

    def pages(self, source: object) -> list[Page]:
        data = self.fetch(source)
        if not is_pdf(data):
            raise RequestError("the file is not a PDF, the only kind that a file part may hold")
        count = self._workers.run(lambda job: job.call(MediaWorker.count_pages, data), self.account)
        limit = self._config.max_pdf_pages
        if count > limit:
            raise RequestError(f"the PDF has {count} pages, and the limit is {limit} (--max-pdf-pages)")
        digest = hashlib.sha256(data).digest()
        return [Page(data, digest, number) for number in range(count)]

    def image(self, source: object, plan: Callable[[Size], Sequence[Resize]]) -> Pixels:
        """`plan` gets the size of the picture as it is shown, and says how to resize it."""
        if isinstance(source, Image.Image):  # It comes from the caller's own program, which has decoded it.
            image = as_seen(source)
            return resized_pixels(image, plan(image.size))

        def work(job: MediaJob) -> Pixels:
            if isinstance(source, Page):
                size = job.call(MediaWorker.open_page, data, source.number)
            else:
                size = job.call(MediaWorker.open_image, data, self._config.max_image_pixels)
            pixels = job.call(MediaWorker.resize_image, list(plan(size)))
            job.keep_result(pixels.nbytes)
            return pixels

        data = source.document if isinstance(source, Page) else self.fetch(source)
        return self._workers.run(work, self.account)

    def video(self, source: object, plan: SamplingPlan) -> Video:
        """`plan` chooses the frames. It is asked again if damage makes the video shorter than it seemed."""
        if isinstance(source, Frames):
            return self._sample_frames(source, plan)

        def work(job: MediaJob) -> Video:
            config = self._config
            clip, coded_pixels = job.call(
                MediaWorker.open_video, data, config.max_image_pixels, config.max_video_frames
            )
            job.allow_more_time(coded_pixels / _SLOWEST_PIXELS_PER_SECOND)
            frames = None
            while frames is None:
                sampling = plan(clip)
                clip, frames = job.call(MediaWorker.sample_video, sampling)
            job.keep_result(sum(frame.nbytes for frame in frames))
            return Video(clip, sampling.indices, frames)

        data = self.fetch(source)
        return self._workers.run(work, self.account)

    def audio(self, source: object, rate: int) -> NDArray[np.float32] | None:
        """Returns mono samples, or None if the source has no sound track."""
        return self._sound(source, MediaWorker.decode_audio, rate)

    def spectrogram(self, source: object, mel: Mel) -> NDArray[np.float32] | None:
        """Returns `[frames, bins]`, or None if the source has no sound track."""
        return self._sound(source, MediaWorker.decode_spectrogram, mel)

    def _sound(
        self, source: object, method: Callable[..., list[NDArray[np.float32]]], argument: Any
    ) -> NDArray[np.float32] | None:
        if isinstance(source, Frames):
            return self._sound(source.sound, method, argument) if source.sound else None

        def work(job: MediaJob) -> NDArray[np.float32] | None:
            tracks = job.call(method, data, argument, self._config.max_audio_seconds)
            job.keep_result(sum(track.nbytes for track in tracks))
            return tracks[0] if tracks else None

        data = self.fetch(source)
        return self._workers.run(work, self.account)

    def _sample_frames(self, frames: Frames, plan: SamplingPlan) -> Video:
        timing = FrameTiming.of(frames)
        size = self._image_size(frames.picture(0))
        rate = timing.rate * frames.count / timing.total_frames if timing.wants_sampling else _EVERY_FRAME_RATE
        sampling = plan(Clip(frames.count, rate, size))
        resizes = [Resize(size), *sampling.resizes]  # All frames first get the size of the first.
        pixels = [self.image(frames.picture(index), lambda _: resizes) for index in sampling.indices]
        indices = [timing.indices[index] for index in sampling.indices]
        return Video(Clip(timing.total_frames, timing.rate, size), indices, pixels)

    def _image_size(self, source: object) -> Size:
        if isinstance(source, Image.Image):
            return as_seen(source).size
        data = self.fetch(source)
        max_pixels = self._config.max_image_pixels
        return self._workers.run(lambda job: job.call(MediaWorker.open_image, data, max_pixels), self.account)
