"""Holds a conversation's media to the operator's settings, and opens those that have parts: PDFs and frame lists."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from moonlet.common.errors import PromptTooLarge, RequestError
from moonlet.config.engine import EngineConfig
from moonlet.inputs.chat.conversation import Conversation, Media, Message
from moonlet.inputs.media.frame_list import TIMING_KEYS, Frames, parse_frame_list, timing_options
from moonlet.models.prompter import Prompter

_DEFAULT_ITEMS = 999
_IO_KEYS = ("num_frames", "fps", *TIMING_KEYS)


def with_media_resolved(conversation: Conversation, settings: EngineConfig, prompter: Prompter) -> Conversation:
    first_part = next(conversation.media, None)
    if first_part is None:
        return replace(conversation, media_options=_for_model(conversation.media_options))
    if settings.model.language_model_only:
        raise RequestError("the server was started with --language-model-only, and takes no media", first_part.field)
    resolver = _MediaResolver(conversation, settings, prompter)
    messages = [resolver.resolve(message) for message in conversation.messages]
    return replace(conversation, messages=messages, media_options=_for_model(resolver.options))


def default_options(settings: EngineConfig) -> dict[str, Any]:
    return io_options(settings.media.media_io_kwargs) | dict(settings.media.mm_processor_kwargs)


def io_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns vLLM's `media_io_kwargs` as processor options.

    Its -1 means "not set". Its `num_frames` is the most frames to load, which processors call `max_frames`.
    """
    video = given.get("video") or {}
    if given.keys() - {"video"} or not isinstance(video, dict) or video.keys() - _IO_KEYS:
        raise RequestError(f"the known options are those of video: {', '.join(_IO_KEYS)}", "media_io_kwargs")
    options = {key: value for key, value in video.items() if value != -1 and value is not None}
    if "num_frames" in options:
        options["max_frames"] = options.pop("num_frames")
        if type(options["max_frames"]) is not int or options["max_frames"] < 1:
            raise RequestError("must be a whole number above 0, or -1", "media_io_kwargs.video.num_frames")
    return options


def _for_model(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key not in TIMING_KEYS}


class _MediaResolver:
    """Goes through one conversation, and counts its media on the way."""

    def __init__(self, conversation: Conversation, settings: EngineConfig, prompter: Prompter) -> None:
        self.options = default_options(settings) | dict(conversation.media_options)
        self._config = settings.media
        self._reader = prompter.reader.for_account(conversation.account)
        self._takes_images = "image" in prompter.slots
        self._counts: Counter[str] = Counter()

    def resolve(self, message: Message) -> Message:
        if isinstance(message.content, str):
            return message
        content: list[str | Media] = []
        for part in message.content:
            if isinstance(part, str):
                content.append(part)
                continue
            try:
                for item in self._items_of(part):
                    self._count(item.kind)
                    content.append(item)
            except RequestError as error:
                raise error.at(part.field) from None
        return replace(message, content=content)

    def _items_of(self, part: Media) -> list[Media]:
        if part.kind == "video":
            return [replace(part, source=self._video_source(part.source))]
        if part.kind != "file":
            return [part]
        if not self._takes_images:
            raise RequestError("this model cannot see, so it cannot read a PDF")
        return [replace(part, kind="image", source=page) for page in self._reader.pages(part.source)]

    def _video_source(self, source: object) -> object:
        timing = timing_options(self.options)
        frames = source if isinstance(source, Frames) else parse_frame_list(source, self._config.max_video_frames)
        if frames:
            if "duration" in frames.timing:  # The frames' own timing comes first.
                timing.pop("fps", None)
            return replace(frames, timing=timing | dict(frames.timing))
        for key in TIMING_KEYS:
            if key in timing and (key, timing[key]) != ("do_sample_frames", True):
                reason = "is for a list of frames. A video file has its own timing, and is always sampled"
                raise RequestError(reason, f"media_io_kwargs.video.{key}")
        return source

    def _count(self, kind: str) -> None:
        # vLLM counts the images and videos of Kimi-K2.5 together, under a name of their own.
        names = [kind, "vision_chunk"] if kind in ("image", "video") else [kind]
        for name in names:
            self._counts[name] += 1
            limit = self._config.limit_mm_per_prompt.get(name)
            if isinstance(limit, dict):
                limit = limit.get("count")
            if limit is None and name == kind:
                limit = _DEFAULT_ITEMS
            if limit is not None and self._counts[name] > limit:
                raise PromptTooLarge(f"a prompt may hold {limit} {name} items (--limit-mm-per-prompt)")
