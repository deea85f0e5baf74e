"""Writes replies as chat completions, whole or in chunks.

The SDKs build a message from a stream by joining each string of a delta to the one before it. So a string that names
something, such as a role, a call's id or the audio's id, is sent exactly once.
"""

import base64
import uuid
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from moonlet.entrypoints.api.audio.spoken_turns import remember
from moonlet.entrypoints.api.dialects.choices import ChoicesTranslator
from moonlet.entrypoints.api.dialects.fields import OpenAiRequest
from moonlet.entrypoints.api.dialects.tools import custom_input
from moonlet.entrypoints.api.service import Service
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.events import Audio, CallArguments, CallStart, Event, Finish, Reasoning, Start, Text, Token
from moonlet.inputs.media.sound_files import Format, SoundWriter

# Base64 needs no padding for a multiple of 3 bytes, and a sample has 2. Pieces of a multiple of 6 bytes can therefore
# be joined as text, or be decoded and played one by one.
_AUDIO_PIECE_UNIT = 6


@dataclass
class ChatReplyOptions:
    logprobs: bool
    reasoning: bool
    function_call: bool  # the request has the deprecated `functions`, and expects a call in their shape
    audio_format: Format | None = None
    echo: str = ""
    custom_tools: Collection[str] = ()


class ChatTranslator(ChoicesTranslator):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, request: OpenAiRequest, options: ChatReplyOptions) -> None:
        super().__init__(request, service.engine.tokenizer, request.head("chatcmpl-", service.names[0]))
        self._service = service
        self._options = options
        self._streaming = request.stream
        self._token_ids = request.return_token_ids
        self._opened = False
        self._calls: dict[int, _ToolCallDeltas] = {}
        self._speech: dict[int, _AudioDeltas] = {}

    @property
    def writes_bare_text(self) -> bool:
        return not (self._options.logprobs or self._options.audio_format)

    def body(self, replies: Sequence[Sequence[Event]]) -> Json:
        choices = []
        for index, events in enumerate(replies):
            choices.append(self._choice(index, events) | {"message": self._message(index, events)})
        return {"choices": choices} | self.prompt_fields(replies[0])

    def chunks(self, index: int, events: Sequence[Event]) -> Iterator[Json]:
        yield from self._opening_chunks(events)
        delta = self._delta(index, events)
        if delta or isinstance(events[-1], Finish) or self._options.logprobs or self._token_ids:
            yield {"choices": [self._choice(index, events) | {"delta": delta}]}

    def empty_chunks(self, index: int) -> Iterator[Json]:
        if self._opened:
            yield {"choices": [self._choice(index, ()) | {"delta": {"content": ""}}]}
        else:
            yield from self._opening_chunks(())

    def _opening_chunks(self, events: Sequence[Event]) -> Iterator[Json]:
        """Open all choices at once. Replies start in any order, but the SDKs expect new indexes to count up from 0."""
        if self._opened:
            return
        self._opened = True
        prompt_fields = self.prompt_fields(events)
        for index in range(self.num_choices):
            choice = self.choice(index, ()) | {"delta": {"role": "assistant", "content": ""}}
            yield {"choices": [choice]} | prompt_fields

    def _message(self, index: int, events: Sequence[Event]) -> Json:
        """A whole message is the delta of all its events."""
        message: Json = {"role": "assistant", "content": ""} | self._delta(index, events)
        for call in message.get("tool_calls", ()):
            del call["index"]
        if not message["content"] and any(isinstance(each, CallStart | Reasoning) for each in events):
            message["content"] = None
        if "audio" in message:
            message["audio"] = {"data": "", "transcript": ""} | message["audio"]
        return message

    def _delta(self, index: int, events: Sequence[Event]) -> Json:
        options = self._options
        delta: Json = {}

        text = "".join(each.text for each in events if isinstance(each, Text))
        echo = options.echo if isinstance(events[0], Start) else ""
        if echo or text:
            delta["content"] = echo + text

        reasoning = "".join(each.text for each in events if isinstance(each, Reasoning))
        if reasoning and options.reasoning:
            # vLLM's clients read the first name, and SGLang's and Moonshot's the second.
            delta["reasoning"] = reasoning
            delta["reasoning_content"] = reasoning

        if index not in self._calls:
            self._calls[index] = _ToolCallDeltas(options.custom_tools)
        calls = self._calls[index].deltas(events)
        if calls and not options.function_call:
            delta["tool_calls"] = calls
        elif calls and calls[0]["index"] == 0:
            delta["function_call"] = calls[0]["function"]

        if options.audio_format:
            if index not in self._speech:
                self._speech[index] = _AudioDeltas(self._service, options.audio_format, self._streaming)
            if audio := self._speech[index].delta(text, events):
                delta["audio"] = audio
        return delta

    def _choice(self, index: int, events: Sequence[Event]) -> Json:
        choice = self.choice(index, events)
        if self._options.function_call and choice["finish_reason"] == "tool_calls":
            choice["finish_reason"] = "function_call"
        if self._options.logprobs:
            tokens = [each for each in events if isinstance(each, Token)]
            entries = [self.logprobs.entry(token.id, token.logprobs) for token in tokens if token.logprobs]
            choice["logprobs"] = {"content": entries}
        return choice


class _ToolCallDeltas:
    """Writes the tool calls of one reply."""

    def __init__(self, custom_tools: Collection[str]) -> None:
        self._custom_tools = custom_tools
        # A custom tool's input is inside the JSON that is being written, so its call is sent once that is complete.
        self._custom_call: CallStart | None = None
        self._custom_arguments: list[str] = []

    def deltas(self, events: Sequence[Event]) -> list[Json]:
        """One entry for each call that these events add to."""
        calls: dict[int, Json] = {}
        arguments: dict[int, list[str]] = {}
        for each in events:
            if isinstance(each, CallStart | Finish) and self._custom_call:
                calls[self._custom_call.index] = self._custom_delta(self._custom_call)
                self._custom_call = None
            if isinstance(each, CallStart) and each.name in self._custom_tools:
                self._custom_call = each
                self._custom_arguments = []
            elif isinstance(each, CallStart):
                calls[each.index] = {"id": each.id, "type": "function", "function": {"name": each.name}}
                arguments[each.index] = []
            elif isinstance(each, CallArguments) and self._custom_call:
                self._custom_arguments.append(each.text)
            elif isinstance(each, CallArguments):
                calls.setdefault(each.index, {"function": {}})
                arguments.setdefault(each.index, []).append(each.text)

        for index, pieces in arguments.items():
            calls[index]["function"]["arguments"] = "".join(pieces)
        return [{"index": index, **call} for index, call in calls.items()]

    def _custom_delta(self, call: CallStart) -> Json:
        text = custom_input("".join(self._custom_arguments))
        return {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": text}}


class _AudioDeltas:
    """Writes the `audio` of one reply."""

    def __init__(self, service: Service, format: Format, streaming: bool) -> None:
        self._service = service
        self._sound = SoundWriter(format, service.engine.info.sample_rate, streaming)
        self._id = f"audio-{uuid.uuid4().hex}"  # it opens the transcript, so no client may choose it
        self._id_sent = False
        self._transcript: list[str] = []
        self._unsent = b""

    def delta(self, text: str, events: Sequence[Event]) -> Json:
        audio: Json = {}
        if text:
            self._transcript.append(text)
            audio["transcript"] = text

        data = self._unsent + self._sound.write(b"".join(each.pcm for each in events if isinstance(each, Audio)))
        if isinstance(events[-1], Finish):
            data += self._sound.close()
            ready = len(data)
            audio["expires_at"] = remember(self._service.transcripts, self._id, "".join(self._transcript))
        else:
            ready = len(data) - len(data) % _AUDIO_PIECE_UNIT
        self._unsent = data[ready:]
        if ready:
            audio["data"] = base64.b64encode(data[:ready]).decode()

        if audio and not self._id_sent:
            self._id_sent = True
            audio["id"] = self._id
        return audio
