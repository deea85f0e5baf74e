"""Pictures and video in Kimi's prompts, and Kimi-VL's prompts."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from moonlet.inputs.chat.conversation import Media
from moonlet.inputs.chat.markers import THINKING, Markers
from moonlet.inputs.media.reader import MediaReader
from moonlet.inputs.media.video import Clip, Sampling, Video
from moonlet.inputs.prompt import MediaItem
from moonlet.models.expansion import Expansion, Run
from moonlet.models.kimi.config import image_config, patch_limit, vision_config
from moonlet.models.kimi.pixels import Sizing
from moonlet.models.kimi.prompter import KimiPrompter
from moonlet.models.options import Options, count, number
from moonlet.weights.checkpoint import Checkpoint

Pixels = NDArray[np.uint8]

PAD = "<|media_pad|>"
_LOW_DETAIL_PATCHES = 1024


class VisionPrompter(KimiPrompter):
    pads = (PAD,)
    media_options = ("max_pixels", "fps", "num_frames")

    def __init__(self, checkpoint: Checkpoint, reader: MediaReader) -> None:
        super().__init__(checkpoint, reader)
        vision, images = vision_config(checkpoint), image_config(checkpoint)
        limit = patch_limit(images)
        # Kimi-VL's own processor refuses a side of 512 patches. Shrinking it serves the image.
        side = images.get("patch_limit_on_one_side", 510)
        self.image_sizing = Sizing(vision["patch_size"], vision["merge_kernel_size"][0], limit, side)
        self.frame_sizing = replace(
            self.image_sizing, max_patches=images.get("in_patch_limit_each_frame") or min(limit, 1024)
        )
        self.fps = images.get("sample_fps", 1.0)
        self.frames_per_item = images.get("temporal_merge_kernel_size", 1)

    def expand(self, media: Media, options: Options) -> Expansion:
        if media.kind == "image":
            pixels = _limited(self.image_sizing, media, options).pixels(self.reader.image(media.source))
            return Expansion(PAD, [self._run([pixels])])
        video, size = self._sample(media, options), self.frames_per_item
        starts = range(0, len(video.frames), size)
        markup = "".join(self.video_markup(video.indices[start] / video.clip.rate) for start in starts)
        return Expansion(markup, [self._run(video.frames[start : start + size]) for start in starts])

    def video_markup(self, seconds: float) -> str:
        """For one item of a video, which starts at this time."""
        raise NotImplementedError

    def _sample(self, media: Media, options: Options) -> Video[Pixels]:
        sizing, fps = _limited(self.frame_sizing, media, options), number(options, "fps", self.fps)
        marks = len(self.tokenizer.encode(self.video_markup(0))) - 1

        def plan(clip: Clip) -> Sampling[Pixels]:
            affordable = max(1, self.budget.video_tokens // (sizing.tokens(clip.size) + marks)) * self.frames_per_item
            wanted = max(1, round(clip.frames * min(fps, clip.rate) / clip.rate))
            taken = min(wanted, affordable, count(options, "num_frames", wanted))
            return Sampling(np.linspace(0, clip.frames - 1, taken).round().astype(int).tolist(), sizing.pixels)

        return self.reader.video(media.source, plan)

    def _run(self, frames: Sequence[Pixels]) -> Run:
        patches = frames[0].shape[0] * frames[0].shape[1] // self.image_sizing.patch**2
        item = MediaItem.of("image", np.stack(frames), len(frames) * patches)
        return Run(item, patches // self.image_sizing.merge**2)


class VlPrompter(VisionPrompter):
    """No config key says whether the model thinks. One that does not never writes the markers."""

    slots = {"image": PAD, "video": "<|video|>"}
    foreign_kinds = ("video",)
    markers = Markers(THINKING["kimi"])

    def video_markup(self, seconds: float) -> str:
        return f"<|media_start|>image<|media_content|>{PAD}<|media_end|>"


def _limited(sizing: Sizing, media: Media, options: Options) -> Sizing:
    asked = count(options, "max_pixels", sizing.max_patches * sizing.patch**2) // sizing.patch**2
    limit = min(sizing.max_patches, asked, _LOW_DETAIL_PATCHES if media.low_detail else asked)
    return replace(sizing, max_patches=max(1, limit))
