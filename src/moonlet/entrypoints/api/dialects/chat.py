"""OpenAI's chat completions."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.responses import Response

from moonlet.common.errors import RequestError
from moonlet.engine.request import Request
from moonlet.entrypoints.api.audio.names import VoiceName, stand_in
from moonlet.entrypoints.api.dialects.base import ApiObject, Harmless, Unsupported
from moonlet.entrypoints.api.dialects.chat_input import ChatPromptFields
from moonlet.entrypoints.api.dialects.chat_output import ChatReplyOptions, ChatTranslator
from moonlet.entrypoints.api.dialects.fields import OpenAiRequest
from moonlet.entrypoints.api.service import Service
from moonlet.inputs.chat.conversation import Conversation
from moonlet.inputs.media.sound_files import Format


class AudioOptions(ApiObject):
    voice: VoiceName = ""
    format: Format | None = None


class ChatRequest(OpenAiRequest, ChatPromptFields):
    messages: list[Any]
    max_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    modalities: list[Literal["text", "audio"]] = []
    audio: AudioOptions | None = None

    metadata: Harmless = None
    prediction: Harmless = None  # it only makes OpenAI faster
    prompt_cache_key: Harmless = None
    prompt_cache_options: Harmless = None
    prompt_cache_retention: Harmless = None
    safety_identifier: Harmless = None
    service_tier: Harmless = None
    store: Harmless = None

    moderation: Annotated[Any, Unsupported("this server has no moderation model")] = None

    @property
    def speech(self) -> AudioOptions | None:
        """How the answer is to be spoken, if it is. Without `modalities`, the field `audio` asks for speech."""
        if not self.modalities:
            return self.audio
        if "audio" in self.modalities:
            return self.audio or AudioOptions()
        return None


async def create(service: Service, request: ChatRequest) -> Response:
    request.apply_server_defaults(service.options, service.engine.settings)
    if request.top_logprobs and not request.logprobs:
        raise RequestError("needs logprobs to be true", "top_logprobs")
    if request.echo and request.logprobs and request.prompt_logprobs is None:
        request.prompt_logprobs = request.top_logprobs
    params = request.sampling(
        max_tokens=request.token_limit,
        logprobs=request.top_logprobs if request.logprobs else None,
        prompt_logprobs=request.prompt_logprobs,
        thinking_token_budget=request.thinking.budget_tokens,
    )

    speech = request.speech
    options = ChatReplyOptions(
        logprobs=request.logprobs,
        reasoning=request.include_reasoning and request.thinking.display != "omitted",
        function_call=bool(request.functions),
    )
    if speech:
        options.audio_format = speech.format or ("pcm16" if request.stream else "wav")

    def prepare() -> list[Request]:
        conversation = request.conversation(service, request.messages)
        if speech:
            conversation = replace(conversation, voice=stand_in(speech.voice, service.engine.info.voices))
        if request.echo:
            options.echo = _echoed_text(conversation)
        options.custom_tools = {tool["custom"]["name"] for tool in request.tools if tool.get("type") == "custom"}
        return [service.request(conversation, params, request.cache_salt)]

    return await service.respond(prepare, ChatTranslator(service, request, options), request.stream, request.n)


def _echoed_text(conversation: Conversation) -> str:
    """As in vLLM, `echo` repeats the last message if the reply has the same role or continues that message."""
    last = conversation.messages[-1]
    if last.role != "assistant" and conversation.add_generation_prompt:
        return ""
    return "\n".join(part for part in last.parts if isinstance(part, str))
