"""OpenAI's chat completions."""

import base64
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, Literal

from pydantic import BaseModel, Field
from starlette.responses import Response

from moonlet.common.errors import RequestError
from moonlet.engine.request import Request
from moonlet.entrypoints.api.audio.names import stand_in
from moonlet.entrypoints.api.audio.spoken_turns import remember, with_transcripts
from moonlet.entrypoints.api.dialects.choices import Choices
from moonlet.entrypoints.api.dialects.fields import OpenAiRequest, TemplateFields, scored
from moonlet.entrypoints.api.dialects.tools import chosen, custom_tool, free_text
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.conversation import Conversation
from moonlet.inputs.chat.events import (
    Audio,
    CallArguments,
    CallStart,
    Event,
    Finish,
    Reasoning,
    Start,
    Text,
    Token,
    fold,
)
from moonlet.inputs.chat.messages import expect, objects, read_messages, read_tools
from moonlet.inputs.media.sound_files import Format, SoundWriter


class AudioOptions(BaseModel):
    voice: str | None = None
    format: Format | None = None


class ChatFields(TemplateFields):
    """What decides the prompt."""

    tools: list[Any] = []
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None

    def conversation(self, messages: object, voice: str | None = None) -> Conversation:
        if self.continue_final_message and self.add_generation_prompt:
            raise RequestError("cannot be combined with add_generation_prompt", "continue_final_message")
        return Conversation(
            read_messages(messages),
            read_tools([_as_function(*pair) for pair in objects(self.tools, "tools")]),
            **chosen(self.tool_choice),
            parallel_calls=self.parallel_tool_calls,
            add_generation_prompt=self.add_generation_prompt is not False and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            add_special_tokens=bool(self.add_special_tokens),
            voice=voice,
            **self.template_fields(),
        )


def _as_function(tool: Json, field: str) -> Json:
    at = f"{field}.custom"
    return custom_tool(expect(tool.get("custom"), dict, at), at) if tool.get("type") == "custom" else tool


class ChatRequest(OpenAiRequest, ChatFields):
    messages: list[Any]
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    include_reasoning: bool = True
    modalities: list[Literal["text", "audio"]] = []
    audio: AudioOptions | None = None

    @property
    def spoken(self) -> AudioOptions | None:
        return (
            self.audio or AudioOptions() if "audio" in self.modalities or (self.audio and not self.modalities) else None
        )


async def create(service: Service, request: ChatRequest) -> Response:
    if request.top_logprobs and not request.logprobs:
        raise RequestError("needs logprobs to be true", "top_logprobs")
    params = request.sampling(
        max_tokens=request.max_completion_tokens or request.max_tokens,
        logprobs=request.top_logprobs if request.logprobs else None,
        prompt_logprobs=request.prompt_logprobs,
    )

    def requests() -> list[Request]:
        voice = stand_in(request.spoken.voice or "", service.engine.info.voices) if request.spoken else None
        conversation = request.conversation(with_transcripts(request.messages, service.transcripts), voice)
        return [service.request(conversation, params, request.cache_salt)]

    return await service.respond(requests, _Completion(service, request), request.stream, request.n)


class _Completion(Choices):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, request: ChatRequest) -> None:
        super().__init__(request, service.engine.tokenizer, request.head("chatcmpl-", service.names[0]))
        self.request, self._sample_rate = request, service.engine.info.sample_rate
        self._sounds: dict[int, SoundWriter] = {}
        self._transcripts, self._said = service.transcripts, defaultdict[int, str](str)
        self._audio_id = f"audio-{uuid.uuid4().hex}"  # it opens a transcript, so no client may choose it
        self._open_calls: dict[int, tuple[CallStart, list[str]]] = {}  # of custom tools, by reply

    def body(self, replies: Sequence[Sequence[Event]]) -> Json:
        choices = [self._choice(n, events) | {"message": self._message(n, events)} for n, events in enumerate(replies)]
        return {"choices": choices} | self.about_prompt(replies[0])

    def chunks(self, index: int, events: Sequence[Event]) -> Iterator[Json]:
        if isinstance(events[0], Start):
            opening = self.choice(index, ()) | {"delta": {"role": "assistant", "content": ""}}
            yield {"choices": [opening]} | self.about_prompt(events)
        delta, request = self._delta(index, events), self.request
        if delta or isinstance(events[-1], Finish) or request.logprobs or request.return_token_ids:
            yield {"choices": [self._choice(index, events) | {"delta": delta}]}

    def _message(self, index: int, events: Sequence[Event]) -> Json:
        reply = fold(events)
        content = reply.text or (None if reply.tool_calls or reply.reasoning else "")
        message: Json = {"role": "assistant", "content": content} | self._reasoning(reply.reasoning)
        if reply.tool_calls:
            message["tool_calls"] = [self._call(call.id, call.name, call.arguments) for call in reply.tool_calls]
        if self.request.spoken:
            self._said[index] = reply.text
            message["audio"] = self._audio(index, events) | {"transcript": reply.text}
        return message

    def _delta(self, index: int, events: Sequence[Event]) -> Json:
        text = "".join(each.text for each in events if isinstance(each, Text))
        delta: Json = {"content": text} if text else {}
        delta |= self._reasoning("".join(each.text for each in events if isinstance(each, Reasoning)))
        if calls := self._call_deltas(index, events):
            delta["tool_calls"] = [{"index": number} | call for number, call in calls.items()]
        if self.request.spoken and (text or any(isinstance(each, Audio | Finish) for each in events)):
            self._said[index] += text
            delta["audio"] = {"transcript": text} if text else self._audio(index, events)
        return delta

    def _call_deltas(self, index: int, events: Sequence[Event]) -> dict[int, Json]:
        """A custom tool's input is inside the JSON being written, so its call is sent once that is complete."""
        calls: dict[int, Json] = {}
        for each in events:
            if isinstance(each, CallStart | Finish) and index in self._open_calls:
                start, pieces = self._open_calls.pop(index)
                calls[start.index] = self._call(start.id, start.name, "".join(pieces))
            if isinstance(each, CallStart) and each.name in self._custom:
                self._open_calls[index] = each, []
            elif isinstance(each, CallStart):
                calls[each.index] = self._call(each.id, each.name, "")
            elif isinstance(each, CallArguments) and index in self._open_calls:
                self._open_calls[index][1].append(each.text)
            elif isinstance(each, CallArguments):
                calls.setdefault(each.index, {"function": {"arguments": ""}})["function"]["arguments"] += each.text
        return calls

    def _call(self, id: str, name: str, arguments: str) -> Json:
        if name in self._custom:
            return {"id": id, "type": "custom", "custom": {"name": name, "input": free_text(arguments)}}
        return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}

    @cached_property
    def _custom(self) -> set[str]:
        return {tool["custom"]["name"] for tool in self.request.tools if tool.get("type") == "custom"}

    def _reasoning(self, text: str) -> Json:
        """vLLM's clients read the first name, and SGLang's and Moonshot's the second."""
        return {"reasoning": text, "reasoning_content": text} if text and self.request.include_reasoning else {}

    def _audio(self, index: int, events: Sequence[Event]) -> Json:
        request = self.request
        assert request.spoken
        if index not in self._sounds:
            format = request.spoken.format or ("pcm16" if request.stream else "wav")
            self._sounds[index] = SoundWriter(format, self._sample_rate, request.stream)
        sound, last = self._sounds[index], isinstance(events[-1], Finish)
        data = sound.write(b"".join(each.pcm for each in events if isinstance(each, Audio)))
        audio = {
            "id": f"{self._audio_id}-{index}",
            "data": base64.b64encode(data + (sound.close() if last else b"")).decode(),
        }
        return audio | ({"expires_at": remember(self._transcripts, audio["id"], self._said[index])} if last else {})

    def _choice(self, index: int, events: Sequence[Event]) -> Json:
        choice = self.choice(index, events)
        if self.request.logprobs:
            text_of = partial(self.request.token_text, self.tokenizer)
            tokens = [each for each in events if isinstance(each, Token) and each.logprobs]
            choice["logprobs"] = {"content": [scored(token, self.tokenizer, text_of) for token in tokens]}
        return choice
