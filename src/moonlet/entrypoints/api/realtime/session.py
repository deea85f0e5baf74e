"""A line's settings, in the shape of OpenAI's session."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, model_validator

from moonlet.common.errors import RequestError
from moonlet.common.sampling import SamplingParams
from moonlet.engine.engine import Engine
from moonlet.entrypoints.api.audio.names import VoiceName, own_voice
from moonlet.entrypoints.api.body import validate
from moonlet.entrypoints.api.transport import Json
from moonlet.inputs.chat.conversation import Conversation, Message
from moonlet.inputs.chat.messages import function_tool, objects, read_tool_choice
from moonlet.inputs.media.sound_files import G711, G711_RATE

_SECTIONS = ("audio", "input", "output")  # an update changes part of these, and replaces any other object whole
_SWITCHES = ("turn_detection", "transcription")  # null turns these off, and leaves any other field as it is
_EAGER_MS = {"low": 1500, "medium": 700, "auto": 700, "high": 400}


def _given(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None or key in _SWITCHES}


class Fields(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return _given(given) if isinstance(given, dict) else given


class AudioFormat(Fields):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: Literal[24000] | None = None

    @model_validator(mode="after")
    def _with_rate(self) -> "AudioFormat":
        self.rate = None if self.law else 24000
        return self

    @property
    def law(self) -> G711 | None:
        return "mulaw" if self.type == "audio/pcmu" else "alaw" if self.type == "audio/pcma" else None

    @property
    def sample_rate(self) -> int:
        return self.rate or G711_RATE


class TurnDetection(Fields):
    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    threshold: float = Field(default=0.5, ge=0, le=1)
    prefix_padding_ms: int = Field(default=300, ge=0, le=10_000)
    silence_duration_ms: int = Field(default=500, ge=0, le=60_000)
    eagerness: Literal["low", "medium", "high", "auto"] | None = None
    idle_timeout_ms: int | None = Field(default=None, ge=100, le=3_600_000)
    create_response: bool = True
    interrupt_response: bool = True

    @property
    def silence_ms(self) -> int:
        """No model judges whether a sentence is over, so eagerness only says how long to wait."""
        return _EAGER_MS[self.eagerness or "auto"] if self.type == "semantic_vad" else self.silence_duration_ms


class Transcription(Fields):
    model: str | None = None  # any name stands for the server's
    language: str | None = None
    prompt: str | None = None


class AudioInput(Fields):
    format: AudioFormat = AudioFormat()
    transcription: Transcription | None = None
    turn_detection: TurnDetection | None = TurnDetection()


class AudioOutput(Fields):
    format: AudioFormat = AudioFormat()
    voice: VoiceName = ""
    speed: float = Field(default=1, ge=0.25, le=4)


class AudioSettings(Fields):
    input: AudioInput = AudioInput()
    output: AudioOutput = AudioOutput()


class TokenLimits(Fields):
    post_instructions: int | None = Field(default=None, ge=1)


class Retention(Fields):
    type: Literal["retention_ratio"] = "retention_ratio"
    retention_ratio: float = Field(default=0.75, ge=0, le=1)
    token_limits: TokenLimits | None = None


class Session(Fields):
    type: Literal["realtime", "transcription"] = "realtime"
    instructions: str = ""
    output_modalities: list[Literal["text", "audio"]] = Field(min_length=1)
    audio: AudioSettings = AudioSettings()
    tools: list[Json] = []
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: Annotated[int, Field(ge=1)] | Literal["inf"] = "inf"
    truncation: Literal["auto", "disabled"] | Retention = "auto"
    # Beyond OpenAI's.
    temperature: float | None = None
    seed: int | None = None
    cache_salt: str | None = None

    @classmethod
    def first(cls, engine: Engine) -> "Session":
        voices = engine.info.voices
        audio = AudioSettings(output=AudioOutput(voice=voices[0] if voices else ""))
        return cls(output_modalities=["audio" if voices else "text"], audio=audio)

    def updated(self, changes: Json, engine: Engine, field: str) -> "Session":
        """Checked against the model, so that a fault is reported now and not at each response."""
        try:
            session = validate({"session": _merged(self.model_dump(), changes)}, _Update).session
            if session.tools and not engine.prompter.takes_tools:
                raise RequestError("this model's chat template has no place for tools", "tools")
            session.setup(engine)
        except RequestError as error:
            inner = (error.field or "").removeprefix("session.")
            raise RequestError(str(error).removeprefix(f"{error.field}: "), f"{field}.{inner}") from None
        return session

    def json_object(self) -> Json:
        whole, heard = self.model_dump(exclude_none=True), self.audio.input
        whole["audio"]["input"] |= {name: None for name in _SWITCHES if getattr(heard, name) is None}
        return whole

    def setup(self, engine: Engine) -> "Setup":
        voice, tools = None, []
        if "audio" in self.output_modalities:
            field = "audio.output.voice" if engine.info.voices else "output_modalities"
            voice = own_voice(self.audio.output.voice, engine.info.voices, field)
        for tool, field in objects(self.tools, "tools"):
            if tool.get("type") not in (None, "function"):
                raise RequestError('must be "function"', f"{field}.type")
            tools.append(function_tool(tool, "parameters", field))
        choice = self.tool_choice
        mode, only = read_tool_choice(choice if isinstance(choice, str) else choice | {"function": choice})
        system = [Message("system", self.instructions)] if self.instructions else []
        most = None if self.max_output_tokens == "inf" else self.max_output_tokens
        return Setup(
            Conversation(system, tools, mode, only, self.parallel_tool_calls, voice=voice),
            SamplingParams(max_tokens=most, temperature=self.temperature, seed=self.seed),
            self.cache_salt or "",
            Retention() if self.truncation == "auto" else None if self.truncation == "disabled" else self.truncation,
        )


@dataclass(frozen=True)
class Setup:
    """A session in the engine's terms."""

    conversation: Conversation  # with no message but the instructions
    params: SamplingParams
    cache_salt: str
    retention: Retention | None  # None: a conversation that is too long is an error


class _Update(BaseModel):
    session: Session


def _merged(old: Json, changes: Json) -> Json:
    return old | {
        key: _merged(old.get(key, {}), value) if key in _SECTIONS and isinstance(value, dict) else value
        for key, value in _given(changes).items()
    }
