"""Synthesized speech, and a client of the Realtime API that holds every event to OpenAI's types."""

import base64
import contextlib
import functools
import json
import subprocess

import numpy as np
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter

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
