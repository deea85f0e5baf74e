"""Pictures and video in Kimi's prompts, and Kimi-VL's prompts."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from moonlet.inputs.chat.conversation import Media
from moonlet.inputs.chat.markers import THINKING, Markers
from moonlet.inputs.media.clip import Clip, Sampling
from moonlet.inputs.media.reader import MediaReader
from moonlet.inputs.media.resize import Pixels, Resize, Size
from moonlet.inputs.prompt import MediaItem
from moonlet.models.expansion import Expansion, Run
from moonlet.models.kimi.config import KimiConfig, processor_of
from moonlet.models.kimi.pixels import KimiSizing
from moonlet.models.kimi.prompter import KimiPrompter
from moonlet.models.options import VIDEO_OPTIONS, Options, VideoOptions, count
from moonlet.weights.checkpoint import Checkpoint

PAD = "<|media_pad|>"
_LOW_DETAIL_PATCHES = 1024


class VisionPrompter(KimiPrompter):
    pads = (PAD,)
    media_options: ClassVar[Collection[str]] = ("max_pixels", *VIDEO_OPTIONS)

    def __init__(self, checkpoint: Checkpoint, reader: MediaReader) -> None:
        super().__init__(checkpoint, reader)
        vision = checkpoint.parse(KimiConfig).vision_config
        processor = processor_of(checkpoint)
        sizing = KimiSizing(vision.patch_size, vision.merge_size, processor.max_image_patches, processor.max_side)
        self.image_sizing = replace(
            sizing, background=processor.background, fills_after_resize=processor.fills_after_resize
        )
        self.frame_sizing = replace(sizing, max_patches=processor.max_frame_patches)
        self.fps = processor.fps
        self.frames_per_item = processor.frames_per_item

    def expand(self, media: Media, options: Options, reader: MediaReader) -> Expansion:
        if media.kind == "image":
            return self._expand_image(media, options, reader)
        video = reader.video(media.source, lambda clip: self._plan_sampling(clip, media, options))
        starts = range(0, len(video.frames), self.frames_per_item)
        markup = "".join(self.video_markup(video.indices[start] / video.clip.rate) for start in starts)
        return Expansion(markup, [self._run(video.frames[start : start + self.frames_per_item]) for start in starts])

    def image_markup(self, size: Size) -> str:
        """Returns what replaces the slot of an image that had this size before it was shrunk."""
        return PAD

    def video_markup(self, seconds: float) -> str:
        """Returns the markup for the item of a video that starts at this time."""
        raise NotImplementedError

    def _expand_image(self, media: Media, options: Options, reader: MediaReader) -> Expansion:
        sizing = _requested_sizing(self.image_sizing, media, options)
        sizes = []

        def plan(size: Size) -> list[Resize]:
            sizes.append(size)
            return sizing.resizes(size)

        pixels = reader.image(media.source, plan)
        return Expansion(self.image_markup(sizes[-1]), [self._run([pixels])])

    def _plan_sampling(self, clip: Clip, media: Media, options: Options) -> Sampling:
        sizing = _requested_sizing(self.frame_sizing, media, options)
        asked = VideoOptions.of(options, self.fps)
        wanted = max(1, round(clip.frames * min(asked.fps, clip.rate) / clip.rate))
        text_tokens = len(self.tokenizer.encode(self.video_markup(0))) - 1  # around each item
        affordable_items = max(1, self.budget.video_tokens // (sizing.tokens(clip.size) + text_tokens))
        taken = min(wanted, asked.max_frames, affordable_items * self.frames_per_item)
        indices = np.linspace(0, clip.frames - 1, taken).round().astype(int).tolist()
        return Sampling(indices, sizing.resizes(clip.size))

    def _run(self, frames: Sequence[Pixels]) -> Run:
        """`frames` is one image, or the frames of a video that are pooled into one image's tokens."""
        sizing = self.image_sizing
        pixels = np.stack([sizing.padded(frame) for frame in frames])
        _, height, width, _ = pixels.shape
        patches = height * width // sizing.patch**2
        return Run(MediaItem.of("image", pixels, len(frames) * patches), patches // sizing.merge**2)


class KimiVlPrompter(VisionPrompter):
    """No config key says whether the model thinks. One that does not never writes the markers."""

    slots = {"image": PAD, "video": "<|video|>"}
    foreign_kinds = ("video",)
    markers = Markers(THINKING["kimi"])

    def video_markup(self, seconds: float) -> str:
        return f"<|media_start|>image<|media_content|>{PAD}<|media_end|>"


def _requested_sizing(sizing: KimiSizing, media: Media, options: Options) -> KimiSizing:
    max_pixels = count(options, "max_pixels", sizing.max_patches * sizing.patch**2)
    max_patches = min(sizing.max_patches, max_pixels // sizing.patch**2)
    if media.low_detail:
        max_patches = min(max_patches, _LOW_DETAIL_PATCHES)
    return replace(sizing, max_patches=max(1, max_patches))
