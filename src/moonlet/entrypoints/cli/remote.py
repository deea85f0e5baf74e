"""A running server in the place of an engine, for `moonlet chat --url`."""

import base64
from collections.abc import Generator

from moonlet.common.sampling import SamplingParams
from moonlet.entrypoints.cli.load import Client, Json
from moonlet.inputs.chat.conversation import Conversation, Media, Message
from moonlet.inputs.chat.events import Audio, Event, Finish, Reasoning, Text, Usage

_SAMPLE_RATE = 24000  # of OpenAI's pcm16


def remote_events(client: Client, conversation: Conversation, params: SamplingParams) -> Generator[Event, None, None]:
    body: Json = {
        "messages": [_message(message) for message in conversation.messages],
        "max_tokens": params.max_tokens,
        "temperature": params.temperature,
    }
    if conversation.thinking is not None:
        body["chat_template_kwargs"] = dict.fromkeys(("thinking", "enable_thinking"), conversation.thinking)
    if conversation.voice is not None:
        body |= {"modalities": ["text", "audio"], "audio": {"voice": conversation.voice or None, "format": "pcm16"}}
    for chunk in client.chunks({key: value for key, value in body.items() if value is not None}):
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            reasoning = delta.get("reasoning") or delta.get("reasoning_content")
            sound = (delta.get("audio") or {}).get("data")
            if reasoning:
                yield Reasoning(reasoning)
            if delta.get("content"):
                yield Text(delta["content"])
            if sound:
                yield Audio(base64.b64decode(sound), _SAMPLE_RATE)
            if choice.get("finish_reason"):
                yield Finish(choice["finish_reason"], None, Usage(0, 0, 0, 0))


def _message(message: Message) -> Json:
    content = message.content if isinstance(message.content, str) else [_part(part) for part in message.content]
    fields: Json = {"role": message.role, "content": content}
    if message.reasoning:
        fields["reasoning"] = message.reasoning
    return fields


def _part(part: str | Media) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    assert isinstance(part.source, bytes)
    url = f"data:application/octet-stream;base64,{base64.b64encode(part.source).decode()}"
    if part.kind == "file":
        return {"type": "file", "file": {"file_data": url}}
    return {"type": f"{part.kind}_url", f"{part.kind}_url": {"url": url}}
