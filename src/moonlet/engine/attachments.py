"""Holds a conversation's media to the operator's settings, and turns PDFs into pages."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from moonlet.common.errors import PromptTooLarge, RequestError
from moonlet.config.engine import EngineConfig
from moonlet.inputs.chat.conversation import Conversation, Media
from moonlet.inputs.media.frame_list import TIMING_KEYS, with_timing
from moonlet.inputs.media.pdf import pages_of
from moonlet.models.prompter import Prompter

_DEFAULT_ITEMS = 999


def with_media_resolved(conversation: Conversation, settings: EngineConfig, prompter: Prompter) -> Conversation:
    if not (media := list(conversation.media)):
        return conversation
    if settings.model.language_model_only:
        raise RequestError("the server was started with --language-model-only, and takes no media", media[0].field)
    counts: Counter[str] = Counter()
    options = default_options(settings) | dict(conversation.media_options)

    def resolved(part: str | Media) -> Iterator[str | Media]:
        if isinstance(part, str):
            yield part
            return
        for item in _pages(part, settings, prompter) if part.kind == "file" else [part]:
            counts[item.kind] += 1
            given = settings.media.limit_mm_per_prompt.get(item.kind, _DEFAULT_ITEMS)
            if counts[item.kind] > (limit := given.get("count", _DEFAULT_ITEMS) if isinstance(given, dict) else given):
                raise PromptTooLarge(f"a prompt may hold {limit} {item.kind} items (--limit-mm-per-prompt)", item.field)
            yield replace(item, source=with_timing(item.source, options)) if item.kind == "video" else item

    messages = [
        m if isinstance(m.content, str) else replace(m, content=[item for part in m.content for item in resolved(part)])
        for m in conversation.messages
    ]
    for_model = {key: value for key, value in options.items() if key not in TIMING_KEYS}
    return replace(conversation, messages=messages, media_options=for_model)


def default_options(settings: EngineConfig) -> dict[str, Any]:
    return io_options(settings.media.media_io_kwargs) | dict(settings.media.mm_processor_kwargs)


def io_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """vLLM's `media_io_kwargs` as the processor options of the same names. Its -1 means "not set"."""
    video, known = given.get("video") or {}, ("num_frames", "fps", *TIMING_KEYS)
    if given.keys() - {"video"} or not isinstance(video, dict) or video.keys() - known:
        raise RequestError(f"the known options are those of video: {', '.join(known)}", "media_io_kwargs")
    return {key: value for key, value in video.items() if value != -1}


def _pages(file: Media, settings: EngineConfig, prompter: Prompter) -> list[Media]:
    try:
        if "image" not in prompter.slots:
            raise RequestError("this model cannot see, so it cannot read a PDF")
        pages = pages_of(prompter.reader.fetch(file.source), settings.media.max_pdf_pages)
    except RequestError as error:
        raise error.at(file.field) from None
    return [replace(file, kind="image", source=page) for page in pages]
