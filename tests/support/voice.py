"""Synthesized speech, and a client of the Realtime API that holds every event to OpenAI's types."""

import base64
import contextlib
import functools
import json
import subprocess
import typing

import numpy as np
from openai.types.realtime import RealtimeServerEvent
from pydantic import BaseModel, TypeAdapter
from typing_extensions import get_type_hints, is_typeddict

from moonlet.inputs.media.audio import decode_audio

_EVENTS = TypeAdapter(RealtimeServerEvent)

QUESTION = "What is the weather like in Paris today?"
MANUAL = {"input": {"turn_detection": None}}


@functools.cache
def spoken(text=QUESTION, rate=24000):
    """16-bit samples, from the first sound to the last."""
    file = subprocess.run(["espeak-ng", "-v", "en-us", "--stdout", text], capture_output=True, check=True).stdout
    samples = (decode_audio(file, rate) * 32767).astype("<i2")
    first, last = np.flatnonzero(np.abs(samples) > 100)[[0, -1]]
    return samples[first:last]


def silence(seconds, rate=24000):
    return np.zeros(round(seconds * rate), "<i2")


def turn(text=QUESTION, rate=24000):
    return np.concatenate([silence(1, rate), spoken(text, rate), silence(1, rate)])


def noise(kind, seconds, decibels, rate=16000):
    """16-bit samples at this level below full scale."""
    time = np.arange(round(seconds * rate)) / rate
    spectrum = np.fft.rfft(np.random.default_rng(0).normal(size=len(time)))
    hertz = np.maximum(np.fft.rfftfreq(len(time), 1 / rate), 20)
    if kind == "hum":
        samples = sum(np.sin(2 * np.pi * 50 * harmonic * time) / harmonic for harmonic in (1, 2, 3, 5))
    else:
        samples = np.fft.irfft(spectrum / hertz ** {"pink": 0.5, "brown": 1}.get(kind, 0), len(time))
    if kind == "clicks":
        samples = samples * (0.01 + np.exp(-200 * (time % 0.23)))
    return at_level(samples, decibels)


def at_level(samples, decibels):
    return np.rint(samples / samples.std() * 32768 * 10 ** (decibels / 20)).clip(-32768, 32767).astype("<i2")


def use_detector(monkeypatch, name):
    """The tests' environment has the `vad` extra, so the built-in detector has to be asked for."""
    if name == "built-in":
        monkeypatch.setattr("moonlet.inputs.media.vad_silero.installed_weights", lambda: None)


def field_paths(annotation):
    """The dotted name of every field in a type of OpenAI's SDK or of pydantic, nested ones included."""
    if is_typeddict(annotation):
        fields = get_type_hints(annotation)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields = {name: field.annotation for name, field in annotation.model_fields.items()}
    elif typing.get_origin(annotation) is dict:
        return set()
    else:
        return {path for inner in typing.get_args(annotation) for path in field_paths(inner)}
    return {*fields} | {f"{name}.{path}" for name, inner in fields.items() for path in field_paths(inner)}


def said(text, role="user", **fields):
    part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
    return {"type": "message", "role": role, "content": [part], **fields}


def of_type(events, type):
    return [event for event in events if event["type"] == type]


def sound_of(events):
    return b"".join(base64.b64decode(event["delta"]) for event in of_type(events, "response.output_audio.delta"))


class Call:
    def __init__(self, connection):
        self.connection = connection

    def send(self, type, **fields):
        self.connection.send({"type": type, **fields})

    def receive(self):
        event = json.loads(self.connection._connection.recv(timeout=60))
        _EVENTS.validate_python(event, strict=True)
        return event

    def until(self, type):
        """All events up to the next of this type. An error that was not asked for fails the test."""
        events = [self.receive()]
        while events[-1]["type"] != type:
            assert events[-1]["type"] != "error", events[-1]
            events.append(self.receive())
        return events

    def ask(self, type, answer, **fields):
        self.send(type, **fields)
        return self.until(answer)[-1]

    def refusal(self, type, **fields):
        return self.ask(type, "error", **fields)["error"]

    def update(self, **session):
        return self.ask("session.update", "session.updated", session={"type": "realtime", **session})["session"]

    def add(self, item, **fields):
        return self.ask("conversation.item.create", "conversation.item.done", item=item, **fields)

    def retrieve(self, id):
        return self.ask("conversation.item.retrieve", "conversation.item.retrieved", item_id=id)["item"]

    def play(self, samples, piece=4800):
        data = bytes(samples)
        for start in range(0, len(data), piece):
            self.send("input_audio_buffer.append", audio=base64.b64encode(data[start : start + piece]).decode())

    def respond(self, **response):
        self.send("response.create", response=response)
        return self.until("response.done")


@contextlib.contextmanager
def calling(server, **session):
    with server.client.realtime.connect(model="gpt-realtime") as connection:
        call = Call(connection)
        call.session = call.until("session.created")[0]["session"]
        if session:
            call.session = call.update(**session)
        yield call
