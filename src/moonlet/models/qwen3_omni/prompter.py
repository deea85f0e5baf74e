"""Qwen3-Omni's prompts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moonlet.chat.conversation import Conversation, Media, Message
from moonlet.chat.markers import CALLS, THINKING, Markers
from moonlet.chat.tokenizer import JsonTokenizer, Tokenizer
from moonlet.errors import RequestError
from moonlet.media.mel import Mel
from moonlet.media.reader import MediaReader
from moonlet.media.video import Clip, Sampling
from moonlet.models.expansion import Expansion, Run
from moonlet.models.options import Options, count, number, switch
from moonlet.models.prompter import Prompter
from moonlet.models.qwen3_omni import timeline
from moonlet.models.qwen3_omni.audio_tower import Framing
from moonlet.models.qwen3_omni.pixels import MAX_PIXELS, Sizing
from moonlet.models.qwen3_omni.timeline import Placed
from moonlet.prompt import MediaItem, Prompt
from moonlet.weights.checkpoint import Checkpoint

Pixels = NDArray[np.uint8]

_PADS = {"image": "<|image_pad|>", "video": "<|video_pad|>", "audio": "<|audio_pad|>"}

# The rest of these are in no file of the checkpoint. They are the defaults of the vendor's processor.
_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_FPS, _MIN_FRAMES, _MAX_FRAMES = 2.0, 4, 768
_FRAME_PIXELS = 131_072, 786_432

_LOW_DETAIL_PIXELS = 512 * 512
_WINDOWS_PER_ITEM = 4  # windows never attend to each other, so a long sound can spread over steps


class OmniPrompter(Prompter):
    slots = _PADS
    pads = tuple(_PADS.values())
    media_options = ("min_pixels", "max_pixels", "fps", "num_frames", "use_audio_in_video", "load_audio_from_video")
    end_tokens = ("<|im_end|>", "<|endoftext|>")
    raw_arguments = True
    markers = Markers(THINKING["qwen3"], CALLS["hermes"])

    def __init__(self, checkpoint: Checkpoint, reader: MediaReader) -> None:
        super().__init__(checkpoint, reader)
        config, files = checkpoint.config["thinker_config"], checkpoint.json("preprocessor_config.json")
        vision, audio = config["vision_config"], config["audio_config"]
        self._merge, self._pair = vision["spatial_merge_size"], vision["temporal_patch_size"]
        unit = vision["patch_size"] * self._merge
        self._image_sizing = Sizing(unit, files.get("min_pixels") or 3136, files.get("max_pixels") or MAX_PIXELS)
        self._frame_sizing = Sizing(unit, *_FRAME_PIXELS)
        self._positions_per_second = config["position_id_per_seconds"]
        self._framing = Framing.of(audio)
        self._mel = Mel(
            files.get("sampling_rate", 16000),
            files.get("n_fft", 400),
            files.get("hop_length", 160),
            audio["num_mel_bins"],
        )

    def load_tokenizer(self, checkpoint: Checkpoint) -> Tokenizer:
        if checkpoint.has("tokenizer.json") and not checkpoint.has("vocab.json"):
            return super().load_tokenizer(checkpoint)
        added = checkpoint.json("tokenizer_config.json").get("added_tokens_decoder", {})
        return JsonTokenizer.from_merges(checkpoint.text("vocab.json"), checkpoint.text("merges.txt"), _PATTERN, added)

    def variables(self, conversation: Conversation) -> dict[str, Any]:
        first, *rest = conversation.messages
        texts = [part for part in first.parts if isinstance(part, str)]
        if conversation.tools and first.role == "system" and len(texts) == len(first.parts):
            first = replace(first, content="".join(texts))  # Thinking's template fails on parts here
        return super().variables(replace(conversation, messages=[first, *rest]))

    def message(self, message: Message) -> dict[str, Any]:
        """The template would split off reasoning that is inline, but it cannot see markers that are escaped."""
        text = message.content
        if message.role == "assistant" and not message.reasoning and isinstance(text, str) and "</think>" in text:
            reasoning = text.partition("</think>")[0].rpartition("<think>")[2].strip("\n")
            message = replace(message, reasoning=reasoning, content=text.rpartition("</think>")[2].lstrip("\n"))
        return super().message(message)

    def expand(self, media: Media, options: Options) -> Expansion:
        if media.kind == "image":
            pixels = _limited(self._image_sizing, media, options).pixels(self.reader.image(media.source))
            return _expansion([self._picture([pixels], 0)], "image")
        data = self.reader.fetch(media.source)
        if media.kind == "audio":
            if (samples := self.reader.audio(data, self._mel.rate)) is None:
                raise RequestError("the file has no sound track")
            return _expansion(self._sound(samples), "audio")

        pictures = self._video(data, _limited(self._frame_sizing, media, options), options)
        with_sound = switch(options, "use_audio_in_video") or switch(options, "load_audio_from_video")
        if not with_sound or (samples := self.reader.audio(data, self._mel.rate)) is None:
            return _expansion(pictures, "video")
        mixed = _expansion([*timeline.merged(pictures, self._sound(samples))], "video")
        return replace(mixed, markup=f"<|audio_start|>{mixed.markup}<|audio_end|>")

    def assemble(self, tokens: Sequence[int], runs: Sequence[Run]) -> Prompt:
        prompt, placed = super().assemble(tokens, runs), [run for run in runs if isinstance(run, Placed)]
        return replace(prompt, positions=timeline.positions(prompt, placed)) if runs else prompt

    def _video(self, data: bytes, sizing: Sizing, options: Options) -> list[Placed]:
        """Past the token budget, frames first get smaller and then fewer."""
        fps, pair = number(options, "fps", _FPS), self._pair

        def plan(clip: Clip) -> Sampling[Pixels]:
            wanted = min(max(clip.seconds * fps, _MIN_FRAMES), count(options, "num_frames", _MAX_FRAMES), _MAX_FRAMES)
            pairs = max(1, int(min(wanted, clip.frames) // pair))
            share = max(self.budget.video_tokens * sizing.unit**2 / pairs, 1.05 * sizing.min_pixels)
            fitted = replace(sizing, max_pixels=min(sizing.max_pixels, share))
            taken = pair * max(1, min(pairs, self.budget.video_tokens // fitted.tokens(clip.size)))
            return Sampling([n * clip.frames // taken for n in range(taken)], fitted.pixels)

        video = self.reader.video(data, plan)
        # The clock is that of the frames taken, whatever rate was asked for.
        step = video.clip.seconds / len(video.frames) * self._positions_per_second
        return [self._picture(video.frames[n : n + pair], n * step) for n in range(0, len(video.frames), pair)]

    def _picture(self, frames: Sequence[Pixels], time: float) -> Placed:
        rows, columns = (side // self._image_sizing.unit for side in frames[0].shape[:2])
        item = MediaItem.of("image", np.stack(frames), rows * columns * self._merge**2)
        return Placed(item, rows * columns, places=timeline.grid(time, rows, columns))

    def _sound(self, samples: NDArray[np.float32]) -> list[Placed]:
        mel, framing = self._mel(samples), self._framing
        kind, size = "audio" if len(mel) >= framing.chunk else "brief audio", _WINDOWS_PER_ITEM * framing.window
        runs = []
        for start in range(0, len(mel), size):
            piece = mel[start : start + size]
            tokens = framing.tokens(len(piece))
            runs.append(
                Placed(
                    MediaItem.of(kind, piece, tokens), tokens, places=timeline.counted(framing.tokens(start), tokens)
                )
            )
        return runs


def _expansion(runs: Sequence[Placed], kind: str) -> Expansion:
    markup = "".join(_PADS[kind if run.item.kind == "image" else "audio"] for run in runs)
    return Expansion(markup, [replace(runs[0], first=True), *runs[1:]])


def _limited(sizing: Sizing, media: Media, options: Options) -> Sizing:
    limit = MAX_PIXELS if media.kind == "video" else sizing.max_pixels
    most = min(number(options, "max_pixels", sizing.max_pixels), _LOW_DETAIL_PIXELS if media.low_detail else limit)
    return replace(sizing, min_pixels=min(number(options, "min_pixels", sizing.min_pixels), most), max_pixels=most)
