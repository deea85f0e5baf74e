"""A session's configuration, with the fields of OpenAI's session object."""

from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator
from pydantic_core import PydanticCustomError

from moonlet.common.errors import RequestError
from moonlet.common.sampling import SamplingParams
from moonlet.engine.engine import Engine
from moonlet.entrypoints.api.audio.names import VoiceName, resolve_voice
from moonlet.entrypoints.api.audio.transcription import Hints, Keywords, Languages
from moonlet.entrypoints.api.dialects.base import Harmless, Unsupported
from moonlet.entrypoints.api.realtime.schema import RealtimeModel, parse
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.conversation import Conversation, Message
from moonlet.inputs.chat.messages import function_tool, read_tool_choice
from moonlet.inputs.media.sound_files import G711, G711_RATE

_PCM_RATE = 24000
_G711_LAWS: dict[str, G711] = {"audio/pcmu": "mulaw", "audio/pcma": "alaw"}
_DEFAULT_SILENCE_MS = 500
_SILENCE_MS_BY_EAGERNESS = {"low": 1500, "medium": 700, "auto": 700, "high": 400}
# At OpenAI these have no turn detection. Their clients commit each turn themselves, and do not switch it off.
_MODELS_WITHOUT_VAD = ("gpt-live-transcribe", "gpt-realtime-whisper")
# An update changes only the fields that it names in these objects. It replaces any other object whole.
_MERGED_OBJECTS = ("audio", "input", "output", "noise_reduction")


class AudioFormat(RealtimeModel):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int | None = None

    @field_validator("rate")
    @classmethod
    def _check_rate(cls, rate: int, info: ValidationInfo) -> int:
        only_rate = G711_RATE if info.data.get("type") in _G711_LAWS else _PCM_RATE
        if rate != only_rate:
            raise PydanticCustomError("unsupported", "this format's rate is {rate}", {"rate": only_rate})
        return rate

    @model_validator(mode="after")
    def _fill_rate(self) -> "AudioFormat":
        self.rate = None if self.law else _PCM_RATE  # OpenAI's G.711 formats have no such field
        return self

    @property
    def law(self) -> G711 | None:
        return _G711_LAWS.get(self.type)

    @property
    def sample_rate(self) -> int:
        return G711_RATE if self.law else _PCM_RATE

    @property
    def bytes_per_second(self) -> int:
        return G711_RATE if self.law else 2 * _PCM_RATE


class TurnDetection(RealtimeModel):
    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    threshold: float = Field(default=0.5, ge=0, le=1)
    prefix_padding_ms: int = Field(default=300, ge=0, le=10_000)
    silence_duration_ms: int = Field(default=_DEFAULT_SILENCE_MS, ge=0, le=60_000)
    eagerness: Literal["low", "medium", "high", "auto"] | None = None
    idle_timeout_ms: int | None = Field(default=None, ge=100, le=3_600_000)
    create_response: bool = True
    interrupt_response: bool = True

    @field_validator("silence_duration_ms")
    @classmethod
    def _check_silence(cls, silence_ms: int, info: ValidationInfo) -> int:
        if info.data.get("type") == "semantic_vad" and silence_ms != _DEFAULT_SILENCE_MS:
            raise PydanticCustomError("unsupported", "semantic_vad takes eagerness instead")
        return silence_ms

    @field_validator("eagerness")
    @classmethod
    def _check_eagerness(cls, eagerness: str, info: ValidationInfo) -> str:
        if info.data.get("type") == "server_vad" and eagerness != "auto":
            raise PydanticCustomError("unsupported", "server_vad takes silence_duration_ms instead")
        return eagerness

    @property
    def silence_ms(self) -> int:
        """The silence that ends a turn. No model judges whether a sentence is over, so eagerness only sets this."""
        if self.type == "semantic_vad":
            return _SILENCE_MS_BY_EAGERNESS[self.eagerness or "auto"]
        return self.silence_duration_ms


class NoiseReduction(RealtimeModel):
    type: Literal["near_field", "far_field"] = "near_field"
    strength: float = Field(default=1, ge=0)

    @property
    def decibels(self) -> float:
        """How far noise is lowered. A distant microphone picks up more of the room."""
        return self.strength * (12 if self.type == "near_field" else 20)


class InputTranscription(RealtimeModel):
    model: str | None = None  # any name stands for the server's model
    language: str | None = None
    languages: Languages | None = None
    keywords: Keywords | None = None
    prompt: str | None = None
    delay: Harmless = None  # it trades accuracy for speed, and here the model always hears the whole turn

    def hints(self) -> Hints:
        return Hints([self.language or "", *(self.languages or [])], self.keywords or [], self.prompt or "")


class AudioInputConfig(RealtimeModel):
    nullable = ("turn_detection", "transcription", "noise_reduction")

    format: AudioFormat = AudioFormat()
    noise_reduction: NoiseReduction | None = None
    transcription: InputTranscription | None = None
    turn_detection: TurnDetection | None = TurnDetection()


class AudioOutputConfig(RealtimeModel):
    format: AudioFormat = AudioFormat()
    voice: VoiceName = ""
    speed: float = Field(default=1, ge=0.25, le=4)


class AudioConfig(RealtimeModel):
    input: AudioInputConfig = AudioInputConfig()
    output: AudioOutputConfig = AudioOutputConfig()


class TokenLimits(RealtimeModel):
    post_instructions: int | None = Field(default=None, ge=1)


class RetentionRatio(RealtimeModel):
    type: Literal["retention_ratio"] = "retention_ratio"
    retention_ratio: float = Field(default=0.75, ge=0, le=1)
    token_limits: TokenLimits | None = None


class RealtimeReasoning(RealtimeModel):
    effort: Literal["minimal", "low", "medium", "high", "xhigh"] | None = None

    def template_variables(self) -> Json:
        """Realtime has no effort of "none", so its lowest one switches thinking off."""
        if self.effort is None:
            return {}
        if self.effort == "minimal":
            return {"thinking": False}
        return {"thinking": True, "reasoning_effort": self.effort}


class RealtimeTool(RealtimeModel):
    type: Literal["function"] = "function"
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class NamedToolChoice(RealtimeModel):
    type: Literal["function"] = "function"
    name: str


class Session(RealtimeModel):
    type: Literal["realtime", "transcription"] = "realtime"
    instructions: str = ""
    output_modalities: list[Literal["text", "audio"]] = Field(min_length=1, max_length=2)
    audio: AudioConfig = AudioConfig()
    include: list[Literal["item.input_audio_transcription.logprobs"]] | None = Field(default=None, fail_fast=True)
    tools: list[RealtimeTool] = Field(default=[], fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | NamedToolChoice = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: Annotated[int, Field(ge=1)] | Literal["inf"] = "inf"
    reasoning: RealtimeReasoning | None = None
    truncation: Literal["auto", "disabled"] | RetentionRatio = "auto"
    prompt: Annotated[Any, Unsupported("this server stores no prompts; send the text as instructions")] = None
    tracing: Harmless = None  # it labels traces in OpenAI's dashboard

    # OpenAI's session lacks these. They work as in chat completions.
    temperature: float | None = None
    seed: int | None = None
    cache_salt: str | None = None

    # The server sets these. A client may send them back with the rest of a session that it has received.
    id: Harmless = None
    object: Harmless = None
    expires_at: Harmless = None
    model: str | None = None

    @classmethod
    def initial(cls, engine: Engine) -> "Session":
        voices = engine.info.voices
        if not voices:
            return cls(output_modalities=["text"])
        return cls(output_modalities=["audio"], audio=AudioConfig(output=AudioOutputConfig(voice=voices[0])))

    def updated(self, changes: Json, engine: Engine, field: str) -> "Session":
        """Return a copy with the changes that stand at `field` of an event.

        It is checked against the model, so that a fault is reported once, now, and not by each response.
        """
        session = parse(_merged(self.model_dump(), changes), Session, field)
        if _implies_manual_turns(changes):
            session.audio.input.turn_detection = None
        try:
            if session.tools and not engine.prompter.takes_tools:
                raise RequestError("this model's chat template has no place for tools", "tools")
            session.conversation(engine)
            session.sampling_params()
        except RequestError as error:
            raise error.with_field(f"{field}.{error.field}") from None
        return session

    def to_json(self) -> Json:
        fields = self.model_dump(exclude_none=True, exclude={"id", "object", "expires_at", "model"})
        for name in AudioInputConfig.nullable:
            fields["audio"]["input"].setdefault(name, None)
        return fields

    def conversation(self, engine: Engine) -> Conversation:
        """Return what the session adds to every prompt. Its only message is the instructions."""
        voice = None
        if "audio" in self.output_modalities:
            field = "audio.output.voice" if engine.info.voices else "output_modalities"
            voice = resolve_voice(self.audio.output.voice, engine.info.voices, field)
        choice = self.tool_choice
        tool_choice, only_tool = read_tool_choice(
            choice if isinstance(choice, str) else {"type": "function", "function": {"name": choice.name}}
        )
        tools = [
            function_tool(tool.model_dump(exclude_none=True), "parameters", f"tools[{index}]")
            for index, tool in enumerate(self.tools)
        ]
        return Conversation(
            messages=[Message("system", self.instructions)] if self.instructions else [],
            tools=tools,
            tool_choice=tool_choice,
            only_tool=only_tool,
            parallel_calls=self.parallel_tool_calls,
            template_variables=self.reasoning.template_variables() if self.reasoning else {},
            voice=voice,
        )

    def sampling_params(self) -> SamplingParams:
        max_tokens = None if self.max_output_tokens == "inf" else self.max_output_tokens
        return SamplingParams(max_tokens=max_tokens, temperature=self.temperature, seed=self.seed)

    @property
    def retention(self) -> RetentionRatio | None:
        """How a conversation that is too long gets shortened. With None, it is an error instead."""
        if self.truncation == "disabled":
            return None
        return RetentionRatio() if self.truncation == "auto" else self.truncation


# Elsewhere, null leaves a field as it is, because some clients send it for every field that they do not set.
_RESET_BY_NULL = (*AudioInputConfig.nullable, "temperature", "reasoning")


def _merged(current: Json, changes: Json) -> Json:
    merged = dict(current)
    for name, value in changes.items():
        if name in _MERGED_OBJECTS and isinstance(value, dict):
            merged[name] = _merged(current.get(name) or {}, value)
        elif value is not None or name in _RESET_BY_NULL:
            merged[name] = value
    return merged


def _implies_manual_turns(changes: Json) -> bool:
    match changes:
        case {"audio": {"input": {"turn_detection": _}}}:
            return False
        case {"audio": {"input": {"transcription": {"model": str(model)}}}}:
            return model.startswith(_MODELS_WITHOUT_VAD)
    return False
