"""Qwen3-VL's prompts. A video is a row of pictures, each a pair of frames after its time in words."""

import math
from dataclasses import replace

import numpy as np

from moonlet.inputs.chat.conversation import Media
from moonlet.inputs.media.reader import MediaReader
from moonlet.inputs.media.video import Clip, Sampling, Video
from moonlet.models.expansion import Expansion
from moonlet.models.options import Options, count, number
from moonlet.models.qwen.config import video_config
from moonlet.models.qwen.pixels import Pixels, Sizing
from moonlet.models.qwen.vision_prompter import IMAGE_PAD, VIDEO_PAD, VisionPrompter, limited
from moonlet.weights.checkpoint import Checkpoint

_FRAMES = f"<|vision_start|>{VIDEO_PAD}<|vision_end|>"
_FEWEST_TOKENS = 32  # of a pair of frames: what the published limits leave to the longest video


class VlPrompter(VisionPrompter):
    slots = {"image": IMAGE_PAD, "video": _FRAMES}
    pads = (IMAGE_PAD, VIDEO_PAD)
    media_options = ("min_pixels", "max_pixels", "fps", "num_frames")

    def __init__(self, checkpoint: Checkpoint, reader: MediaReader) -> None:
        super().__init__(checkpoint, reader, checkpoint.config["vision_config"])
        self._video = video_config(checkpoint)

    def expand(self, media: Media, options: Options) -> Expansion:
        if media.kind == "image":
            return self.expand_image(media, options)
        video = self._sample(media, options)
        pairs = [slice(start, start + self.pair) for start in range(0, len(video.frames), self.pair)]
        times = np.array(video.indices) / video.clip.rate
        markup = "".join(_markup(times[pair].mean()) for pair in pairs)
        return Expansion(markup, [replace(self.picture(video.frames[pair]), first=True) for pair in pairs])

    def _sample(self, media: Media, options: Options) -> Video[Pixels]:
        """Past the token budget, frames first get smaller and then fewer."""
        config, budget = self._video, self.budget.video_tokens
        fps, most = number(options, "fps", config["fps"]), count(options, "num_frames", config["max_frames"])

        def plan(clip: Clip) -> Sampling[Pixels]:
            wanted = min(max(int(clip.seconds * fps), config["min_frames"]), config["max_frames"], most, clip.frames)
            pairs, marks = math.ceil(wanted / self.pair), len(self.tokenizer.encode(_markup(clip.seconds))) - 1
            bounds = (config[bound] / (pairs * self.pair) for bound in ("min_pixels", "max_pixels"))
            sizing = limited(Sizing(self.unit, *bounds), media, options)
            share = min(sizing.max_pixels, max(budget / pairs - marks, _FEWEST_TOKENS) * self.unit**2)
            sizing = Sizing(self.unit, min(sizing.min_pixels, share), share)
            taken = min(wanted, self.pair * max(1, budget // (sizing.tokens(clip.size) + marks)))
            return Sampling(np.linspace(0, clip.frames - 1, taken).round().astype(int).tolist(), sizing.pixels)

        return self.reader.video(media.source, plan)


def _markup(seconds: float) -> str:
    return f"<{seconds:.1f} seconds>{_FRAMES}"
